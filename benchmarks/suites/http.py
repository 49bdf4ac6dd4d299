"""A small ASGI application, served by one process to 64 connections that are kept open."""

import contextlib
import os
import select
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.compare import SUBJECT, Comparison, Figures, Samples, at_least, take_turns
from benchmarks.programs.greeting import BODY
from benchmarks.trial import PATIENCE_SECONDS, TrialFailed, launch

HOST, CONNECTIONS, SPELLS, SPELL_SECONDS = "127.0.0.1", 64, 20, 0.1
REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


def run(rounds: int) -> list[Comparison]:
    """The servers take the load in short turns, so that a slow moment of the machine hits both."""
    samples: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        with loaded(ours) as of_ours, loaded(bare) as of_bare:
            spells = take_turns(
                {SUBJECT: partial(spell, of_ours), "uvicorn": partial(spell, of_bare)}, SPELLS
            )
        for figure, by_server in spells.items():
            for server, values in by_server.items():
                samples[figure][server].append(median(values))
    return [
        Comparison("Requests per second", samples["rate"], [at_least(0.97)]),
        Comparison("Percent of a core that the load takes, which would limit it at 100", samples["load"], []),
    ]


def ours(port: int, folder: Path) -> list[str]:
    (folder / "mop.toml").write_text(f'http = {{ app = "greeting:app", listen = "{HOST}:{port}" }}')
    return [sys.executable, "-m", "mop", "run"]


def bare(port: int, folder: Path) -> list[str]:
    """It logs what MOP does, and sends the same headers."""
    options = "--loop uvloop --http httptools --no-access-log --log-level warning --no-server-header"
    return [
        sys.executable,
        "-m",
        "uvicorn",
        "greeting:app",
        f"--host={HOST}",
        f"--port={port}",
        *options.split(),
    ]


@contextlib.contextmanager
def loaded(server: Callable[[int, Path], list[str]]) -> Iterator[select.epoll]:
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    with launch(partial(server, port)), contextlib.ExitStack() as teardown:
        poller = teardown.enter_context(select.epoll())
        for _ in range(CONNECTIONS):
            connection = teardown.enter_context(connect(port))
            poller.register(connection, select.EPOLLIN)
            connection.sendall(REQUEST)
        spell(poller)  # to warm up
        yield poller


def connect(port: int) -> socket.socket:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection((HOST, port))
        time.sleep(0.02)
    raise TrialFailed("the server never listened")


def spell(poller: select.epoll) -> Figures:
    """Each answer is followed by the next request."""
    answers, began, used = 0, time.monotonic(), time.process_time()
    while (elapsed := time.monotonic() - began) < SPELL_SECONDS:
        for descriptor, _ in poller.poll(PATIENCE_SECONDS):
            if not (data := os.read(descriptor, 400)):
                raise TrialFailed("the server closed a connection")
            if data.endswith(BODY):
                answers += 1
                os.write(descriptor, REQUEST)
    return {"rate": answers / elapsed, "load": 100 * (time.process_time() - used) / elapsed}

"""A small ASGI application, served by one process to 64 connections that are kept open."""

import contextlib
import os
import select
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.compare import SUBJECT, Comparison, Figures, at_least, take_turns
from benchmarks.programs.greeting import BODY
from benchmarks.trial import PATIENCE_SECONDS, TrialFailed, launch

HOST, CONNECTIONS, SPELLS, SPELL_SECONDS = "127.0.0.1", 64, 10, 0.2
REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


def run(rounds: int) -> list[Comparison]:
    samples = take_turns({SUBJECT: partial(turn, ours), "uvicorn": partial(turn, bare)}, rounds)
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
    return [sys.executable, "-m", "uvicorn", "greeting:app", f"--host={HOST}", f"--port={port}", *options.split()]


def turn(server: Callable[[int, Path], list[str]]) -> Figures:
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    with launch(partial(server, port)), contextlib.ExitStack() as teardown:
        poller = teardown.enter_context(select.epoll())
        for _ in range(CONNECTIONS):
            connection = teardown.enter_context(connect(port))
            poller.register(connection, select.EPOLLIN)
            connection.sendall(REQUEST)
        spell(poller)  # to warm up
        rates, loads = zip(*(spell(poller) for _ in range(SPELLS)), strict=True)
        return {"rate": median(rates), "load": median(loads)}


def connect(port: int) -> socket.socket:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection((HOST, port))
        time.sleep(0.02)
    raise TrialFailed("the server never listened")


def spell(poller: select.epoll) -> tuple[float, float]:
    """Each answer is followed by the next request. Returns their rate, and this process's percent of a core."""
    answers, began, used = 0, time.monotonic(), time.process_time()
    while (elapsed := time.monotonic() - began) < SPELL_SECONDS:
        for descriptor, _ in poller.poll(PATIENCE_SECONDS):
            if not (data := os.read(descriptor, 400)):
                raise TrialFailed("the server closed a connection")
            if data.endswith(BODY):
                answers += 1
                os.write(descriptor, REQUEST)
    return answers / elapsed, 100 * (time.process_time() - used) / elapsed

"""One attempt to deliver one alert. It blocks, so the parent makes it on a thread."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping

from mop.alerts.wording import Alert
from mop.config.application import Config
from worker_runtime.system import direct_http
from worker_runtime.system.signals import describe_exit

TIME_LIMIT = 10.0
_TOO_SLOW = f"it did not finish within {TIME_LIMIT:g}s"
_OF_THIS_ALERT = (400, 413, 422)
_LOOK_EVERY, _LONGEST_OUTPUT = 0.02, 500


class NotDelivered(Exception):
    """The message names the cause, and never the URL."""


class Rejected(NotDelivered):
    """The receiver will never take this alert, though it may take the next."""


class Courier:
    def __init__(self) -> None:
        self._reaped: dict[int, dict[int, int]] = {}
        """By thread, since one from before a reload may still be following its command."""
        self._called_off = threading.Event()

    def deliver(self, config: Config, destination: str, alert: Alert) -> None:
        body = json.dumps(alert).encode()
        try:
            if destination == "webhook" and config.alerts.webhook:
                _post(config.alerts.webhook, body)
            elif destination == "command" and config.alerts.command:
                self._run(config.alerts.command, config, body + b"\n")
        except TimeoutError:
            raise NotDelivered(_TOO_SLOW) from None
        except (OSError, http.client.HTTPException, ValueError) as error:  # their own words may quote the URL
            raise NotDelivered(getattr(error, "strerror", None) or type(error).__name__) from None

    def note_reaped(self, statuses: Mapping[int, int]) -> None:
        """The parent's loop collects any child that has ended, and so may be first to the command."""
        for reaped in list(self._reaped.values()):
            reaped.update(statuses)

    def call_off(self) -> None:
        self._called_off.set()

    def _run(self, command: list[str], config: Config, body: bytes) -> None:
        reaped = self._reaped[threading.get_ident()] = {}
        try:
            with open(os.memfd_create("alert"), "w+b") as given:
                given.write(body)
                given.seek(0)
                # It stays in MOP's session, so it is no stray, but has a group that can be killed whole.
                child = subprocess.Popen(
                    command,
                    stdin=given,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    cwd=config.folder,
                    env=os.environ | dict(config.surroundings.variables),
                    process_group=0,
                )
            assert child.stdout
            with child.stdout:
                child.returncode, output = self._follow(child.pid, child.stdout.fileno(), reaped)
        finally:
            del self._reaped[threading.get_ident()]
        if child.returncode is None:
            child.returncode = -signal.SIGKILL
            raise NotDelivered(_TOO_SLOW)
        if child.returncode:
            said = " ".join(output.decode(errors="replace").split())
            raise NotDelivered(f"it {describe_exit(child.returncode)}: {said}".removesuffix(": "))

    def _follow(self, pid: int, pipe: int, reaped: dict[int, int]) -> tuple[int | None, bytes]:
        """Its status, or None if it had to be killed, and the end of its output."""
        deadline, output, killed = time.monotonic() + TIME_LIMIT, b"", False
        os.set_blocking(pipe, False)
        while True:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                if (found := os.waitpid(pid, os.WNOHANG))[0]:
                    reaped[pid] = os.waitstatus_to_exitcode(found[1])
                elif self._called_off.is_set() or time.monotonic() > deadline:
                    os.killpg(pid, signal.SIGKILL)
                    killed = True
            status = reaped.get(pid)
            with contextlib.suppress(BlockingIOError):
                output = (output + os.read(pipe, 1 << 16))[-_LONGEST_OUTPUT:]
            if status is not None:
                return None if killed else status, output
            time.sleep(_LOOK_EVERY)


def _post(url: str, body: bytes) -> None:
    connection, path, headers = direct_http.prepare(url, TIME_LIMIT)
    headers |= {"Content-Type": "application/json", "User-Agent": "mop"}
    cutter = threading.Timer(TIME_LIMIT, _cut, [connection])  # a timeout alone is for each read
    cutter.daemon = True
    cutter.start()
    try:
        connection.request("POST", path, body, headers)
        status = connection.getresponse().status
    except http.client.RemoteDisconnected:
        raise NotDelivered("it gave no answer") from None
    finally:
        cutter.cancel()
        connection.close()
    if not 200 <= status < 300:
        hint = "; redirects are not followed" * (300 <= status < 400)
        raise (Rejected if status in _OF_THIS_ALERT else NotDelivered)(f"it answered {status}{hint}")


def _cut(connection: http.client.HTTPConnection) -> None:
    with contextlib.suppress(OSError):
        if link := connection.sock:
            link.shutdown(socket.SHUT_RDWR)

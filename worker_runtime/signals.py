"""Signalling and reaping, shared by the keepers and the parent."""

import contextlib
import os
import signal
from collections.abc import Iterable


def send(pids: Iterable[int], *numbers: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            for number in numbers:
                os.kill(pid, number)


def do_nothing(number: int, frame: object) -> None:
    """A handler, not SIG_IGN: programs inherit an ignored signal, and a wake-up descriptor misses it."""


def reap() -> tuple[dict[int, int], bool]:
    """Collect every child that has ended. Returns their statuses, and whether any child lives on."""
    ended = {}
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    except ChildProcessError:
        return ended, False
    return ended, True


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    try:
        return f"was killed by signal {-status} ({signal.Signals(-status).name})"
    except ValueError:
        return f"was killed by signal {-status}"

"""Requests to the parent, from any thread or forked process."""

import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

from ipc.channels import MAX_MESSAGE_BYTES, SERVICE_SOCKET, Dialer, DialerState
from ipc.wire import Message, pack_plain, unpack_plain
from worker_runtime import errors, linux

DEFAULT_TIMEOUT = 30.0
ENDED = "MOP ended before it answered"

Then = Callable[[Any], Any]


class Transport(Protocol):
    """`request` gives `then(result)`, or an awaitable of it. So one client serves sync and async code."""

    def request(
        self, request: Message, timeout: float | None = DEFAULT_TIMEOUT, then: Then | None = None
    ) -> Any: ...

    @property
    def aio(self) -> "Transport": ...

    def close(self) -> None: ...


def pack_request(request_id: int, caller: int | None, request: Message) -> bytes:
    data = pack_plain((request_id, caller, type(request).__name__, request))
    if len(data) > MAX_MESSAGE_BYTES:
        raise errors.Invalid(f"the request takes {len(data):,} bytes, over the limit of 32 MiB")
    return data


def outcome(error: str | None, result: Any, then: Then | None) -> Any:
    if error:
        raise getattr(errors, error, errors.Error)(*result)
    return then(result) if then else result


def timed_out(request: Message, timeout: float | None) -> errors.Timeout:
    asked = ".".join(request[:2]) if hasattr(request, "action") else "MOP"
    return errors.Timeout(f"{asked} did not answer within {timeout:g} s")


class Line:
    """One thread's socket. ZeroMQ connects later, on its own thread, so the folder stays open with it."""

    def __init__(self, state_dir: str) -> None:
        self._pid = os.getpid()
        try:
            self._folder = linux.open_folder(state_dir)
            path = f"{linux.short_path(self._folder)}/{SERVICE_SOCKET}"
            with socket.socket(socket.AF_UNIX) as probe:  # ZeroMQ never says why it cannot connect
                probe.connect(path)
        except PermissionError:
            raise errors.Error(f"{state_dir} belongs to another user; run this as that user") from None
        except OSError:
            raise errors.NotRunning(f"MOP is not running (its state folder is {state_dir})") from None
        self.dialer = Dialer(path)

    def usable(self) -> bool:
        return self._pid == os.getpid() and self.dialer.connected()

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "dialer"):
            self.dialer.close()
        if hasattr(self, "_folder"):
            close(self._folder)


class Connection:
    """`occupied` tells whether the current asyncio task is the call that this worker is serving."""

    def __init__(
        self, state_dir: str, incarnation: int | None = None, occupied: Callable[[], bool] = lambda: False
    ) -> None:
        self._state_dir, self._incarnation, self._occupied = state_dir, incarnation, occupied
        self._main = os.getpid(), threading.main_thread().ident
        self._local = threading.local()
        self._ids = itertools.count()

    def request(
        self, request: Message, timeout: float | None = DEFAULT_TIMEOUT, then: Then | None = None
    ) -> Any:
        request_id = next(self._ids)
        blocks_the_worker = self._main == (os.getpid(), threading.get_ident())
        deadline = None if timeout is None else time.monotonic() + timeout
        dialer = self._send(
            pack_request(request_id, self._incarnation if blocks_the_worker else None, request)
        )
        while True:
            if (reply := dialer.receive()) is not None:
                reply_id, error, result = unpack_plain(reply)
                if reply_id == request_id:  # or it is to an earlier request, whose caller gave up
                    return outcome(error, result, then)
            elif dialer.state() is DialerState.CLOSED:
                raise errors.NotRunning(ENDED)
            elif deadline is not None and time.monotonic() >= deadline:
                raise timed_out(request, timeout)

    @cached_property
    def aio(self) -> Transport:
        from worker_runtime.client.aio import AsyncConnection

        return AsyncConnection(self._state_dir, lambda: self._incarnation if self._occupied() else None)

    def close(self) -> None:
        self._local = threading.local()
        vars(self).pop("aio", None)

    def _send(self, data: bytes) -> Dialer:
        line: Line | None = getattr(self._local, "line", None)
        if not (line and line.usable() and line.dialer.send(data)):
            line = self._local.line = Line(self._state_dir)
            if not line.dialer.send(data):
                raise errors.NotRunning(ENDED)
        return line.dialer

"""Requests to the parent, from any thread or forked process."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from ipc import memory_file
from ipc.large import Hold
from ipc.stream import MAX_REQUEST_BYTES, SERVICE_SOCKET, USUAL_READ, Reader, Unsent, frame, send_large
from ipc.watch import Watch
from ipc.wire import Laden, Message, RenewedPacker, unpack_plain
from worker_runtime import errors, in_progress
from worker_runtime.client.transport import DEFAULT_TIMEOUT, Answer, Pipeline, Then, Transport, run_exchanges
from worker_runtime.system import linux

_LARGE, _SHORTEST_WAIT, _MOST_IDLE_LINES = 64 * 1024, 0.001, 8
_LONGEST_POLL, _SEND_FLAGS = 2**31 - 1, int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_WATCH_SECONDS = 30e-6  # enough for an answer from memory; an action needs the CPU more
ENDED = "MOP ended before it answered"


def timed_out(request: Message, timeout: float | None) -> errors.Timeout:
    asked = ".".join(request[:2]) if hasattr(request, "action") else "MOP"
    return errors.Timeout(f"{asked} did not answer within {timeout:g} s")


def _shown(state_dir: str) -> str:
    return os.path.realpath(state_dir) if state_dir.startswith("/proc/") else state_dir


class Line:
    """One connection to the parent."""

    def __init__(self, state_dir: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.reader = Reader(self.socket, usual_read=USUAL_READ, large=True)
        self._pack = RenewedPacker(_LARGE).pack
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        self._poll, self._look = poller.poll, Watch(partial(poller.poll, 0), _WATCH_SECONDS).look
        self.socket.settimeout(None)  # whatever default the application has set
        try:
            with linux.short_name(state_dir) as folder:
                self.socket.connect(f"{folder}/{SERVICE_SOCKET}")
        except PermissionError:
            raise errors.Error(f"{state_dir} belongs to another user; run this as that user") from None
        except OSError:
            raise errors.NotRunning(f"MOP is not running (its state folder is {_shown(state_dir)})") from None

    def pack(self, request_id: int, caller: int | None, request: Message) -> bytes:
        data = self._pack((request_id, caller, type(request).__name__, request))
        if len(data) > MAX_REQUEST_BYTES:
            raise errors.Invalid(f"the request takes {len(data):,} bytes, over the limit of 32 MiB")
        return data

    def exchange(self, caller: int | None, request: Message, timeout: float | None) -> bytes | None:
        """The reply, or None if the parent had gone before it could get the request."""
        data = frame(packed := self.pack(0, caller, request))
        try:
            if type(packed) is Laden:
                for value in packed.attached:
                    send_large(self.socket, value)
            if (sent := self.socket.send(data, _SEND_FLAGS)) < len(data):
                self.socket.settimeout(None if timeout is None else max(timeout, _SHORTEST_WAIT))
                self.socket.sendall(memoryview(data)[sent:], socket.MSG_NOSIGNAL)
                self.socket.settimeout(None)
        except ConnectionError:
            return None
        # Not a blocking read, which the kernel also wakes, in vain, when the parent takes the request.
        while self._look() or self._poll(None if timeout is None else min(timeout * 1000, _LONGEST_POLL)):
            if replies := self.reader.read():
                return replies[0]
        raise TimeoutError

    def __del__(self) -> None:
        self.socket.close()


class _Pipeline(Line):
    def __init__(self, state_dir: str, caller: int | None) -> None:
        super().__init__(state_dir)
        self.socket.setblocking(False)
        self._pid = os.getpid()
        self._caller, self._unsent, self._poller = caller, Unsent(self.socket), select.poll()

    def send(self, request_id: int, request: Message) -> None:
        self._unsent.add(self.pack(request_id, self._caller, request))
        self._flush()

    def receive(self, seconds: float | None) -> list[Answer]:
        self._poller.register(self.socket, select.POLLIN | (select.POLLOUT if self._unsent.data else 0))
        self._poller.poll(None if seconds is None else min(seconds * 1000, _LONGEST_POLL))
        self._flush()
        try:
            return list(map(unpack_plain, self.reader.read()))
        except BlockingIOError:
            return []
        except ConnectionError:
            raise errors.NotRunning(ENDED) from None

    def close(self) -> None:
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)  # a fork may hold it open
        self.socket.close()

    def _flush(self) -> None:
        if self._unsent.data:
            with contextlib.suppress(ConnectionError):  # the next read reports it
                self._unsent.send()


class Connection:
    """`occupied` tells whether the call that this worker is serving awaits the current asyncio task."""

    is_async = False

    def __init__(
        self, state_dir: str, incarnation: int | None = None, occupied: Callable[[], bool] = lambda: False
    ) -> None:
        self._state_dir, self._incarnation, self._occupied = state_dir, incarnation, occupied
        self._pid = os.getpid()
        self._main = threading.main_thread().ident
        self._idle: list[Line] = []
        self.hold: Hold = memory_file.hold

    def pipeline(self) -> Pipeline:
        return _Pipeline(self._state_dir, self._caller())

    def request(
        self, request: Message, timeout: float | None = DEFAULT_TIMEOUT, then: Then | None = None
    ) -> Any:
        caller = self._caller()
        try:
            line = self._idle.pop()  # one that an exception interrupts is never put back
        except IndexError:
            line = Line(self._state_dir)
        try:
            if (reply := line.exchange(caller, request, timeout)) is None:  # MOP may have restarted
                self._idle, line = [], Line(self._state_dir)
                if (reply := line.exchange(caller, request, timeout)) is None:
                    raise ConnectionResetError
        except TimeoutError:
            line.socket.close()
            raise timed_out(request, timeout) from None
        except ConnectionError:
            raise errors.NotRunning(ENDED) from None
        if len(self._idle) < _MOST_IDLE_LINES:
            self._idle.append(line)
        _, error, result = unpack_plain(reply)
        if error:
            raise errors.named(error, result)
        return then(result) if then else result

    run = staticmethod(run_exchanges)

    def _caller(self) -> int | None:
        """This process, if a request from this thread holds up one of its calls."""
        if self._pid != os.getpid():
            self._pid, self._idle, self._incarnation = os.getpid(), [], None
        thread = threading.get_ident()
        is_a_calls = thread == self._main or thread == in_progress.on_a_calls_thread.get(None)
        return self._incarnation if is_a_calls else None

    @cached_property
    def aio(self) -> Transport:
        from worker_runtime.client.aio import AsyncConnection

        # Not through `self`: a cycle would keep a dropped client connected until the next collection.
        pid, incarnation, occupied = self._pid, self._incarnation, self._occupied
        return AsyncConnection(
            self._state_dir, lambda: incarnation if occupied() and os.getpid() == pid else None
        )

    @cached_property
    def store_lane(self) -> Any:
        from worker_runtime.client.store_lane import StoreLane

        return StoreLane(self._state_dir)

    def close(self) -> None:
        self._idle = []
        vars(self).pop("store_lane", None)
        if "aio" in vars(self):
            self.aio.close()

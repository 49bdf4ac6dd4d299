"""The client's end of the store's lane, for any thread or forked process."""

import contextlib
import os
import select
import socket
from functools import partial
from typing import Any

from ipc.store_lane import KINDS, MOST_BYTES, READS, STORE_SOCKET
from ipc.watch import Watch
from ipc.wire import Message, RenewedPacker, unpack_plain
from worker_runtime.client.connection import ENDED, timed_out
from worker_runtime.client.transport import DEFAULT_TIMEOUT
from worker_runtime.errors import NotRunning
from worker_runtime.system import linux

_MARKS = {kind: bytes([place]) for place, kind in enumerate(KINDS)}
_NO_SIGPIPE, _MOST_IDLE_LINES = int(socket.MSG_NOSIGNAL), 8
_A_QUICK_COMMIT = 150e-6


class _Line:
    def __init__(self, state_dir: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.pack = RenewedPacker(2 * MOST_BYTES).pack
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        self.poll, self.look = poller.poll, Watch(partial(poller.poll, 0), _A_QUICK_COMMIT).look
        self.socket.setblocking(False)
        with linux.short_name(state_dir) as folder:
            self.socket.connect(f"{folder}/{STORE_SOCKET}")

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):  # there was no descriptor to be had
            self.socket.close()


class StoreLane:
    def __init__(self, state_dir: str) -> None:
        self._state_dir, self._pid = state_dir, os.getpid()
        self._idle: list[_Line] = []

    def ask(self, request: Message) -> Any:
        """A list of the result. It is empty if nothing was done, and then the service lane can tell why."""
        if self._pid != os.getpid():
            self._pid, self._idle = os.getpid(), []
        if type(request) not in READS and _size(request) > MOST_BYTES:
            return []
        try:
            line = self._take_line()  # one that an exception interrupts is never put back
            line.socket.send(_MARKS[type(request)] + line.pack(request), _NO_SIGPIPE)
        except OSError:
            return []
        answer = None
        try:
            if not (line.look() or line.poll(DEFAULT_TIMEOUT * 1000)):
                raise timed_out(request, DEFAULT_TIMEOUT)
            answer = line.socket.recv(MOST_BYTES)
        except ConnectionResetError:  # which says that the request was left unread
            return []
        finally:
            if not answer:  # so that it is not carried out after a later one
                with contextlib.suppress(OSError):
                    line.socket.shutdown(socket.SHUT_RDWR)
        if not answer:
            raise NotRunning(ENDED)
        if len(self._idle) < _MOST_IDLE_LINES:
            self._idle.append(line)
        return unpack_plain(answer)

    def _take_line(self) -> _Line:
        try:
            return self._idle.pop()
        except IndexError:
            return _Line(self._state_dir)


def _size(request: Message) -> int:
    return len(getattr(request, "value", b"")) + len(getattr(request, "expected", None) or b"")

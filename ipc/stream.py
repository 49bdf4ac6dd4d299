"""Length-prefixed frames on a Unix socket: the service, job and health lanes, and the link to a keeper.

These are plain sockets because a request then costs one wake-up on each side, where ZeroMQ's I/O
threads add two more, and because each end learns at once that the other has gone.

A large value's descriptor goes with an empty frame, ahead of the message that holds the value.
"""

import os
import socket
import struct
from collections import deque
from collections.abc import Callable

from ipc.large import Large
from ipc.memory_file import MemoryFile
from ipc.wire import Laden

MAX_REQUEST_BYTES = 32 * 1024 * 1024
WEIGHT_OF_A_LARGE_VALUE = 8 * 1024 * 1024
"""What one counts for in flow control, so that only a few are ever waiting."""
SOCKETS_FOLDER = "sockets"
SERVICE_SOCKET = f"{SOCKETS_FOLDER}/mop"

_LENGTH, _DESCRIPTOR = struct.Struct("!I"), struct.Struct("i")
_SMALL_READ, _LARGE_READ = 448, 256 * 1024  # the first fits Python's own allocator, and spares the heap
USUAL_READ = 16 * 1024
"""For a lane that carries users' values, most of which then come in one read."""
_MOST_GATHERED = 4096
_EMPTY_FRAME, _ROOM_FOR_ONE = _LENGTH.pack(0), socket.CMSG_LEN(_DESCRIPTOR.size)
_NO_SIGPIPE, _NOT_INHERITED, _CUT = map(
    int, (socket.MSG_NOSIGNAL, socket.MSG_CMSG_CLOEXEC, socket.MSG_CTRUNC)
)


def frame(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def send_large(connection: socket.socket, value: Large) -> None:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(value.descriptor)
    connection.sendmsg([_EMPTY_FRAME], [rights] if value.descriptor >= 0 else [], _NO_SIGPIPE)
    if value.is_for_one_message and value.descriptor >= 0:
        descriptor, value.descriptor = value.descriptor, -1
        os.close(descriptor)


class Reader:
    def __init__(
        self,
        connection: socket.socket,
        limit: int = 2**32,
        usual_read: int = _SMALL_READ,
        *,
        large: bool = False,
    ) -> None:
        """Only with `large` does it accept descriptors."""
        self._receive, self._limit, self._usual_read = connection.recvmsg, limit, usual_read
        self.unread, self._room = bytearray(), _ROOM_FOR_ONE if large else 0
        self._arrived: list[Large] = []
        self._attached: list[Large] = []

    @property
    def expected(self) -> int:
        """The length of the frame that has come in part."""
        return int(_LENGTH.unpack_from(self.unread)[0]) if len(self.unread) >= 4 else 0

    def read(self) -> list[bytes]:
        """The frames that one read completes. Raises ConnectionError at the end, or past the limit."""
        unread = self.unread
        size = _LARGE_READ if unread else self._usual_read
        data, rights, flags, _ = self._receive(size, self._room, _NOT_INHERITED)
        if not data:
            raise ConnectionResetError
        if rights or (flags & _CUT and self._room):
            self._arrived.append(MemoryFile(_DESCRIPTOR.unpack(rights[0][2])[0] if rights else -1))
        elif (
            not (unread or self._attached) and len(data) > 4 and _LENGTH.unpack_from(data)[0] == len(data) - 4
        ):
            return [data[4:]]  # the usual case, worth its own line
        unread += data
        frames: list[bytes] = []
        start, size = 0, len(unread)
        with memoryview(unread) as view:
            while size - start >= 4:
                if (length := _LENGTH.unpack_from(view, start)[0]) > self._limit:
                    raise ConnectionAbortedError
                if (end := start + 4 + length) > size:
                    break
                if not length and self._room:
                    self._attached.append(self._arrived.pop(0) if self._arrived else MemoryFile(-1))
                elif self._attached:
                    frames.append(laden := Laden(view[start + 4 : end]))
                    laden.attached, self._attached = self._attached, []
                else:
                    frames.append(view[start + 4 : end].tobytes())
                start = end
        del unread[:start]
        return frames

    def clear(self) -> None:
        self.unread, self._arrived, self._attached = bytearray(), [], []


class Unsent:
    """Frames that wait for room in a socket that never blocks."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self.data, self._gone = connection, bytearray(), 0
        self._attached: deque[tuple[int, Large]] = deque()

    @property
    def size(self) -> int:
        return len(self.data) + len(self._attached) * WEIGHT_OF_A_LARGE_VALUE

    def add(self, message: bytes) -> None:
        if type(message) is Laden:
            for value in message.attached:
                self._attached.append((self._gone + len(self.data), value))
                self.data += _EMPTY_FRAME
        self.data += _LENGTH.pack(len(message))
        self.data += message

    def send(self) -> None:
        """As much as fits."""
        try:
            while self._attached:
                if before := self._attached[0][0] - self._gone:
                    self._drop(self._connection.send(self.data[: min(before, _LARGE_READ)], _NO_SIGPIPE))
                else:
                    send_large(self._connection, self._attached[0][1])
                    self._attached.popleft()
                    self._drop(len(_EMPTY_FRAME))
            self._drop(self._connection.send(self.data, _NO_SIGPIPE))
        except BlockingIOError:
            pass

    def clear(self) -> None:
        self._drop(len(self.data))
        self._attached.clear()

    def _drop(self, count: int) -> None:
        del self.data[:count]
        self._gone += count


class Writer:
    """Never blocks. Once told of a backlog, its owner calls `flush` whenever the socket is writable."""

    def __init__(
        self, connection: socket.socket, on_backlog: Callable[[bool], None], on_lost: Callable[[], None]
    ) -> None:
        self._send, self._on_backlog, self._on_lost = connection.send, on_backlog, on_lost
        self.unsent, self._has_backlog = Unsent(connection), False

    def write(self, data: bytes, more: bool = False) -> int:
        """Returns the size of the backlog. With `more`, it may wait for the next write, or for `push`."""
        unsent = self.unsent
        if more or unsent.data or len(data) > _LARGE_READ or type(data) is Laden:
            unsent.add(data)
            if more and not self._has_backlog and len(unsent.data) < _MOST_GATHERED and type(data) is bytes:
                return 0
        else:
            data = _LENGTH.pack(len(data)) + data
            try:
                if (sent := self._send(data)) == len(data):
                    return 0
            except BlockingIOError:
                sent = 0
            unsent.data += data[sent:]
        return self.push()

    def push(self) -> int:
        """Sends what has waited for more. Returns the size of the backlog."""
        if self.unsent.data and not self._has_backlog:
            self.unsent.send()
            if self.unsent.data:
                self._has_backlog = True
                self._on_backlog(True)
        return self.unsent.size

    def clear(self) -> None:
        """For good. It lets go of its owner, which a cycle would keep until a rare full collection."""
        self.unsent.clear()
        self._has_backlog, self._on_lost = False, lambda: None

    def flush(self) -> None:
        """Calls `on_lost` if the connection has failed."""
        try:
            self.unsent.send()
        except OSError:
            self._on_lost()
            return
        if not self.unsent.data:
            self._has_backlog = False
            self._on_backlog(False)

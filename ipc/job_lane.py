"""The lane for actions, events and steps, which carries several at a time.

Requests and replies go on a socket pair. Each request also has a ticket, its number, in a pipe that both
ends can read. The worker begins a request only once it has read the ticket, and the parent takes one back by
reading the ticket first. The kernel gives each ticket to one reader, so both know exactly what has begun,
even when the worker is stuck or dead.
"""

import os
import struct
from collections import deque
from os import read
from socket import MSG_NOSIGNAL, recv_fds, socket  # now, before gevent can replace it
from typing import Any

from ipc.stream import USUAL_READ, Reader, Unsent, frame, send_large
from ipc.wire import Laden, Message, RenewedPacker, make, unpack, unpack_plain

_TICKET = struct.Struct("Q")
_ALL_TICKETS = 64 * 1024
_NO_SIGPIPE = int(MSG_NOSIGNAL)  # a worker may have made that signal fatal again


class _End:
    def __init__(self, connection: socket, tickets: int) -> None:
        self.socket, self.tickets = connection, tickets
        self._reader, self._pack = (
            Reader(connection, usual_read=USUAL_READ, large=True),
            RenewedPacker(USUAL_READ).pack,
        )
        self.count = 0
        """The number of the next request."""

    def close(self) -> None:
        self.socket.close()
        os.close(self.tickets)


class ParentEnd(_End):
    """Never blocks. While `unsent` holds data, its owner calls `flush` whenever the socket is writable."""

    def __init__(self, connection: socket, tickets: int) -> None:
        connection.setblocking(False)
        super().__init__(connection, tickets)
        self.unsent = Unsent(connection)

    def send(self, requests: list[Message]) -> None:
        tickets = b""
        for request in requests:
            self.unsent.add(self._pack((type(request).__name__, request)))
            tickets += _TICKET.pack(self.count)
            self.count += 1
        self.flush()
        os.write(self.tickets, tickets)

    def flush(self) -> None:
        try:
            self.unsent.send()
        except ConnectionError:  # the keeper will say how the process ended
            self.unsent.clear()

    def take_back(self, most: int) -> int:
        """Of the latest requests, those that have not begun. Returns how many."""
        try:
            tickets = read(self.tickets, _ALL_TICKETS)
        except BlockingIOError:
            return 0
        count = min(most, len(tickets) // _TICKET.size)
        if kept := tickets[: len(tickets) - count * _TICKET.size]:
            os.write(self.tickets, kept)
        return count

    def receive(self) -> list[tuple[Message, float, int]]:
        """Each reply with its call's seconds and number. Raises BlockingIOError, or ConnectionError."""
        replies = []
        for data in self._reader.read():
            name, fields, seconds, number = unpack_plain(data)
            replies.append((make(name, fields), seconds, number))
        return replies


class WorkerEnd(_End):
    """Its methods raise ConnectionError once the parent has gone."""

    def __init__(self, health_lane: socket) -> None:
        """The parent sends the lane's descriptors on `health_lane`."""
        if not (descriptors := recv_fds(health_lane, 1, 2)[1]):
            raise ConnectionResetError
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        super().__init__(socket(fileno=descriptors[0]), descriptors[1])
        self.socket.setblocking(True)  # whatever default timeout a worker has set
        self.requests: deque[bytes] = deque()
        """Those that have been read. Their tickets may have been taken back."""

    def begin_next(self) -> Any:
        """The next request, which cannot be taken back any more, or None."""
        try:
            (number,) = _TICKET.unpack(read(self.tickets, _TICKET.size))
        except BlockingIOError:
            return None
        while True:
            while not self.requests:
                self.requests += self._reader.read()
            request, self.count = self.requests.popleft(), self.count + 1
            if self.count > number:  # those before it were taken back
                return unpack(request)

    def reply(self, reply: Message, seconds: float, number: int) -> None:
        """Before the next begins, so that a crash in that one loses nothing of this."""
        data = self._pack((type(reply).__name__, reply, seconds, number))
        if type(data) is Laden:
            for value in data.attached:
                send_large(self.socket, value)
        self.socket.sendall(frame(data), _NO_SIGPIPE)

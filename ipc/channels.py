"""ZeroMQ sockets over Unix paths. No other module knows ZeroMQ."""

import os
import threading
from enum import Enum, auto
from typing import Any

import zmq

from ipc.wire import Message, pack, unpack

MAX_MESSAGE_BYTES = 32 * 1024 * 1024
SOCKETS_FOLDER = "sockets"
SERVICE_SOCKET = f"{SOCKETS_FOLDER}/mop"

# Plain ints: arithmetic on pyzmq's enums costs more than the calls that take them.
_EVENTS, _READABLE, _WRITABLE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.POLLOUT)
_NO_WAIT, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)

_contexts: dict[int, zmq.Context[zmq.Socket[bytes]]] = {}
_creating = threading.Lock()


class ChannelError(OSError):
    """A socket could not be opened."""


def lane_paths(state_dir: str, incarnation: int) -> tuple[str, str]:
    """Where one process serves its lifecycle and health lanes. No successor reuses them."""
    stem = f"{state_dir}/{SOCKETS_FOLDER}/{incarnation}"
    return f"{stem}.life", f"{stem}.health"


def _context() -> zmq.Context[zmq.Socket[bytes]]:
    pid = os.getpid()  # a context is useless after a fork
    if pid not in _contexts:
        with _creating:
            if pid not in _contexts:
                context = zmq.Context()
                context.set(zmq.MAX_SOCKETS, 16384)
                _contexts[pid] = context
    return _contexts[pid]


def flush_and_close_all() -> None:
    """Deliver what closed sockets still hold, before the process exits."""
    _contexts.pop(os.getpid()).destroy()


class _Channel:
    def __init__(self, kind: int, path: str, *, bind: bool, options: dict[int, int] | None = None) -> None:
        try:
            self._socket = _context().socket(kind)
            for option, value in {zmq.LINGER: 0, **(options or {})}.items():
                self._socket.set(option, value)
            (self._socket.bind if bind else self._socket.connect)(f"ipc://{path}")
        except zmq.ZMQError as error:
            raise ChannelError(error.errno, os.strerror(error.errno or 0)) from None

    def fileno(self) -> int:
        """Signals only changes, and any use of the socket may swallow one: ask `readable` after each."""
        return self._socket.fileno()

    def readable(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _READABLE)  # type: ignore[operator]

    def close(self) -> None:
        self._socket.close()


class _Lane(_Channel):
    def send(self, item: Message) -> None:
        self._socket.send(pack(item))

    def receive(self) -> Any:
        return unpack(self._socket.recv())


class Requester(_Lane):
    """The asking end of a lane. It never reconnects, since its peer never comes back."""

    def __init__(self, path: str) -> None:
        # A long interval, not -1: a socket with no connection left would block in `send`.
        super().__init__(zmq.REQ, path, bind=False, options={zmq.RECONNECT_IVL: 2**30})


class Replier(_Lane):
    def __init__(self, path: str) -> None:
        super().__init__(zmq.REP, path, bind=True)

    def wait(self, other: int) -> bool:
        """Block until a request comes (True) or the descriptor `other` is readable (False)."""
        ready = zmq.zmq_poll([(self._socket, _READABLE), (other, _READABLE)])
        return other not in dict(ready)


class Server(_Channel):
    def __init__(self, path: str) -> None:
        options: dict[int, int] = {
            zmq.MAXMSGSIZE: MAX_MESSAGE_BYTES,
            zmq.BACKLOG: 1024,
            zmq.RCVHWM: 16,
            zmq.SNDHWM: 100_000,
            zmq.LINGER: 200,
        }
        super().__init__(zmq.ROUTER, path, bind=True, options=options)

    def receive(self) -> tuple[bytes, bytes]:
        """The sender and its message. Frames after the first are not part of the protocol."""
        sender = self._socket.recv()
        frame = last = self._socket.recv(copy=False)
        while last.more:
            last = self._socket.recv(copy=False)
        return sender, frame.bytes

    def send(self, receiver: bytes, data: bytes) -> None:
        self._socket.send(receiver, _MORE)
        self._socket.send(data)


class DialerState(Enum):
    READABLE = auto()
    WAITING = auto()
    CLOSED = auto()


class Dialer(_Channel):
    """One connection to a Server. It never reconnects, so no request can reach a later server."""

    PATIENCE = 0.1

    def __init__(self, path: str) -> None:
        options: dict[int, int] = {
            zmq.RECONNECT_IVL: -1,
            zmq.RCVTIMEO: int(self.PATIENCE * 1000),
            zmq.SNDHWM: 0,  # each queued request has a caller waiting for it, which is limit enough
            zmq.RCVHWM: 0,
        }
        super().__init__(zmq.DEALER, path, bind=False, options=options)

    def state(self) -> DialerState:
        events: int = self._socket.get(_EVENTS)  # type: ignore[assignment]
        if events & _READABLE:
            return DialerState.READABLE
        return DialerState.WAITING if events & _WRITABLE else DialerState.CLOSED

    def connected(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _WRITABLE)  # type: ignore[operator]

    def send(self, data: bytes) -> bool:
        try:
            self._socket.send(data, _NO_WAIT)
        except zmq.Again:
            return False
        return True

    def receive(self) -> bytes | None:
        """The next reply, or None after PATIENCE seconds."""
        try:
            return self._socket.recv()
        except zmq.Again:
            return None

"""The ZeroMQ lane on which the parent drives a worker's life cycle. No other module knows ZeroMQ."""

import functools
from typing import Any

import zmq

from ipc.stream import SOCKETS_FOLDER
from ipc.wire import Message, plain_packer, unpack

# Plain ints: arithmetic on pyzmq's enums costs more than the calls that take them.
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


def lane_path(state_dir: str, incarnation: int) -> str:
    """Where one process serves its lane. No successor reuses it."""
    return f"{state_dir}/{SOCKETS_FOLDER}/{incarnation}"


_send = zmq.backend.Socket.send  # without the wrapper, which is for frames and groups
_LARGE = 4096


@functools.cache
def _context() -> zmq.Context[zmq.Socket[bytes]]:
    """Made on first use, since a context is useless after a fork."""
    return zmq.Context()


def allow_sockets(count: int) -> None:
    """Before the first is made. Each costs memory whether it is used or not."""
    _context().set(zmq.MAX_SOCKETS, count)


class _Lane:
    def __init__(self, kind: int, path: str, *, bind: bool, options: dict[int, int] | None = None) -> None:
        self._pack = plain_packer()
        self._socket = _context().socket(kind)
        for option, value in {zmq.LINGER: 0, **(options or {})}.items():
            self._socket.set(option, value)
        (self._socket.bind if bind else self._socket.connect)(f"ipc://{path}")

    def fileno(self) -> int:
        """Signals only changes, and any use of the socket may swallow one: ask `readable` after each."""
        return self._socket.fileno()

    def readable(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _READABLE)  # type: ignore[operator]

    def close(self) -> None:
        self._socket.close()

    def send(self, item: Message) -> None:
        data = self._pack((type(item).__name__, item))
        if len(data) > _LARGE:
            self._pack = plain_packer()  # a packer keeps its largest buffer
        _send(self._socket, data)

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

"""One-byte notes between a worker and its keeper. The worker's signals arrive as their numbers too."""

import contextlib
import socket

LISTENING, FINISHED = 200, 201  # from the worker
STOPPING, DUMP_STACKS = 202, 203  # from the keeper


def write(leash: socket.socket, note: int) -> None:
    with contextlib.suppress(OSError):
        leash.send(bytes([note]), socket.MSG_DONTWAIT)


def read(leash: socket.socket) -> bytes:
    """The waiting notes; none once the other end has closed."""
    try:
        return leash.recv(4096)
    except ConnectionError:
        return b""

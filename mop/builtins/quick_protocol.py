"""uvicorn's protocol, less two costs of each request: a system call, and the worker's watch on its task."""

import asyncio
from functools import partial
from typing import Any

_STATUS_LINE = b"HTTP/1.1 "
_MOST_JOINED = 64 * 1024  # to copy more takes longer than to send it apart


def quickened(protocol: Any) -> Any:
    """For the running loop."""
    loop = asyncio.get_running_loop()
    unwatched = _UnwatchedLoop(loop)

    class Quick(protocol):  # type: ignore[misc]
        def __init__(self, **given: Any) -> None:
            super().__init__(**given | {"_loop": unwatched})

        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(_JoiningTransport(transport, loop))

    return Quick


class _UnwatchedLoop:
    """The worker's loop watches each task for a failure that nothing awaits. uvicorn logs a request's own."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.create_task = partial(asyncio.Task, loop=loop)
        self.call_later, self._loop = loop.call_later, loop

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)


class _JoiningTransport:
    """Sends a response's head together with its body, if that follows within the same turn of the loop."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._call_soon, self._head = transport, loop.call_soon, b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head and len(data) <= _MOST_JOINED:
            data, self._head = self._head + data, b""
        elif self._head:
            self._flush()
        elif type(data) is bytes and data.startswith(_STATUS_LINE):
            self._head = data
            self._call_soon(self._flush)
            return
        self._transport.write(data)

    def _flush(self) -> None:
        if head := self._head:
            self._head = b""
            if not self.is_closing():
                self._transport.write(head)

    def __getattr__(self, name: str) -> Any:
        self._flush()  # it may be about to be closed
        return getattr(self._transport, name)

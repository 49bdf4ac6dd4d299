"""Runs an ASGI application with uvicorn, on the worker's own event loop."""

import contextlib
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn

from worker_runtime.errors import Refused


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]
        raise Refused(
            f"cannot listen on {host}:{port}: {reason}; free the port, or change `listen`"
        ) from None


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the runtime owns them


class Serving:
    def __init__(self, app: Any, listener: socket.socket, **options: Any) -> None:
        config = uvicorn.Config(app, log_config=None, access_log=False, server_header=False, **options)
        self._server, self._listener = _Server(config), listener

    async def start(self) -> None:
        """Not `serve`, whose main loop wakes ten times a second to look at a flag."""
        config = self._server.config
        config.load()
        self._server.lifespan = config.lifespan_class(config)
        await self._server.startup([self._listener])

    async def stop(self) -> None:
        if self._server.started:
            await self._server.shutdown([self._listener])

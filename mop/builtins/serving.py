"""Runs an ASGI application with uvicorn, on the worker's own event loop and the socket that it was given."""

import asyncio
import email.utils
import functools
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

import uvicorn
from uvicorn.server import ServerState

from mop.builtins.quick_protocol import quickened
from worker_runtime.errors import Refused

TIME_TO_HANG_UP = 1.0
_LOOK_EVERY = 0.01


@functools.lru_cache(1)
def _headers(second: float, closing: bool) -> list[tuple[bytes, bytes]]:
    date = email.utils.formatdate(second, usegmt=True).encode()
    return [(b"date", date), *[(b"connection", b"close")] * closing]


class _State(ServerState):
    """uvicorn keeps the date in a loop that wakes ten times a second. This one needs no such loop."""

    closing = False

    @property
    def default_headers(self) -> list[tuple[bytes, bytes]]:
        return _headers(time.time() // 1, self.closing)

    @default_headers.setter
    def default_headers(self, headers: object) -> None:
        pass


class Serving:
    def __init__(self, app: Any, descriptor: int | None, **options: Any) -> None:
        assert descriptor is not None
        logging.getLogger("uvicorn").setLevel(max(logging.WARNING, logging.root.level))
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, **options))
        self._state = self._server.server_state = _State()
        self._listener = socket.socket(fileno=descriptor)

    async def start(self, wrap: Callable[[Any], Any] = lambda app: app) -> None:
        config = self._server.config
        config.load()
        config.loaded_app = wrap(config.loaded_app)
        config.http_protocol_class = quickened(config.http_protocol_class)
        self._server.lifespan = config.lifespan_class(config)
        try:
            await self._server.startup([self._listener])
        except SystemExit:
            pass
        except OSError as error:
            raise Refused(
                "cannot listen on {}:{}: {}".format(*self._listener.getsockname()[:2], error.strerror)
            ) from None
        if not self._server.started:
            raise Refused("the application's lifespan failed to start; the log has its error")

    async def stop(self) -> None:
        """Closing an idle connection would race its client's next request, so ask it to hang up first."""
        if not self._server.started:
            return
        self._state.closing = True
        asyncio.get_running_loop().remove_reader(self._listener)
        await asyncio.sleep(_LOOK_EVERY)  # for connections that were accepted, but are not set up yet
        for server in self._server.servers:
            server.close()
        await asyncio.sleep(0)  # uvloop has accepted until now, and sets a connection up in one turn
        deadline = time.monotonic() + TIME_TO_HANG_UP
        while self._state.connections and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_EVERY)
        await self._server.shutdown()

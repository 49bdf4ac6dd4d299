"""The built-in worker `http`, which serves the application's own ASGI app."""

from __future__ import annotations  # or those of an inner function are worked out for each request

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from uvicorn.loops.auto import auto_loop_factory

from mop.builtins.serving import TIME_TO_HANG_UP, Serving
from worker_runtime.api.worker import Worker, context_of
from worker_runtime.errors import Error
from worker_runtime.units import SHARE_BEFORE_DESCENDANTS


class Http(Worker):
    start_priority = 1000
    stop_priority = 0

    @staticmethod
    def _new_event_loop() -> asyncio.AbstractEventLoop:
        """The one that uvicorn would choose: uvloop's, if that is installed."""
        return auto_loop_factory()()

    def initialize(self) -> None:
        here = context_of(self)
        # An endless stream must be cut in time for the lifespan to shut down.
        patience = max(0.1, here.options["stop_timeout"] * SHARE_BEFORE_DESCENDANTS - TIME_TO_HANG_UP)
        self._serving = Serving(here.wrapped, here.listener, timeout_graceful_shutdown=patience)

    async def start(self) -> None:
        await self._serving.start(self._unless_interrupted)

    async def stop(self) -> None:
        await self._serving.stop()

    def _unless_interrupted(self, app: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
        """A handler whose program MOP has signalled must not answer as if all had gone well."""
        here = context_of(self)

        def serve(scope: Any, receive: Any, send: Callable[[Any], Awaitable[None]]) -> Awaitable[None]:
            def send_if_sound(message: Any) -> Awaitable[None]:
                if here.interrupted:
                    raise Error("the request was interrupted: MOP signalled a process that http had started")
                return send(message)

            if scope["type"] != "http":
                return app(scope, receive, send)
            if here.spans:
                return here.spans.of_request(app, scope, receive, send_if_sound)
            return app(scope, receive, send_if_sound)

        return serve

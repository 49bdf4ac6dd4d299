"""The built-in worker `http`, which serves the application's own ASGI app."""

from mop.builtins.serving import TIME_TO_HANG_UP, Serving
from worker_runtime.worker import Worker, context_of


class Http(Worker):
    start_priority = 1000
    stop_priority = 0

    def initialize(self) -> None:
        here = context_of(self)
        # An endless stream must be cut in time for the lifespan to shut down.
        patience = max(0.1, here.options["stop_timeout"] * 0.8 - TIME_TO_HANG_UP)
        self._serving = Serving(here.wrapped, here.listener, timeout_graceful_shutdown=patience)

    async def start(self) -> None:
        await self._serving.start()

    async def stop(self) -> None:
        await self._serving.stop()

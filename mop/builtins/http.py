"""The built-in worker `http`, which serves the application's own ASGI app."""

from mop.builtins.serving import Serving
from worker_runtime.worker import Worker, context_of


class Http(Worker):
    start_priority = 1000
    stop_priority = 0

    def initialize(self) -> None:
        here = context_of(self)
        self._serving = Serving(here.wrapped, here.listener)

    async def start(self) -> None:
        await self._serving.start()

    async def stop(self) -> None:
        await self._serving.stop()

"""The built-in worker `admin`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ipc import requests
from mop.builtins.serving import Serving, listen
from worker_runtime.client.connection import Connection
from worker_runtime.errors import Error
from worker_runtime.worker import Worker, context_of

_PROBE_TIMEOUT = 2.0


def _probe(connection: Connection, key: str) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        try:
            up = (await asyncio.to_thread(connection.request, requests.GetHealth(), _PROBE_TIMEOUT))[key]
        except Error:
            up = False
        return JSONResponse({"status": "UP" if up else "DOWN"}, 200 if up else 503)

    return answer


class Admin(Worker):
    def initialize(self) -> None:
        logging.getLogger("uvicorn").setLevel(logging.WARNING)
        connection = Connection(context_of(self).state_dir)
        paths = {"": "healthy", "/liveness": "state", "/readiness": "ready"}
        routes = [Route(f"/actuator/health{path}", _probe(connection, key)) for path, key in paths.items()]
        self._serving = Serving(Starlette(routes=routes), listen(*self.settings["listen"]), lifespan="off")

    async def start(self) -> None:
        await self._serving.start()

    async def stop(self) -> None:
        await self._serving.stop()

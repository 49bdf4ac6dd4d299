"""The admin server's paths. Each passes a request on to the parent."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, get_args

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from ipc import requests
from ipc.jsonable import jsonable
from ipc.replies import HistoryKind
from ipc.wire import Message
from mop.builtins.admin import metrics, runs_api
from mop.builtins.admin.browser import PAGE, to_dashboard
from mop.builtins.admin.exchange import answer, body_of, flag
from worker_runtime import errors, values
from worker_runtime.client import action_request, scale_request
from worker_runtime.client.transport import DEFAULT_TIMEOUT, Transport

if TYPE_CHECKING:
    from ipc.replies import ChangeOutcome, Health
    from ipc.status import Status

HEALTH_PATHS: dict[str, Callable[[Health], bool]] = {
    "/actuator/health": lambda health: health["healthy"],
    "/actuator/health/liveness": lambda health: True,  # the parent has answered
    "/actuator/health/readiness": lambda health: health["ready"],
}
_PROBE_TIMEOUT = 2.0
_STATUSES = {
    errors.Invalid: 400,
    errors.NotFound: 404,
    errors.RemoteError: 500,
    errors.Unavailable: 503,
    errors.Timeout: 504,
}

_Endpoint = Callable[[Request], Awaitable[Response]]


def _on_error(request: Request, error: Exception) -> Response:
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 409)
    body: dict[str, object] = {"error": str(error)}
    if isinstance(error, errors.RemoteError):
        body = {"error": error.message, "traceback": error.traceback}
        if error.cut_short:
            body["cut_short"] = True
    elif isinstance(error, errors.NotRunning):  # it ended with the request under way
        body["unanswered"] = True
    elif isinstance(error, errors.NotRestarted):
        body["not_restarted"] = True
    return answer(body, status)


def _restart(request: Request, name: str) -> Message:
    return requests.Restart(name, flag(request, "force"), wait=name != "admin")  # it cannot outlive itself


def _not_admin(name: str) -> str:
    if name == "admin":
        raise errors.Invalid("that could leave no admin server to undo it; use the command line")
    return name


def _number(request: Request, name: str) -> int | None:
    if not (text := request.query_params.get(name)):
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 18):
        raise errors.Invalid(f"{name} must be a whole number")
    return int(text)


def _history(request: Request) -> Message:
    worker, kinds = request.query_params.get("worker") or None, tuple(request.query_params.getlist("kind"))
    if not set(kinds) <= set(known := get_args(HistoryKind)):
        raise errors.Invalid(f"kind must be one of {', '.join(known)}")
    return requests.GetHistory(worker, kinds, _number(request, "limit") or 100, _number(request, "each"))


_READS: dict[str, Callable[..., Message]] = {
    "/admin/workers": lambda request: requests.GetStatus(),
    "/admin/workers/{name}/restarts": lambda request, name: requests.GetRestarts(name),
    "/admin/workers/{name}/stacks": lambda request, name: requests.GetStacks(name),
    "/admin/workers/{name}/logs": lambda request, name: requests.GetLogs(name),
    "/admin/samples": lambda request: requests.GetSamples(_number(request, "after") or 0),
    "/admin/history": _history,
    "/admin/instances": lambda request: requests.GetInstances(),
    "/api/actions/{name}": lambda request, name: requests.GetActions(name),
}
_CHANGES: dict[str, Callable[..., Message]] = {
    "/admin/workers/{name}/restart": _restart,
    "/admin/workers/{name}/trigger": lambda request, name: requests.Trigger(name, flag(request, "wait")),
    "/admin/workers/{name}/stop": lambda request, name: requests.StopWorker(_not_admin(name)),
    "/admin/workers/{name}/start": lambda request, name: requests.StartWorker(name),
    "/admin/workers/{name}/scale": lambda request, name: scale_request(
        _not_admin(name), body_of(request).get("replicas")
    ),
    "/admin/reload": lambda request: requests.Reload(),
    "/admin/shutdown": lambda request: requests.Shutdown(),
}


def application(parent: Transport) -> Starlette:
    def probe(is_up: Callable[[Health], bool]) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            try:
                up = is_up(await parent.request(requests.GetHealth(), _PROBE_TIMEOUT))
            except errors.Error:
                up = False
            return answer({"status": "UP" if up else "DOWN"}, 200 if up else 503)

        return endpoint

    def relay(make: Callable[..., Message]) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            message = make(request, **request.path_params)
            if request.method != "POST":
                return answer(await parent.request(message))
            outcome: ChangeOutcome | list[str] | int | None = await parent.request(message, None)
            if isinstance(outcome, list):
                return answer({"ok": True, "changes": outcome})
            harms = outcome["harms"] if isinstance(outcome, dict) else None
            return answer({"ok": True, "harms": harms} if harms else {"ok": True})

        return endpoint

    async def call(request: Request) -> Response:
        name, action = request.path_params["name"], request.path_params["action"]
        timeout = values.seconds("timeout", request.query_params.get("timeout", DEFAULT_TIMEOUT))
        arguments, form = body_of(request), "text" if flag(request, "text") else "json"
        if form == "text" and not all(isinstance(value, str | None) for value in arguments.values()):
            raise errors.Invalid("with text=true, every argument must be a string or null")
        message = action_request(name, action, arguments, timeout, form)
        return answer(jsonable(await parent.request(message, timeout, values.decode)))

    async def profile(request: Request) -> Response:
        seconds = values.seconds("seconds", request.query_params.get("seconds", "10"))
        return answer(await parent.request(requests.Profile(request.path_params["name"], seconds or 0), None))

    async def scrape(request: Request) -> Response:
        status: Status = await parent.request(requests.GetStatus())
        figures = await parent.request(requests.GetFigures())
        page = await asyncio.to_thread(metrics.render, status, figures)  # a large one must not hold up probes
        return Response(page, media_type=metrics.MEDIA_TYPE)

    async def page(request: Request) -> Response:
        return FileResponse(PAGE / "index.html")

    async def elsewhere(request: Request) -> Response:
        return to_dashboard(request)

    routes = [
        *(Route(path, probe(is_up)) for path, is_up in HEALTH_PATHS.items()),
        *(Route(path, relay(make)) for path, make in _READS.items()),
        *(Route(path, relay(make), methods=["POST"]) for path, make in _CHANGES.items()),
        Route("/admin/workers/{name}/profile", profile, methods=["POST"]),
        Route("/api/actions/{name}/{action}", call, methods=["POST"]),
        *runs_api.paths(parent),
        Route("/metrics", scrape),
        Route("/", elsewhere),
        Route("/dashboard/", elsewhere),
        Route("/dashboard", page),
        Mount("/assets", StaticFiles(directory=PAGE)),
    ]
    return Starlette(routes=routes, exception_handlers={errors.Error: _on_error})

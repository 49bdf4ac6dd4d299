"""The span of an HTTP request. It names the route, and never the path or the query, which may be private."""

from __future__ import annotations  # or those of an inner function are worked out for each request

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from opentelemetry import context, propagate
from opentelemetry.trace import SpanKind, StatusCode

if TYPE_CHECKING:
    from worker_runtime.traces.spans import Spans

_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"}
_Send = Callable[[Any], Awaitable[None]]


async def serve(
    spans: Spans, app: Callable[..., Awaitable[None]], scope: Any, receive: Any, send: _Send
) -> None:
    given: dict[str, list[str]] = {}
    for name, value in scope["headers"]:
        given.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
    outer = propagate.extract(given, context.Context())
    method = scope["method"] if scope["method"] in _METHODS else "_OTHER"
    attributes = spans.attributes | {"http.request.method": method, "url.scheme": scope["scheme"]}
    span = spans.tracer.start_span(method, outer, SpanKind.SERVER, attributes)

    def send_and_note(message: Any) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            span.set_attribute("http.response.status_code", message["status"])
            if message["status"] >= 500:
                span.set_status(StatusCode.ERROR)
        return send(message)

    with spans.inside(span, [span], "request", outer):
        # As a proxy would, or a framework that reads the headers itself would begin a second trace.
        own: dict[str, str] = {}
        propagate.inject(own)
        passed_on = {
            name.lower().encode(): value.encode() for name, value in own.items() if name != "baggage"
        }
        scope["headers"] = [*(one for one in scope["headers"] if one[0] not in passed_on), *passed_on.items()]
        try:
            await app(scope, receive, send_and_note)
        finally:
            if isinstance(route := getattr(scope.get("route"), "path", None), str):
                span.update_name(f"{method} {route}")
                span.set_attribute("http.route", route)

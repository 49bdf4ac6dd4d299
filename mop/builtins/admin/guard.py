"""Decides who may ask the admin server anything, and how much they may send."""

import hashlib
import hmac
from collections.abc import Container

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 1024 * 1024
_COOKIE_LASTS = 30 * 86400
_HEADERS = {
    "content-security-policy": "default-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def _refusal(status: int, why: str, **headers: str) -> Response:
    return JSONResponse(
        {"error": why}, status, {name.replace("_", "-"): value for name, value in headers.items()}
    )


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _from_another_site(request: Request) -> bool:
    """Another port of this host is another site, though it shares our cookies."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if request.method == "GET" and request.headers.get("sec-fetch-dest") == "document":
        return False  # a link was followed, which neither reads nor changes anything
    if site is not None:
        return site not in ("same-origin", "none")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


class Guard:
    def __init__(self, app: ASGIApp, token: str, open_paths: Container[str]) -> None:
        self._app, self._token, self._open_paths = app, token, open_paths
        # The cookie is not the token, and its name keeps apart the instances on one host.
        self._cookie = hmac.new(token.encode(), b"cookie", hashlib.sha256).hexdigest()
        self._cookie_name = f"mop_{hashlib.sha256(self._cookie.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = Request(scope, receive)
        response = self._verdict(request)
        body: bytes | None = b""
        if response is None and (body := await _read_body(request)) is None:
            response = _refusal(413, "the body is over the limit of 1 MiB", connection="close")
        await (response or self._app)({**scope, "mop.body": body}, receive, send_with_headers)

    def _verdict(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if path in self._open_paths:
            return None
        if _from_another_site(request):
            return _refusal(403, "this request comes from another site's page")
        if path == "/dashboard" and _same(request.query_params.get("token", ""), self._token):
            response = RedirectResponse("dashboard", 303)
            secure = request.scope["scheme"] == "https"
            response.set_cookie(self._cookie_name, self._cookie, _COOKIE_LASTS, httponly=True, secure=secure)
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        cookie = request.cookies.get(self._cookie_name, "")
        if (scheme.lower() == "bearer" and _same(bearer.strip(), self._token)) or _same(cookie, self._cookie):
            return None
        why = "open the address that `mop dashboard` prints, or send its token as a Bearer header"
        return _refusal(401, why, www_authenticate="Bearer")


async def _read_body(request: Request) -> bytes | None:
    """None if it is too large, which is known without reading it where its length is declared."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return None
    body: bytes = b""
    while (message := await request.receive())["type"] == "http.request":
        body += bytes(message.get("body", b""))
        if len(body) > MAX_BODY_BYTES:
            return None
        if not message.get("more_body"):
            return body
    return None  # the client has gone, and half a request must not be carried out

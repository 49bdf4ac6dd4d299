"""Decides who may ask the admin server anything, and how much they may send."""

import hmac
from collections.abc import Container

from starlette.datastructures import MutableHeaders, QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mop.builtins.admin import browser

MAX_BODY_BYTES = 1024 * 1024
_MAX_SIGN_IN_BYTES = 16 * 1024
_HEADERS = {
    "content-security-policy": "default-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "strict-origin",  # the address has the token while the page loads its files
    "cache-control": "no-store",
}


def _refusal(status: int, why: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": why}, status, headers)


def _no_token() -> Response:
    why = "open the address that `mop dashboard` prints, or send its token as a Bearer header"
    return _refusal(401, why, {"www-authenticate": "Bearer"})


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _from_another_site(request: Request) -> bool:
    """Another port of this host is one too. A proxy may add the token to whatever a browser sends."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if request.method == "GET" and request.headers.get("sec-fetch-dest") == "document":
        return False  # a link was followed, which neither reads nor changes anything
    if site is not None:
        return site not in ("same-origin", "none")
    hosts = (request.headers.get("host"), request.headers.get("x-forwarded-host"))  # a page can set neither
    return origin is not None and origin.partition("://")[2] not in hosts


class Guard:
    def __init__(self, app: ASGIApp, token: str, open_paths: Container[str]) -> None:
        self._app, self._token, self._open_paths = app, token, open_paths
        self._browsers_key = hmac.new(token.encode(), b"browser", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = Request(scope, receive)
        response = await self._verdict(request)
        body: bytes | None = b""
        if response is None and (body := await _read_body(request, MAX_BODY_BYTES)) is None:
            response = _refusal(413, "the body is over the limit of 1 MiB", {"connection": "close"})
        await (response or self._app)({**scope, "mop.body": body}, receive, send_with_headers)

    async def _verdict(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if path == "/dashboard" and request.method == "POST":
            return await self._sign_in(request)
        if path in self._open_paths or browser.is_of_the_page(path):
            return None
        # Not in Authorization, which a proxy that asks for a password of its own needs.
        if _same(request.headers.get("x-mop-access-key", ""), self._browsers_key):
            return None
        if _from_another_site(request):
            return _refusal(403, "this request comes from another site's page")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _same(bearer.strip(), self._token):
            return None
        is_visit = "text/html" in request.headers.get("accept", "")
        return browser.to_dashboard(request) if is_visit else _no_token()

    async def _sign_in(self, request: Request) -> Response:
        """The body is the token, or an address that has it."""
        typed = (await _read_body(request, _MAX_SIGN_IN_BYTES) or b"").decode(errors="replace").strip()
        offered = typed, QueryParams(typed.partition("?")[2]).get("token", "")
        if any(_same(token, self._token) for token in offered):
            return JSONResponse({"key": self._browsers_key})
        return _no_token()


async def _read_body(request: Request, most: int) -> bytes | None:
    """None if it is too large, which is known without reading it where its length is declared."""
    if int(request.headers.get("content-length", 0)) > most:
        return None
    body: bytes = b""
    while (message := await request.receive())["type"] == "http.request":
        body += bytes(message.get("body", b""))
        if len(body) > most:
            return None
        if not message.get("more_body"):
            return body
    return None  # the client has gone, and half a request must not be carried out

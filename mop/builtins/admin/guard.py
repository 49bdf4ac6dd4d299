"""Decides who may ask the admin server anything, and how much they may send."""

import hmac
from collections.abc import Container

from starlette.datastructures import MutableHeaders, QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mop.builtins.admin import browser

MAX_BODY_BYTES = 1024 * 1024
_MAX_FORM_BYTES = 16 * 1024
_HEADERS = {
    "content-security-policy": "default-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def _refusal(status: int, why: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": why}, status, headers)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _from_another_site(request: Request) -> bool:
    """Another port of this host is another site, though it shares our cookies."""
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
        self._cookie = browser.Cookie(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if browser.is_renewal(request) and self._has_cookie(request):
                    headers.append("set-cookie", self._cookie.header(request))
            await send(message)

        request = Request(scope, receive)
        response = await self._verdict(request)
        body: bytes | None = b""
        if response is None and (body := await _read_body(request, MAX_BODY_BYTES)) is None:
            response = _refusal(413, "the body is over the limit of 1 MiB", {"connection": "close"})
        await (response or self._app)({**scope, "mop.body": body}, receive, send_with_headers)

    async def _verdict(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if path in self._open_paths or path in browser.FOR_SIGNING_IN:
            return None
        if _from_another_site(request):
            return _refusal(403, "this request comes from another site's page")
        offered = await _offered_tokens(request) if path == "/dashboard" else []
        if any(_same(token, self._token) for token in offered):
            response = browser.to_dashboard(request)
            response.headers["set-cookie"] = self._cookie.header(request)
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if (scheme.lower() == "bearer" and _same(bearer.strip(), self._token)) or self._has_cookie(request):
            return browser.to_dashboard(request) if offered else None
        if "text/html" in request.headers.get("accept", ""):
            return (
                browser.sign_in_page(bool(offered)) if path == "/dashboard" else browser.to_dashboard(request)
            )
        why = "open the address that `mop dashboard` prints, or send its token as a Bearer header"
        return _refusal(401, why, {"www-authenticate": "Bearer"})

    def _has_cookie(self, request: Request) -> bool:
        return _same(request.cookies.get(self._cookie.name, ""), self._cookie.value)


async def _offered_tokens(request: Request) -> list[str]:
    """In the address, or in the sign-in form, where the whole address may have been pasted."""
    if request.method != "POST":
        return request.query_params.getlist("token")[:1]
    typed = QueryParams(await _read_body(request, _MAX_FORM_BYTES) or b"").get("token", "").strip()
    return [typed, QueryParams(typed.partition("?")[2]).get("token", typed)]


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

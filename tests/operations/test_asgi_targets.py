"""`[http]` refuses at the import what uvicorn could not call, and nothing else."""

import functools

import pytest
from starlette.applications import Starlette

from worker_runtime.errors import Refused
from worker_runtime.host.loader import load_asgi_app


async def asgi_3(scope, receive, send): ...
async def handler(request): ...
async def handler_with_defaults(a=0, b=0, c=0): ...
async def stream(request):
    yield


def asgi_2(scope): ...
def factory(debug=False): ...
def plain_handler(request, name): ...
def wsgi(environ, start_response): ...


@functools.wraps(handler)
async def adapted(scope, receive, send): ...


class Endpoint:
    async def __call__(self, request): ...


endpoint, framework, partial = Endpoint(), Starlette(), functools.partial(factory, True)


def test_what_may_be_an_application_is_taken():
    for name in ("asgi_3", "asgi_2", "factory", "adapted", "framework", "Starlette", "partial"):
        assert load_asgi_app(f"{__name__}:{name}") is globals()[name]


@pytest.mark.parametrize(
    "name", ["handler", "handler_with_defaults", "stream", "plain_handler", "endpoint", "wsgi"]
)
def test_what_cannot_be_one_is_refused(name):
    with pytest.raises(Refused, match="is a WSGI app" if name == "wsgi" else "is not an ASGI app"):
        load_asgi_app(f"{__name__}:{name}")

import contextlib
import http.client
import importlib.util
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import free_port, until
from support.web import fetch

EXAMPLE = Path(__file__).parents[2] / "docs/examples/primes"
CODE = """
import contextlib
from fastapi import FastAPI
@contextlib.asynccontextmanager
async def lifespan(app):
    if is_open("broken"): raise OSError("no database")
    mark("up"); yield; mark("down")
api = FastAPI(lifespan=lifespan)
@api.get("/")
async def slow():
    mark("request")
    return await mop.current().aio.call("w", "work")
class W(Traced):
    def start(self): wait_for("start"); mark("start")
    @mop.action
    def work(self): wait_for("go"); return "done"
"""


def test_the_example_fails_no_request_through_rolling_restarts_and_a_reload(app):
    shutil.copytree(EXAMPLE, app.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".mop"))
    port, enough, answers = free_port(), threading.Event(), []
    app.write(app.config.read_text()).start(env={"PORT": str(port)})

    def load(keep_alive):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        while not enough.is_set():
            connection.request("GET", "/primes/1000")
            reply = connection.getresponse()
            answers.append((reply.status, reply.read()))
            if not keep_alive:
                connection.close()

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(load, keep_alive) for keep_alive in (True, True, False, False)]
        try:
            for name in ("http", "sieve", "http"):
                wanted = len(answers) + 20
                until(lambda wanted=wanted: len(answers) > wanted)
                assert app.cli("restart", name, "--force").returncode == 0
            app.config.write_text(
                app.config.read_text().replace("replicas = 2", 'replicas = 2\nstop_timeout = "25s"')
            )
            assert app.cli("reload").stdout == "Reloaded: updated sieve; updated http.\n"
        finally:
            enough.set()
    assert [client.exception() for client in clients] == [None] * 4
    assert set(answers) == {(200, b'{"below":1000,"primes":168}')}
    assert [it["restarts"] for it in app.replicas("http")] == [3, 3]


def test_it_accepts_nothing_until_all_has_started_and_finishes_requests_before_anything_stops(app):
    port = free_port()
    app.write(f'http = {{ app = "app:api", listen = "127.0.0.1:{port}" }}\nworkers.w.target = "app:W"', CODE)
    app.launch().wait_for_marks("initialize")
    with pytest.raises(ConnectionRefusedError):
        fetch(port, "/")
    app.open("start")
    app.wait_for_state("RUNNING")
    with ThreadPoolExecutor(5) as threads:
        replies = [threads.submit(fetch, port, "/") for _ in range(5)]
        app.wait_for_marks("request", 5)
        app.process.terminate()

        def refused():
            with contextlib.suppress(ConnectionRefusedError, ConnectionResetError):
                return socket.create_connection(("127.0.0.1", port)).close()
            return True

        until(refused)
        assert not app.marks("stop")
        app.open("go")
        assert [reply.result().json for reply in replies] == ["done"] * 5
    assert app.wait() == 0
    assert app.story("start", "up", "down", "stop") == ["start w", "up http", "down http", "stop w"]


@pytest.mark.parametrize(
    ("target", "cause"), [("app:api", "no database"), ("app:apo", "did you mean 'api'?")]
)
def test_an_app_that_cannot_start_fails_the_start(app, target, cause):
    app.write(f'http = {{ app = "{target}", listen = "127.0.0.1:{free_port()}" }}', CODE).open("broken")
    assert app.launch().wait() == 1
    assert cause in app.text


def test_an_endless_stream_is_cut_in_time_for_the_lifespan_to_end(app):
    code = CODE + "@api.get('/endless')\nasync def endless(): mark('request'); await asyncio.sleep(600)"
    port = free_port()
    app.start(f'http = {{ app = "app:api", listen = "127.0.0.1:{port}", stop_timeout = 12 }}', code)
    with ThreadPoolExecutor() as threads:
        threads.submit(fetch, port, "/endless")
        app.wait_for_marks("request")
        assert (app.stop(), len(app.marks("down"))) == (0, 1)


def test_a_halted_change_of_address_can_be_undone(app):
    config = 'http = {{ app = "app:api", listen = "127.0.0.1:{}", replicas = 2 }}'.format
    old = free_port()
    app.start(config(old), CODE).open("broken")
    assert app.write(config(free_port())).cli("reload").returncode == 1
    app.close("broken")
    assert app.write(config(old)).cli("reload").returncode == 0
    assert fetch(old, "/openapi.json").status == 200


PLAIN = """
import asyncio
async def api(scope, receive, send):
    if scope["type"] != "http": return
    path = scope["path"]
    await send({"type": "http.response.start", "status": 200, "headers": []})
    if path == "/fails": raise OSError("after the head")
    while path == "/waits" and not is_open("go"): await asyncio.sleep(0.01)
    body = b"x" * 200_000 if path == "/large" else type(asyncio.get_running_loop()).__module__.encode()
    await send({"type": "http.response.body", "body": body})
"""


def test_a_head_is_sent_whether_its_body_comes_at_once_later_or_never(app):
    port = free_port()
    app.write(f'http = {{ app = "app:api", listen = "127.0.0.1:{port}" }}', PLAIN).start()
    loop = b"uvloop" if importlib.util.find_spec("uvloop") else b"asyncio.unix_events"
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:

        def head_of(path, method="GET"):
            connection.request(method, path)
            reply = connection.getresponse()
            assert reply.status == 200
            return reply

        assert head_of("/").read() == loop
        assert head_of("/", "HEAD").read() == b""
        assert head_of("/large").read() == b"x" * 200_000
        waiting = head_of("/waits")
        app.open("go")
        assert waiting.read() == loop
        cut = head_of("/fails")
        with pytest.raises(http.client.IncompleteRead):
            cut.read()

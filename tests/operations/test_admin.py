import hashlib
import hmac
import socket
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import free_port, until
from support.admin import start_with_admin
from support.web import fetch

from mop.builtins.admin import api

CODE = r"""
from decimal import Decimal
class W(Traced):
    interval = 0.02
    def do_work(self): raise OSError(self.settings["password"])
    def get_stats(self): return {"rows": 3, 'a "b"\n\\{é} \ud800': 1.5, "9": {"x": True}, "9.x": 1, "big": 10**400, "text": "x", "worker": 4}
    @mop.action
    def total(self, price: Decimal, count: int = 2): mark("total"); return price * count
    @mop.action
    def fail(self): self.do_work()
"""


@pytest.fixture
def admin(app):
    start_with_admin(app, 'workers.w = { target = "app:W", settings.password = "hunter2" }', CODE, checks=0.1)
    return partial(fetch, app.port, authorization=f"Bearer {app.token}")


def test_without_the_token_only_the_health_paths_and_the_pages_files_answer(app, admin):
    old = hmac.new(app.token.encode(), b"cookie", "sha256").hexdigest()  # browsers may still have it
    reads = [
        *api._READS,
        "/",
        "/metrics",
        "/actuator/health/../../metrics",
        "/nowhere",
    ]
    for method, paths in [
        ("GET", reads),
        (
            "POST",
            [
                *api._CHANGES,
                "/admin/runs/cancel",
                "/api/actions/w/total",
                "/admin/workers/w/profile",
                "/dashboard",
            ],
        ),
    ]:
        for path in paths:
            for header in (
                {},
                {"authorization": "Bearer wrong"},
                {"authorization": "Bearer é"},
                {"cookie": f"mop_{hashlib.sha256(old.encode()).hexdigest()[:8]}={old}"},
                {"x_mop_access_key": old},
            ):
                assert fetch(app.port, path.format(name="w"), method, **header).status == 401, path
    assert [fetch(app.port, path).json for path in api.HEALTH_PATHS] == [{"status": "UP"}] * 3
    for path, status in [("main.js", 200), ("../admin/workers", 404), ("%2e%2e/guard.py", 404)]:
        assert fetch(app.port, f"/assets/{path}").status == status
    assert (app.folder / ".mop/admin.token").stat().st_mode & 0o777 == 0o600
    assert app.token not in app.text
    assert app.worker("w")["restarts"] == 0


def test_the_token_gives_a_browser_its_key_and_never_serves_another_sites_page(app, admin):
    page = fetch(app.port, f"/dashboard?token={app.token}")
    assert (page.status, "frame-ancestors 'none'" in page.headers["content-security-policy"]) == (200, True)
    for foreign in ({"origin": "http://127.0.0.1:1"}, {"origin": "null"}, {"sec_fetch_site": "same-site"}):
        for path in ("/admin/shutdown", "/admin/workers/w/restart", "/api/actions/w/total"):
            assert admin(path, "POST", {"price": 1}, **foreign).status == 403
        assert admin("/admin/workers", **foreign).status == 403
        preflight = fetch(app.port, "/admin/shutdown", "OPTIONS", **foreign)
        assert (preflight.status, preflight.headers["access-control-allow-origin"]) == (403, None)
    proxied = {"origin": "http://ops.test:8080", "x_forwarded_host": "ops.test:8080"}
    assert admin("/admin/workers", **proxied).status == 200
    for typed in ("", "?token=", b"\xff", app.token[:-1], app.token + " " * 20_000):
        assert fetch(app.port, "/dashboard", "POST", typed).status == 401
    assert (app.status()["state"], app.worker("w")["restarts"], app.marks("total")) == ("RUNNING", 0, [])
    offers = (app.token, app.cli("dashboard").stdout)
    [key] = {fetch(app.port, "/dashboard", "POST", typed).json["key"] for typed in offers}
    bare_proxy = {"origin": "http://ops.test:8080", "x_mop_access_key": key}
    assert fetch(app.port, "/admin/workers/w/restart", "POST", **bare_proxy).status == 200
    assert app.worker("w")["restarts"] == 1


def test_the_api_calls_actions_restarts_and_shuts_down(app, admin):
    assert admin("/admin/workers").json["pid"] == app.process.pid
    assert [action["name"] for action in admin("/api/actions/w").json] == ["total", "fail"]
    assert [admin(f"/admin/history?{it}").status for it in ("limit=1", "limit=-1", "kind=x")] == [
        200,
        400,
        400,
    ]
    assert admin("/api/actions/w/total", "POST", {"price": "1.10"}).json == "2.20"
    for path, body, status in [
        ("/api/actions/w/total", {"price": "cheap"}, 400),
        ("/api/actions/w/total", "[1]", 400),
        ("/api/actions/w/total", "{", 400),
        ("/api/actions/w/nothing", None, 404),
        ("/api/actions/w/fail", None, 500),
        ("/admin/workers/w/trigger?wait=true", None, 500),
        ("/admin/workers/w/profile?seconds=soon", None, 400),
        ("/admin/workers/x/restart", None, 404),
        ("/admin/workers/admin/restart", None, 400),
        ("/admin/runs/retry", None, 400),
        ("/admin/runs/cancel", None, 400),
        ("/admin/workers/admin/restart?force=true", None, 200),
    ]:
        reply = admin(path, "POST", body)
        assert (reply.status, "hunter2" in reply.text) == (status, False), path
    app.wait_for_restart("admin")
    assert admin("/admin/shutdown", "POST").status == 200
    assert app.wait() == 0


@pytest.mark.parametrize(
    "framing",
    [b"content-length: 999999999\r\n\r\n", b"transfer-encoding: chunked\r\n\r\n100001\r\n" + b" " * 0x100001],
    ids=["declared", "chunked"],
)
def test_an_oversize_body_is_refused_before_its_end(app, admin, framing):
    with socket.create_connection(("127.0.0.1", app.port), timeout=30) as client:
        client.sendall(
            b"POST /api/actions/w/total HTTP/1.1\r\nhost: x\r\nauthorization: Bearer %b\r\n%b"
            % (app.token.encode(), framing)
        )
        assert client.recv(12) == b"HTTP/1.1 413"


def test_metrics_parse_whatever_the_stats_are_called_and_no_path_shows_a_password(app, admin):
    app.client.restart("w")
    app.wait_for_worker("w", lambda it: it["failing"] and "rows" in it["stats"])
    samples = [
        sample
        for family in text_string_to_metric_families(admin("/metrics").text)
        for sample in family.samples
    ]
    found = {(it.name, *it.labels.values()): it.value for it in samples}
    assert len(found) == len(samples)
    assert {key[2]: value for key, value in found.items() if key[0] == "mop_worker_stat"} == {
        "rows": 3,
        'a "b"\n\\{é} \\ud800': 1.5,
        "9.x": 1,
        "worker": 4,
    }
    assert found["mop_worker_dowork_error_total", "0", "w"] >= 3
    assert (
        found["mop_worker_restarts_total", "requested", "0", "w"]
        == found["mop_application_state", "RUNNING"]
        == 1
    )
    assert found["mop_worker_memory_bytes", "0", "w"] > 10**6
    replies = [admin(path.format(name="w")) for path in [*api._READS, "/metrics"]]
    assert {(reply.status, "hunter2" in reply.text) for reply in replies} == {(200, False)}


def test_a_failure_says_by_a_field_that_it_was_cut_short_or_restarted_nothing(app):
    code = """
    class W(mop.Worker):
        def do_work(self): os._exit(3)
        @mop.action
        def die(self): os._exit(3)
        @mop.action
        def pretend(self): raise OSError("it was cut short, and nothing was restarted")
    """
    start_with_admin(app, 'workers.w = { target = "app:W", passive = true }', code)

    def failure(path):
        reply = fetch(app.port, path, "POST", authorization=f"Bearer {app.token}")
        return reply.status, {key for key, value in reply.json.items() if value is True}

    assert failure("/api/actions/w/pretend") == (500, set())
    assert failure("/admin/workers/w/trigger?wait=true") == (500, {"cut_short"})
    app.wait_for_restart("w")
    assert failure("/api/actions/w/die") == (500, {"cut_short"})
    app.wait_for_restart("w", 2)
    app.write_code("import nowhere")
    assert failure("/admin/workers/w/restart") == (409, {"not_restarted"})


def test_a_given_token_and_public_metrics(app):
    port = free_port()
    app.start(
        f'admin = {{ listen = "127.0.0.1:{port}", token = "a&b c", public_metrics = true }}\nworkers.w.target = "app:Traced"',
        "",
    )
    assert [fetch(port, path).status for path in ("/metrics", "/admin/workers")] == [200, 401]
    assert app.cli("dashboard").stdout == f"http://127.0.0.1:{port}/dashboard?token=a%26b%20c\n"
    assert fetch(port, "/admin/workers", authorization="Bearer a&b c").status == 200
    for typed in ("a&b c", "?token=a%26b%20c"):
        assert fetch(port, "/dashboard", "POST", typed).status == 200


@pytest.mark.parametrize("table", ["admin", "http"])
def test_a_port_in_use_fails_the_start_with_a_clear_line(app, table):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = "{}:{}".format(*taken.getsockname())
        config = (
            f'workers.w.target = "app:Traced"\n{table}.listen = "{address}"\n'
            + 'http.app = "app:print"' * (table == "http")
        )
        assert app.write(config, "").launch().wait() == 1
    assert f"cannot listen on {address}: Address already in use" in app.lines()[-1]["message"]
    assert not app.marks()


def test_the_health_paths_follow_the_application(app):
    port = free_port()

    def up():
        return [fetch(port, path).status == 200 for path in api.HEALTH_PATHS]

    code = "wait_for('import')\nclass W(mop.Worker):\n    def is_healthy(self): return not is_open('sick')"
    config = f'health.threshold = 1000\nadmin.listen = "127.0.0.1:{port}"\nworkers.w.target = "app:W"'
    app.write(config, code, checks=0.1).launch().wait_for_event("worker_started", "admin")
    assert (up(), fetch(port, "/actuator/health")[::2]) == ([False, True, False], (503, '{"status":"DOWN"}'))
    app.open("import")
    until(lambda: up() == [True, True, True])
    app.open("sick")
    until(lambda: up() == [False, True, True])

"""`mop routes`: drawing shapes, listing, cancelling and waiting."""

import contextlib
import json
import os
import pty
import subprocess
import termios
from datetime import UTC, datetime, timedelta

import pytest
from support import PATIENCE, free_port, take_terminal, until
from support.app import MOP, App
from support.web import fetch

import mop
from ipc import requests
from mop.cli import cancelling
from mop.cli.common import MISTAKE, Failure

CONFIG = """
workers.w = { target = "app:W", replicas = 2 }
routes.quick.steps = ["double"]
routes.later.steps = ["double"]
routes.slow.steps = [{ step = "count", mode = "sync" }]
routes.forking.steps = [{ step = "count", mode = "detached" }, "double"]
routes.shaped.steps = [
  { route = "quick", each = "files", tolerate = 5 },
  { parallel = [
    { name = "read", choose = "kind", cases = { "a, b\\n" = "count", "*" = { split = { double = 199, quick = 1 } } } },
    { step = "double", each = true },
  ], mode = "detached" },
]
"""
CODE = """
class W(mop.Worker):
    @mop.step(attempts=1)
    def double(self, payload):
        if isinstance(payload, str): raise ValueError(payload)
        return payload * 2
    @mop.step
    def count(self, gate):
        step = mop.current_step()
        step.report(3, 12)
        while not (is_open(gate) or step.cancelled or self.stopping): time.sleep(0.01)
        return "counted"
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    app = App(tmp_path_factory.mktemp("shop"))
    app.port = free_port()
    try:
        yield app.start(
            f'admin = {{ listen = "127.0.0.1:{app.port}", token = "open-sesame" }}' + CONFIG, CODE
        )
    finally:
        app.tear_down()


def said(app, *arguments):
    done = app.cli("routes", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class OnATerminal:
    """The command's stdin and stderr are a terminal of 60 columns, and its stdout a pipe."""

    def __init__(self, app, *arguments):
        self.keyboard, screen = pty.openpty()
        termios.tcsetwinsize(screen, (24, 60))
        os.set_blocking(self.keyboard, False)
        self._shown = b""
        self.process = subprocess.Popen(
            [*MOP, "routes", *arguments, "--config", app.config],
            stdin=screen,
            stdout=subprocess.PIPE,
            stderr=screen,
            start_new_session=True,
            preexec_fn=take_terminal,
        )
        os.close(screen)

    @property
    def shown(self):
        with contextlib.suppress(OSError):  # there is no more for now, or the command has ended
            while data := os.read(self.keyboard, 65536):
                self._shown += data
        return self._shown.decode()

    def close(self):
        self.process.kill()
        self.process.communicate()
        os.close(self.keyboard)


def test_shapes_are_drawn_as_a_tree(shop):
    heading, *rows = said(shop).splitlines()
    steps = slice(heading.index("STEP"), heading.index("MODE"))
    assert [row[steps].rstrip() for row in rows if row.startswith("shaped")] == [
        "route quick for each of files, tolerating 5",
        "parallel",
        "├─ choose by kind, as read",
        "│  ├─ a, b\\n: count",
        "│  └─ *: split",
        "│     ├─ 99.5%: double",
        "│     └─ 0.5%: route quick",
        "└─ double for each",
    ]


def test_a_list_is_filtered_and_paged_and_its_text_stays_text(shop):
    ids = [f"listed-{n}" for n in range(3)]
    shop.client.routes.wait_all(shop.client.routes.start_many("quick", range(3), run_ids=ids), PATIENCE)
    bad = shop.client.routes.start("quick", "\x1b[2Jwiped", run_id="bad\nforged")
    until(lambda: bad.status() == "failed")

    first = shop.cli("routes", "list", "--search", "LISTED", "--limit", 2)
    assert [line.split()[:3] for line in first.stdout.splitlines()[1:]] == [
        [one, "quick", "done"] for one in (ids[2], ids[1])
    ]
    rest = json.loads(
        said(shop, "list", "--search", "listed", "--json", "--cursor", first.stderr.split()[-1])
    )
    assert ([run["id"] for run in rest["runs"]], rest["cursor"]) == ([ids[0]], None)
    _, row = said(shop, "list", "--route", "quick", "--status", "failed").splitlines()
    assert row.startswith("bad\\nforged  quick  failed") and row.endswith("ValueError: \\x1b[2Jwiped")
    assert said(shop, "list", "--search", "\udcff") == "No runs were found."


def test_runs_are_held_and_cancelled_by_id_route_or_step(shop):
    tomorrow = (datetime.now(UTC) + timedelta(days=1)).isoformat()
    held = said(shop, "start", "later", "1", "--delay", "2h", "--priority", "low")
    said(shop, "start", "later", "1", "--at", tomorrow)
    assert said(shop, "cancel", held) == f"Cancelled {held}."
    assert (
        said(shop, "cancel", held) == f"The run {held} has already ended (cancelled); nothing was cancelled."
    )
    assert said(shop, "cancel", "--route", "later") == "Cancelled 1 run of the route later."
    assert said(shop, "cancel", "--step", "double") == "No run at the step double was running."

    run = shop.client.routes.start("forking", ["never"], run_id="forked")
    run.wait(PATIENCE)
    assert (
        said(shop, "cancel", run.id)
        == "The run forked has already ended (done). Cancelled 1 child run of it."
    )


@pytest.mark.parametrize(
    ("which", "count", "status", "words"),
    [
        ({"run_id": "x"}, 0, None, "This one cannot tell whether a run x was running."),
        ({"run_id": "x@@read[3]"}, 1, "cancelled", "Cancelled x."),
        ({"run_id": "x"}, 0, "done", "already ended (done). The cancel is sent to every instance"),
        ({"route": "r"}, 2, None, "Cancelled 2 runs of the route r that this instance knows of."),
    ],
)
def test_on_rabbitmq_a_cancel_claims_only_what_is_known(monkeypatch, which, count, status, words):
    def ask(config, request, timeout=None):
        if type(request) is requests.GetRun and not status:
            raise Failure("there is no such run", MISTAKE)
        return (
            count
            if type(request) is requests.CancelRuns
            else {"broker": {"engine": "rabbitmq"}, "status": status, "steps": {}, "routes": {}}
        )

    monkeypatch.setattr(cancelling, "ask", ask)
    assert words in cancelling.cancel("mop.toml", requests.CancelRuns(**which))


def test_the_admin_server_cancels_a_run(shop):
    run = shop.client.routes.start("quick", 1, delay="1h")

    def cancel(run_id):
        body = json.dumps({"id": run_id})
        return fetch(shop.port, "/admin/runs/cancel", "POST", body, authorization="Bearer open-sesame")

    assert [cancel(run.id).json for _ in range(2)] == [{"ok": True, "cancelled": n} for n in (1, 0)]
    assert (run.status(), cancel("nobody").status, cancel("").status) == ("cancelled", 404, 400)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("cancel", "give one of"),
        ("cancel x --step double", "give one of"),
        ("cancel nobody", "'nobody'"),
        ("wait nobody", "'nobody'"),
        ("start quick 1 --at noon", "--at takes a date and time"),
        ("start quick 1 --delay soon", "delay: "),
        ("start quick 1 --delay 1h --at 2020-01-07", "either delay or at"),
    ],
)
def test_a_mistake_names_its_cause(shop, arguments, cause):
    done = shop.cli("routes", *arguments.split())
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_the_run_going(shop):
    waiting = ("start", "slow", '"bar"', "--id", "bar", "--wait")
    with contextlib.closing(OnATerminal(shop, *waiting)) as terminal:
        until(lambda: "[######------------------]  3 of 12 (25%)  count" in terminal.shown)
        assert max(map(len, terminal.shown.split("\r"))) < 60
        os.write(terminal.keyboard, b"\x03")
        assert terminal.process.wait(PATIENCE) == 130
        assert "the run bar goes on; `mop routes cancel bar` ends it" in terminal.shown
    assert {"status: running", "progress: 3 of 12 (25%)"} <= set(said(shop, "show", "bar").splitlines())

    with contextlib.closing(OnATerminal(shop, "wait", "bar")) as terminal:
        until(lambda: "25%" in terminal.shown)
        shop.open("bar")
        assert (terminal.process.communicate(timeout=PATIENCE)[0], terminal.process.returncode) == (
            b'"counted"\n',
            0,
        )
        assert terminal.shown.endswith(f"\r{' ' * 59}\r"), "the bar is wiped"


def test_a_pipe_gets_no_bar_and_a_cancel_ends_the_wait(shop):
    arguments = ["routes", "start", "slow", '"never"', "--id", "piped", "--wait", "--config", shop.config]
    with subprocess.Popen([*MOP, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as waiting:
        try:
            until(lambda: "progress" in shop.cli("routes", "show", "piped").stdout)
            assert said(shop, "cancel", "--route", "slow") == "Cancelled 1 run of the route slow."
            assert waiting.communicate(timeout=PATIENCE) == (b"", b"mop: run piped was cancelled\n")
            assert waiting.returncode == 1
        finally:
            waiting.kill()


def test_show_tells_of_a_delay_a_priority_and_tolerated_parts_and_a_misspelt_cancel_is_refused(shop):
    held = shop.cli(
        "routes",
        "start",
        "quick",
        "--at",
        (at := f"{datetime.now(UTC) + timedelta(days=2):%F}T00:00Z"),
        "--priority",
        "low",
    ).stdout.strip()
    shown = shop.cli("routes", "show", held).stdout
    assert f"held_until: {at[:16]}" in shown and "priority: low" in shown and "payload: null" in shown
    typo = shop.cli("routes", "cancel", "--route", "quik")
    assert (typo.returncode, "did you mean quick?" in typo.stderr) == (MISTAKE, True)
    assert shop.client.routes.get(held).cancel()
    run = shop.client.routes.start(mop.Route("some").step("double", each=True, tolerate=2), [1, "a", "b"])
    assert run.wait(PATIENCE) == [2, None, None]
    assert "tolerated: 2 failed parts" in shop.cli("routes", "show", run.id).stdout


def test_show_keeps_the_status_in_sight(shop):
    run = shop.client.routes.start("quick", list(range(500)))
    result = run.wait(PATIENCE)
    short = said(shop, "show", run.id).splitlines()
    assert len(short) < 24 and "--full prints all" in short[-1]
    assert json.loads(said(shop, "show", run.id, "--full").partition("result:")[2]) == result


@pytest.mark.parametrize("one", ["abc", b"abc", dict.fromkeys("abc"), 3])
def test_one_value_is_not_taken_for_many(shop, one):
    for name, call in {
        "payloads": lambda: shop.client.routes.start_many("quick", one),
        "run_ids": lambda: shop.client.routes.start_many("quick", [1, 2, 3], run_ids=one),
        "items": lambda: shop.client.map("w", "any", one),
    }.items():
        with pytest.raises(mop.Invalid, match=f"{name} must be a list.*not {type(one).__name__}"):
            call()


def test_a_wait_that_outlives_mop_says_how_to_go_on_and_why_points_to_the_runs(app):
    code = "@mop.step\ndef long(_): mark('step'); time.sleep(600)"
    app.start('workers.w = { target = "app", stop_timeout = 0.1 }\nroutes.index.steps = ["long"]', code)
    assert "see `mop routes list`" in app.cli("why", "index").stdout
    arguments = ["routes", "start", "index", "--id", "one", "--wait", "--config", app.config]
    with subprocess.Popen([*MOP, *arguments], stderr=subprocess.PIPE, text=True) as waiting:
        app.wait_for_marks("step")
        app.kill()
        assert "once MOP is back, use `mop routes wait one`" in waiting.communicate(timeout=PATIENCE)[1]
    assert waiting.returncode == 3

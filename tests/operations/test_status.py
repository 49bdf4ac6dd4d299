"""What a real MOP answers is what `ipc` defines."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from support import free_port, until
from support.shapes import check_shape, fields_of

import mop
from ipc import replies, requests
from ipc.states import CallKind, Condition, Reason, ReplicaState, State
from ipc.stats import StandardStats
from ipc.status import RoutesOverview, Status
from worker_runtime.client.connection import Connection

CONFIG = """
scripts = {}
workers.failing = { target = "app:Failing", interval = 0.05 }
workers.hourly = { target = "app:hourly", interval = "1h" }
workers.stuck = { target = "app:stuck", work_timeout = 0.2, stop_timeout = 0.2 }
workers.held = { target = "app:Held", replicas = { min = 1, max = 1 } }
workers.server = { target = "app:Server", template = true, threads = 1 }
routes.inner.steps = ["refuse"]
routes.outer.steps = ["refuse", { route = "inner", mode = "detached" }]
routes.shaped.cron = "0 0 1 1 *"
routes.shaped.steps = [
  { step = "refuse", each = true, tolerate = 1, name = "one" },
  { route = "inner", each = "items", tolerate = 1, name = "other" },
  { choose = "kind", cases = { a = { split = { refuse = 1, inner = 3 } } }, each = true, tolerate = 1, name = "third" },
]
"""
CODE = """
from typing import Literal
class Failing(mop.Worker):
    def start(self): self.store.save_state("reading", {"line": 1})
    def do_work(self):
        with self.breaker("feed", failures=1): raise OSError("down")
    def get_stats(self): return {"rows": 3}
class Server(mop.Worker):
    def start(self): import numpy
    @mop.on("news")
    def news(self, value): pass
    @mop.step(attempts=1)
    def refuse(self, payload): raise ValueError("no")
    @mop.action
    def greet(self, name: Literal["you", "all"] = "you"): "Say hello."
def hourly(): pass
def stuck():
    if once("stuck"):
        print("about to hang")
        time.sleep(1000)
class Held(mop.Worker):
    @mop.step
    def hold(self, payload): self.wait(1000)
"""
DASHBOARD = Path(mop.__file__).parent / "builtins/admin/dashboard"


@pytest.fixture
def start_eventful(app):
    def start(more=""):
        (app.folder / "scripts").mkdir()
        (app.folder / "scripts/good.py").write_text("def calculate(context):\n    return 1\n")
        (app.folder / "scripts/broken.py").write_text("def (")
        admin = f'admin = {{ listen = "127.0.0.1:{free_port()}", token = "open-sesame" }}'
        app.start(more + admin + CONFIG, CODE, checks=0.2)
        with pytest.raises(mop.RouteFailed):
            app.client.routes.start("outer", 1, run_id="r").wait()
        app.client.routes.start("hold", run_id="h")
        app.wait_for_restart("stuck")
        app.wait_for_worker("failing", lambda it: it["failing"] and "rows" in it["stats"])
        app.wait_for_worker("held", lambda it: it["call_run"] == "h")
        return Connection(str(app.folder / ".mop")).request

    return start


def test_a_status_with_every_part_matches_the_definition(app, start_eventful, redis_server):
    ask = start_eventful(redis_server.config())
    assert app.cli("scale", "server", 0).returncode == app.cli("stop", "hourly").returncode == 0
    without_replicas = check_shape(app.status(), Status)
    assert app.cli("scale", "server", 1).returncode == 0
    status = app.status()
    filled = without_replicas | check_shape(status, Status)
    check_shape(json.loads(app.cli("status", "--json").stdout), Status)
    check_shape(app.client.bus.get(f"mop.instances.{status['instance']}"), Status)
    check_shape(ask(requests.GetInstances()), list[Status])

    assert State(status["state"]) and Reason(app.worker("stuck")["last_restart"]["reason"])
    failing = app.worker("failing")
    assert tuple(failing["calls"]) == get_args(CallKind)
    assert failing["stats"].pop("rows") == 3
    check_shape(failing["stats"], StandardStats)

    redis_server.stop()
    filled |= check_shape(until(lambda: (now := app.status())["bus"]["problem"] and now), Status)
    assert fields_of(Status) - filled == {"StateDirStatus.problem", "BrokerStatus.problem"}


def test_the_other_replies_match_theirs(app, start_eventful):
    ask = start_eventful()
    for request, kind in [
        (requests.GetHealth(), replies.Health),
        (requests.GetRestarts("stuck"), list[replies.RestartRecord]),
        (requests.GetStacks("held"), list[replies.ReplicaStacks]),
        (requests.GetRun("r"), replies.RunWithPayload),
        (requests.GetFailedRuns(), list[replies.RunRecord]),
        (requests.GetRoutes(), RoutesOverview),
        (requests.GetLogs(None), replies.LogLines),
        (requests.GetSamples(0), replies.SampleRounds),
        (requests.GetAdmin(), replies.AdminAccess),
        (requests.GetActions("server"), list[replies.ActionListing]),
        (requests.Restart("hourly"), replies.ChangeOutcome),
    ]:
        empty = fields_of(kind) - check_shape(ask(request), kind)
        empty -= {"RunRecord.held_until", "RunWithPayload.held_until"}  # a failed run is not held
        assert empty <= {"Health.unwell", "BrokerStatus.problem", "ChangeOutcome.harms"}
    held = app.client.routes.start(mop.Route("later").step(ask(requests.GetRun("r"))["step"]), delay="1h")
    assert "RunWithPayload.held_until" in check_shape(ask(requests.GetRun(held.id)), replies.RunWithPayload)


@pytest.mark.parametrize(
    "wrong",
    [
        {"state": "RUNNING", "healthy": True, "ready": True},
        {"state": "RUNNING", "healthy": True, "ready": True, "unwell": [], "more": 1},
        {"healthy": True, "state": "RUNNING", "ready": True, "unwell": []},
        {"state": "RUNNING", "healthy": 1, "ready": True, "unwell": []},
        {"state": "RUNNING", "healthy": True, "ready": True, "unwell": [None]},
    ],
)
def test_the_check_refuses_what_differs(wrong):
    with pytest.raises(AssertionError):
        check_shape(wrong, replies.Health)


def test_neither_a_worker_nor_the_command_imports_the_definition(app):
    code = 'def w(): mop.connect().status(); mark("imported", modules=list(sys.modules))'
    modules = app.start('workers.w.target = "app:w"', code).wait_for_marks("imported")[0]["modules"]
    command = [sys.executable, "-X", "importtime", "-m", "mop", "status", "--config", app.config]
    modules += subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "mop.cli.table" in modules
    assert not {"ipc.status", "ipc.states", "ipc.stats", "ipc.replies", "msgspec"}.intersection(modules)


def words_in_the_dashboard(pattern):
    source = "".join(path.read_text() for path in DASHBOARD.glob("*.js"))
    return [word for found in re.findall(pattern, source) for word in re.findall(r'"([^"]*)"', found)]


@pytest.mark.parametrize(
    ("pattern", "known"),
    [
        (r'\bphase [!=]== "[^"]*"', list(State)),
        (r'\breplica\.state [!=]== "[^"]*"', get_args(ReplicaState)),
        (r"\[[^\[\]]*\]\.includes\(replica\.state\)", get_args(ReplicaState)),
        (r'\.condition [!=]== "[^"]*"', get_args(Condition)),
    ],
)
def test_the_dashboard_compares_only_with_states_that_exist(pattern, known):
    words = words_in_the_dashboard(pattern)
    assert words and set(words) <= set(known)


def test_the_dashboards_lists_are_whole():
    assert words_in_the_dashboard(r"STANDARD_STATS = \[[^\]]*") == list(StandardStats.__annotations__)

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Fake

import pytest
from support import PATIENCE, alive, until

import mop
from mop.core.replica import Phase
from mop.replicas.autoscaler import Autoscaler
from mop.replicas.history import History

CODE = """
class W(mop.Worker):
    @classmethod
    def prepare(cls, settings): mark("prepare")
    @mop.action
    @mop.step
    @mop.on("work")
    def work(self, gate): mark("began"); wait_for(gate); return self.replica
    @mop.on("everyone", broadcast=True)
    def hear(self, value): mark("heard")
def cycle(): mark("cycle")
class Puller(mop.EventWorker):
    replicas, idle_timeout = {"min": 1, "max": 3}, "200ms"
    def poll_event(self): self.wait(0.05)
    def process_event(self, event): pass
    def get_backlog(self): return self.shared.get("backlog", 0)
class Blind(mop.EventWorker):
    poll_event = Puller.poll_event
    process_event = Puller.process_event
"""


def config(fewest, most=3, target="W", more=""):
    return f"""
routes.r.steps = ["work"]
[workers.w]
target = "app:{target}"
replicas = {{ min = {fewest}, max = {most} }}
idle_timeout = 0.3
{more}
""".replace('routes.r.steps = ["work"]', "" if target != "W" else 'routes.r.steps = ["work"]')


def until_there_are(app, count):
    def reached():
        status = app.status()
        assert status["healthy"]
        return [one["state"] for one in status["workers"]] == ["running"] * count

    until(reached, f"{count} replicas")


def changes(app):
    return [(event["before"], event["replicas"]) for event in app.events("worker_scaled")]


@pytest.mark.parametrize("kind", ["action", "event"])
def test_replicas_follow_the_work_from_zero_to_max_and_back(app, kind):
    client = app.start(config(0), CODE).client
    first = app.wait_for_event("worker_started")["pid"]
    until_there_are(app, 0)
    assert not alive(first) and app.cli("health").returncode == 0
    assert "w is idle" in app.cli("status").stdout and "work gate=" in app.cli("call", "w").stdout
    with ThreadPoolExecutor(5) as threads:
        work = (
            (client.call, "w", "work", {"gate": "go"})
            if kind == "action"
            else (client.bus.publish, "work", "go")
        )
        calls = [threads.submit(*work) for _ in range(5)]
        app.wait_for_marks("began", 3)
        assert app.status()["autoscaling"] == {"w": {"min": 0, "max": 3, "replicas": 3, "pinned": False}}
        app.open("go")
        assert not any(call.exception(PATIENCE) for call in calls)
    app.wait_for_marks("began", 5)
    until_there_are(app, 0)
    assert changes(app)[:4] == [(1, 0), (0, 1), (1, 2), (2, 3)] and changes(app)[-1][1] == 0
    assert "work has waited for" in app.events("worker_scaled")[2]["cause"]
    client.bus.publish("everyone")
    app.wait_for_marks("heard")
    assert (len(app.marks("prepare")), app.worker("w")["restarts"] if app.replicas("w") else 0) == (1, 0)


def test_steps_do_the_same(app, broker):
    routes = app.start(broker + config(0), CODE).client.routes
    until_there_are(app, 0)
    runs = routes.start_many("r", ["go"] * 6)
    app.wait_for_marks("began", 3)
    app.open("go")
    assert {run.wait(PATIENCE) for run in runs} == {0, 1, 2}
    until_there_are(app, 0)
    assert routes.start("r", "go").wait(PATIENCE) == 0
    assert len(app.marks("began")) == 7


def test_work_that_does_not_wait_adds_none_and_a_long_call_is_never_cut_short(app):
    client = app.start(config(1, more="stop_timeout = 0.1"), CODE, checks=0.1).client
    app.open("quick")
    assert {client.call("w", "work", {"gate": "quick"}) for _ in range(1000)} == {0}
    with ThreadPoolExecutor(2) as threads:
        calls = []
        for gate in "ab":
            calls.append(threads.submit(client.call, "w", "work", {"gate": gate}))
            app.wait_for_marks("began", 1000 + len(calls))
        app.open("a")
        app.wait_for_worker("w", lambda it: it["call_age_seconds"] > 1, replica=1)
        app.open("b")
        assert [call.result(PATIENCE) for call in calls] == [0, 1]
    until_there_are(app, 1)
    assert changes(app) == [(1, 2), (2, 1)]


@pytest.mark.parametrize("schedule", ["interval = 1.5", 'cron = "*/2 * * * * *"', "passive = true"])
def test_a_worker_at_zero_keeps_its_schedule(app, schedule):
    app.start(config(0, target="cycle", more=schedule), CODE)
    until_there_are(app, 0)
    before = len(app.marks("cycle"))
    if "passive" in schedule:
        assert app.cli("trigger", "w").returncode == 0
    app.wait_for_marks("cycle", before + 1)
    until_there_are(app, 0)
    cycles = app.marks("cycle")
    assert len({cycle["pid"] for cycle in cycles}) == len(cycles)
    assert "interval" not in schedule or cycles[1]["at"] - cycles[0]["at"] >= 1.5


def test_a_worker_at_zero_serves_those_that_stop_before_it(app):
    caller = """
class Caller(mop.Worker):
    stop_priority = 1
    def stop(self): mark("answer", value=self.call("w", "work", {"gate": "go"}))
"""
    app.start(config(0) + '[workers.caller]\ntarget = "app:Caller"', CODE + caller).open("go")
    until(lambda: not app.replicas("w"))
    assert (app.stop(), [mark["value"] for mark in app.marks("answer")]) == (0, [0])


def test_an_event_worker_follows_its_backlog(app):
    shared = app.start('workers.w.target = "app:Puller"', CODE, checks=0.1).client.shared
    shared.put("backlog", 50)
    until_there_are(app, 3)
    shared.put("backlog", 0)
    until_there_are(app, 1)


def test_scale_pins_and_auto_releases_and_other_changes_keep_the_range(app):
    app.start(config(0), CODE).open("go")
    until_there_are(app, 0)
    assert app.cli("scale", "w", 4).returncode == 0
    app.wait_for_worker("w", lambda it: it["uptime_seconds"] > 0.8, replica=3)
    assert "w is pinned at 4" in app.cli("status").stdout
    assert app.cli("scale", "w", "auto").stdout == "w follows its work.\n"
    until_there_are(app, 0)
    assert changes(app)[:3] == [(1, 0), (0, 4), (4, 3)]
    for command in ("restart", "stop", "start"):
        assert app.cli(command, "w").returncode == 0
        if command == "stop":
            with pytest.raises(mop.Unavailable, match="stopped"):
                app.client.call("w", "work", {"gate": "go"})
    until_there_are(app, 0)
    assert app.write(config(2)).cli("reload").returncode == 0
    assert json.loads(app.cli("status", "--json").stdout)["autoscaling"]["w"]["replicas"] == 2
    assert app.write(config(0)).cli("reload").returncode == 0
    until_there_are(app, 0)
    assert app.stop() == 0


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('workers.w = { target = "app:Puller", replicas = { min = 0, max = 2 } }', "min cannot be 0"),
        ('workers.w = { target = "app:Blind", replicas = { max = 2 } }', "define get_backlog"),
        ('workers.w = { command = ["true"], replicas = { max = 2 } }', "cannot be a range"),
        ('http = { app = "app:cycle", replicas = { max = 2 } }', "cannot be a range"),
        ('workers.w = { target = "app:W", replicas = { min = 3, max = 2 } }', "max must be at least 3"),
        ('workers.w = { target = "app:W", replicas = { most = 2 } }', "min and max, not most"),
        ('workers.w = { target = "app:W", idle_timeout = 5 }', "needs a range"),
    ],
)
def test_mistakes_are_named(app, table, cause):
    checked = app.write(table, CODE).cli("check")
    assert checked.returncode == 2 and cause in checked.stderr


def test_the_first_start_must_succeed_even_at_zero(app):
    app.write(config(0), CODE.replace('mark("prepare")', "1 / 0"))
    assert app.launch().wait() == 1


def test_a_class_may_have_an_idle_timeout_of_its_own():
    class Pool(mop.Worker):
        idle_timeout = "never"

    with mop.testing.harness(Pool) as h:
        assert h.worker.idle_timeout == "never"


def test_a_replica_that_has_started_between_two_looks_is_idle_only_from_the_second():
    class Replica:
        index, call, cause = 1, None, None

    loop, driver, replica = Fake(now=0), Fake(history=History()), Replica()
    scaler = Autoscaler(Fake(application=None, loop=loop, on_change=[], driver=lambda _: driver), [], [])
    watch, idle_since = Fake(worked={}, waiting_since=None), []
    for loop.now, replica.phase in enumerate([Phase.STARTING, Phase.RUNNING, Phase.RUNNING]):
        watch.worked[replica] = scaler._activity(replica, watch)
        idle_since.append(watch.worked[replica][1])
    assert idle_since == [0, 1, 1]

"""One contract, on SQLite and on RabbitMQ."""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import until
from support.runs import chain

import mop
from mop import Route

CODE = """
def trace(payload):
    step = mop.current_step()
    mark("step", id=step.step_id, run=step.run_id, route=step.route, attempt=step.attempt, key=step.key, payload=str(payload)[:50])
class W(mop.Worker):
    replicas = 2
    @mop.step
    def a(self, payload): trace(payload); return payload + "a"
    @mop.step(name="b")
    async def second(self, payload): trace(payload); return payload + "b"
    @mop.step
    def same(self, payload): trace(payload)
    @mop.step
    def held(self, payload): trace(payload); wait_for("go"); return payload + "h"
    @mop.step(attempts=3, backoff=0.1)
    def flaky(self, payload):
        trace(payload)
        if not is_open("fixed"): raise OSError("no luck")
        return payload + "f"
    @mop.step
    def abort(self, payload): trace(payload); raise mop.Abort("bad row")
    @mop.step(attempts=1, backoff=0.01)
    def shy(self, payload):
        trace(payload)
        if once("shy1") or once("shy2"): raise mop.Requeue
    @mop.step(attempts=2, backoff=0.01)
    def deadly(self, payload):
        trace(payload)
        if payload == "poison": os._exit(9)
    @mop.step(attempts=2, backoff=0.01, timeout=0.2)
    def slow(self, payload): trace(payload); self.wait(600); raise mop.Requeue
    @mop.step
    def grow(self, size): trace(size); return b"x" * size
class Listener(mop.Worker):
    @mop.on("route.*")
    def hear(self, value): mark(mop.current_event().topic, **value)
"""
WORKERS = 'workers.w.target = "app:W"\n'


@pytest.fixture
def routes(app, broker):
    return app.start(broker + WORKERS, CODE).client.routes


def steps(app, key="id"):
    return [mark[key] for mark in app.marks("step")]


def test_an_all_sync_chain_has_ended_when_start_returns(app, routes):
    run = routes.start(chain("a sync", "same sync", "b sync"), "")
    assert (run.status(), run.wait(), steps(app, "payload")) == ("done", "ab", ["", "a", "a"])


def test_an_all_async_chain_returns_once_stored_and_a_timeout_cancels_nothing(app, routes):
    run = routes.start(chain("a", "held", "b"), "")
    with pytest.raises(mop.Timeout, match="still going") as raised:
        run.wait(0.2)
    assert (raised.value.run_id, run.status()) == (run.id, "running")
    app.open("go")
    assert routes.get(run.id).wait(30) == "ahb"


def test_the_caller_waits_for_the_leading_sync_steps_alone(app, routes):
    run = routes.start(chain("a sync", "held", "b sync"), "", timeout=30)
    assert (steps(app)[0], run.status()) == ("a", "running")
    app.open("go")
    assert run.wait(30) == "ahb"


def test_a_detached_step_neither_holds_up_nor_affects_the_route(app, routes):
    run = routes.start(chain("a", "held detached", "abort detached", "b"), "")
    assert run.wait(30) == "ab"
    (failed,) = until(lambda: json.loads(app.cli("routes", "failed", "--json").stdout))
    assert (failed["id"], failed["error"]) == (f"{run.id}@@abort", "Abort: bad row")
    app.open("go")
    assert until(lambda: "done" in app.cli("routes", "show", f"{run.id}@@held").stdout)
    assert run.status() == "done"


def test_sub_routes_run_in_parallel_or_in_line(app, broker):
    config = """
    routes.main.steps = ["a", { route = "side", mode = "detached" }, { route = "inner" }, "a"]
    routes.side.steps = ["held", "b"]
    routes.inner.steps = ["b", "b"]
    """
    routes = app.start(broker + WORKERS + config, CODE).client.routes
    assert routes.start("main", "").wait(30) == "abba"
    app.open("go")
    last = app.wait_for_marks("step", 6)[-1]
    assert (last["id"], last["route"], last["payload"]) == ("side/b", "side", "ah")
    assert sorted(steps(app)) == ["a", "a#2", "inner/b", "inner/b#2", "side/b", "side/held"]
    with pytest.raises(mop.RouteFailed, match="at step sub/abort"):
        routes.start(
            Route("r").route("inner", "sync").route(chain("abort", name="sub"), "sync").step("a"), ""
        )


def test_a_step_that_appears_twice_has_two_ids_and_keys(app, routes):
    assert routes.start(chain("a", "b", "a"), "").wait(30) == "aba"
    assert (steps(app), len(set(steps(app, "key")))) == (["a", "b", "a#2"], 3)


def test_a_route_whose_steps_live_in_two_applications(app, make_app, broker):
    other = "class Other(mop.Worker):\n    @mop.step\n    def far(self, payload): mark('far'); return payload + '!'"
    routes = app.start(broker + WORKERS, CODE).client.routes
    if not broker:
        with pytest.raises(mop.NotFound, match="no worker offers the step far"):
            routes.start(chain("a", "far"), "")
        return
    run = routes.start(chain("a", "far", "b", "far"), "")
    until(lambda: "the step far has no consumer, and 1 waiting" in app.cli("routes").stdout)
    assert app.stop() == 0
    far = make_app("far").start(broker.replace('"shop"', '"far"') + 'workers.o.target = "app:Other"', other)
    far.wait_for_marks("far")
    assert app.start().client.routes.get(run.id).wait(30) == "a!b!"
    assert routes.start(chain("far sync", "held"), "", timeout=30).status() == "running"
    app.open("go")


def test_a_known_id_starts_nothing_new(app, routes):
    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda n: routes.start(chain("a"), str(n), run_id="file:é/1"), range(6)))
    assert (
        len({run.wait(30) for run in runs} | {routes.start(chain("b sync"), "", run_id="file:é/1").wait()})
        == 1
    )
    assert len(steps(app)) == 1
    with pytest.raises(mop.NotFound):
        routes.get("never started")
    with pytest.raises(mop.NotFound, match=r"no route named.*`mop reload`") as raised:
        routes.start("nowhere", run_id="x")
    assert raised.value.run_id == "x"


def test_attempts_back_off_and_an_exhausted_run_is_kept_to_retry_or_discard(app, routes):
    with pytest.raises(mop.RouteFailed, match="at step flaky: OSError: no luck") as raised:
        routes.start(chain("a sync", "flaky sync", "b sync"), "", run_id="one")
    assert (raised.value.run_id, raised.value.step_id) == ("one", "flaky")
    _, first, second, third = app.marks("step")
    assert [mark["attempt"] for mark in (first, second, third)] == [1, 2, 3]
    assert second["at"] - first["at"] >= 0.1 and third["at"] - second["at"] >= 0.2
    assert first["key"] == third["key"]
    for run_id in ("two", "three"):
        with pytest.raises(mop.RouteFailed):
            routes.start(chain("flaky"), "", run_id=run_id).wait(30)
    assert app.stop() == 0

    shown = app.start().cli("routes", "show", "one").stdout
    assert all(part in shown for part in ("status: failed", 'payload: "a"', 'raise OSError("no luck")'))
    assert json.loads(app.cli("routes", "--json").stdout)["steps"]["flaky"]["failed"] == 3
    app.open("fixed")
    assert app.cli("routes", "discard", "two").returncode == 0
    assert app.cli("routes", "retry", "one").returncode == 0
    assert routes.get("one").wait(30) == "afb"
    assert app.cli("routes", "retry", "--all").stdout == "Retrying 1 run.\n"
    assert routes.get("three").wait(30) == "f"
    assert steps(app).count("a") == 1
    assert [app.cli("routes", *words).returncode for words in (["show", "two"], ["retry", "one"])] == [2, 2]
    assert app.cli("routes", "failed").stdout == "No run has failed.\n"


def test_requeue_spends_no_attempt_but_a_timeout_does(app, routes):
    assert routes.start(chain("shy"), "p").wait(30) == "p"
    with pytest.raises(mop.RouteFailed, match="ran for longer than 200ms"):
        routes.start(chain("slow"), "").wait(30)
    assert steps(app, "attempt") == [1, 1, 1, 1, 2]


def test_listeners_hear_of_steps_ends_and_failures(app, broker):
    routes = app.start(broker + WORKERS + 'workers.l.target = "app:Listener"', CODE).client.routes
    routes.start(chain("a", "same detached", "b"), "", run_id="good").wait(30)
    routes.start(chain("abort"), "x", run_id="bad")
    app.wait_for_marks("route.failed")
    app.wait_for_marks("route.step.finished", 3)
    heard = {
        tuple(it[key] for key in ("what", "route", "run_id", "step_id", "payload", "error"))
        for it in app.marks(worker="l")
    }
    assert heard == {
        ("route.step.finished", "r", "good", "a", "a", None),
        ("route.step.finished", "r", "good@@same", "same", "a", None),
        ("route.step.finished", "r", "good", "b", "ab", None),
        ("route.finished", "r", "good", "b", "ab", None),
        ("route.failed", "r", "bad", "abort", "x", "Abort: bad row"),
    }


def test_a_long_step_holds_up_no_run_that_another_replica_can_take(app, routes):
    held = routes.start(chain("held"), "")
    app.wait_for_marks("step")
    assert [run.wait(30) for run in routes.start_many(chain("a", "b"), map(str, range(300)))] == [
        f"{n}ab" for n in range(300)
    ]
    assert json.loads(app.cli("routes", "--json").stdout)["steps"]["held"]["running"] == 1
    app.open("go")
    assert held.wait(30) == "h"


def test_the_async_client_and_the_command_start_runs(app, broker):
    app.start(broker + WORKERS + 'routes.r.steps = [{ step = "a", mode = "sync" }, "b"]', CODE)

    async def start():
        run = await app.client.aio.routes.start("r", "x")
        return await run.wait(30), await run.status()

    assert asyncio.run(start()) == ("xab", "done")
    assert app.cli("routes", "start", "r", '"y"', "--wait").stdout == '"yab"\n'
    assert app.cli("routes", "start", "r", "{oops").returncode == 2
    assert "no route named 'x'" in app.cli("routes", "start", "x", "-1.5").stderr
    assert app.cli("routes", "start", "r", '"y"', "--wiat").returncode == 2
    assert [line.split()[:4] for line in app.cli("routes").stdout.splitlines()[1:3]] == [
        ["r", "a", "sync", "w"],
        ["r", "b", "async", "w"],
    ]


def test_r2_a_step_that_kills_its_process_fails_alone_and_is_kept(app, routes):
    poison, *good = routes.start_many(chain("deadly"), ["poison", *map(str, range(20))])
    assert [run.wait(30) for run in good] == list(map(str, range(20)))
    with pytest.raises(mop.RouteFailed, match="exited with code 9"):
        poison.wait(30)
    assert steps(app, "payload").count("poison") == 2


def test_r8_runs_in_flight_end_on_their_old_route_and_a_stop_repeats_nothing(app, broker):
    old = 'workers.w.replicas = 1\nroutes.r.steps = ["held", "a"]'
    runs = app.start(broker + WORKERS + old, CODE).client.routes.start_many("r", list("123"))
    app.wait_for_marks("step")
    app.process.terminate()
    app.wait_for_worker("w", lambda it: it["state"] == "stopping")
    app.open("go")
    assert app.wait() == 0
    assert steps(app) == ["held"]
    app.start(broker + WORKERS + 'routes.r.steps = ["b"]', CODE.replace('payload + "a"', 'payload + "new"'))
    assert [run.wait(30) for run in runs] == ["1hnew", "2hnew", "3hnew"]
    assert steps(app).count("held") == 3


def test_r9_a_megabyte_works_and_too_many_fail_once_and_clearly(app, broker, routes):
    mib = 8 if broker else 256
    assert routes.start(chain("same", "a"), "x" * 2**20).wait(30) == "x" * 2**20 + "a"
    assert len(routes.start(chain("grow", "same"), 2**20).wait(30)) == 2**20
    with pytest.raises(mop.Error, match=f"{mib} MiB"):
        routes.start(chain("same"), bytes((mib + 1) * 2**20))
    with pytest.raises(mop.RouteFailed, match=f"result cannot be passed on.*{mib} MiB"):
        routes.start(chain("grow", "same"), (mib + 1) * 2**20).wait(30)
    assert steps(app).count("grow") == 2


def test_a_kill_during_a_requested_stop_and_the_parents_death_spend_no_attempt(app, broker):
    run = app.start(broker + WORKERS + "workers.w.stop_timeout = 0.2", CODE).client.routes.start(
        chain("held"), ""
    )
    app.wait_for_marks("step")
    assert app.stop() == 1
    app.start().wait_for_marks("step", 2)
    app.kill()
    os.kill(app.start().wait_for_marks("step", 3)[-1]["pid"], signal.SIGKILL)
    app.wait_for_marks("step", 4)
    app.open("go")
    assert (run.wait(30), steps(app, "attempt")) == ("h", [1, 1, 1, 2])


def test_d6_a_lone_replica_that_awaits_its_own_step_is_refused_at_once(app, broker):
    code = (
        CODE
        + """
class Lone(W):
    replicas = 1
    @mop.action
    def own(self, mode):
        try: self.routes.start(mop.Route("r").step("a", mode), "").wait()
        except mop.Deadlock as error: return error.run_id
"""
    )
    client = app.start(broker + 'workers.w.target = "app:Lone"', code).client
    assert [
        client.routes.get(client.call("w", "own", {"mode": mode})).wait(30) for mode in ("sync", "async")
    ] == ["a", "a"]


def test_while_stopping_only_awaited_runs_go_on(app, broker):
    code = (
        CODE
        + """
class Caller(mop.Worker):
    stop_priority = 1
    def stop(self):
        self.routes.start_many(mop.Route("r").step("a"), ["stored"] * 20)
        mark("result", result=self.routes.start(mop.Route("r").step("a", "sync").step("b", "sync"), "").wait())
class Late(mop.Worker):
    stop_priority = 200
    def stop(self):
        try: self.routes.start(mop.Route("r").step("same", "sync"), "late")
        except mop.Unavailable as error: mark("result", result=str(error)[:39])
"""
    )
    assert (
        app.start(
            broker + WORKERS + 'workers.c.target = "app:Caller"\nworkers.l.target = "app:Late"', code
        ).stop()
        == 0
    )
    assert [mark["result"] for mark in app.marks("result")] == [
        "ab",
        "the worker of the step same has stopped",
    ]
    assert steps(app, "payload") == ["", "a"]
    app.start().wait_for_marks("step", 23)


def test_finished_runs_are_pruned_after_retention_and_failed_ones_are_not(app, broker):
    routes = app.start(broker + 'broker.retention = "300ms"\n' + WORKERS, CODE, checks=0.1).client.routes
    bad = routes.start(chain("abort"), "")
    until(lambda: bad.status() == "failed")
    good = routes.start(chain("a sync"), "")
    until(lambda: app.cli("routes", "show", good.id).returncode == 2)
    assert bad.status() == "failed"


def test_a_rolling_restart_may_rename_a_steps_method_and_add_a_step(app, broker):
    old = "class W(mop.Worker):\n    replicas = 3\n    @mop.step(name='s', attempts=1)\n    def old(self, n): time.sleep(0.005)\n"
    client = app.start(broker + WORKERS, old).client
    runs = client.routes.start_many(chain("s"), range(200))
    app.write_code(
        old.replace("def old", "def renamed") + "    @mop.step(attempts=1)\n    def added(self, n): pass"
    )
    client.restart("w")
    assert [run.wait(30) for run in runs] == list(range(200))
    assert client.routes.start(chain("added"), 1).wait(30) == 1


def test_a_full_disk_pauses_routes_with_a_word_and_loses_and_doubles_nothing(app, broker):
    code = (
        CODE
        + """
class Filler(mop.Worker):
    interval, start_priority = "1h", 200
    def do_work(self):
        route, refusals = mop.Route("r").step("same"), 0
        self.routes.start(route, "before").wait()
        with open(".mop/filler", "wb", 0) as filler, __import__("contextlib").suppress(OSError):
            while True: filler.write(b"x" * 4096)
        for _ in range(3):
            try: self.routes.start(route, "once", run_id="once")
            except mop.Unavailable as error: refusals += "disk is full" in str(error)
        os.unlink(".mop/filler")
        while self.supervisor.status()["broker"]["problem"]: time.sleep(0.05)
        mark("recovered", refusals=refusals, result=self.routes.start(route, "once", run_id="once").wait())
"""
    )
    app.write(broker + WORKERS + 'workers.f.target = "app:Filler"', code).launch_on_a_small_disk()
    assert [(mark["refusals"], mark["result"]) for mark in app.wait_for_marks("recovered")] == [(3, "once")]
    assert steps(app, "payload") == ["before", "once"]


def test_a_wait_of_zero_gives_the_result_of_a_run_that_has_ended(app, routes):
    run = routes.start(chain("held"), "")
    with pytest.raises(mop.Timeout):
        run.wait(0)
    app.open("go")
    assert run.wait() == run.wait(0) == "h"


def test_a_start_hook_cannot_wait_for_the_step_of_a_worker_that_starts_later(app, broker):
    early = """
class Early(mop.Worker):
    start_priority = 1
    def initialize(self):
        try: self.routes.start(mop.Route("r").step("a", mode="sync"), "")
        except mop.Deadlock: mark("refused")
"""
    app.start(broker + WORKERS + 'workers.early.target = "app:Early"', CODE + early)
    assert app.marks("refused")
    app.wait_for_marks("step")


def test_a_caller_gets_the_outcome_of_a_step_that_was_in_progress_at_the_stop(app, routes):
    async def stop_in_mid_step(client):
        runs = [await client.routes.start(route, "") for route in (chain("held"), chain("held", "a"))]
        last, unfinished = (asyncio.create_task(run.wait()) for run in runs)
        app.wait_for_marks("step", 2)
        await asyncio.create_task(client.shutdown())  # after both waits, on the same connection
        app.wait_for_worker("w", lambda it: it["state"] == "stopping")
        app.open("go")
        assert await last == "h"
        with pytest.raises(mop.Unavailable, match="the worker of the step a has stopped"):
            await unfinished

    asyncio.run(stop_in_mid_step(app.client.aio))


def test_the_child_of_an_id_that_is_used_again_has_its_own_status(app, routes):
    route = chain("flaky detached", "abort")
    app.open("fixed")
    routes.start(route, "", run_id="x")
    app.wait_for_event("run_failed")
    assert routes.get("x@@flaky").wait() == "f"
    assert app.cli("routes", "discard", "x").returncode == 0
    app.close("fixed")
    routes.start(route, "", run_id="x")
    until(lambda: routes.get("x@@flaky").status() == "failed")


def test_runs_at_a_step_that_is_gone_are_shown(app, broker):
    code = "class W(mop.Worker):\n    @mop.step(backoff=0.01)\n    def {}(self, n): mark('step'); self.wait(600); raise mop.Requeue".format
    app.start(broker + WORKERS, code("old")).client.routes.start(chain("old"))
    app.wait_for_marks("step")
    assert app.stop() == 0
    app.start(broker + WORKERS, code("new"), checks=0.1)
    until(lambda: "the step old has no consumer, and 1 waiting" in app.cli("status").stdout)

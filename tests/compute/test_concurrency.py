from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, until

import mop

CONFIG = '[workers.w]\ntarget = "app:W"\n'
CODE = """
async def gate(name):
    while not is_open(name): await asyncio.sleep(0.01)
class W(mop.Worker):
    def is_healthy(self): mark("check"); return True
    @mop.action(concurrency=3)
    async def on_loop(self, name): mark("began", name=name); await gate(name); return name
    @mop.action(concurrency=3)
    def on_thread(self, name):
        mark("began", name=name); wait_for(name)
        return sys.exit(3) if name == "exit" else name
    @mop.action
    def alone(self, name): mark("began", name=name); wait_for(name); return name
    @mop.action(concurrency=3)
    async def nested(self, name):
        mark("began", name=name); await gate(name)
        return await self.aio.call("w", "on_loop", {"name": name})
    @mop.action(concurrency=3)
    def stuck(self): return self.call("w", "alone", {"name": "never"})
    @mop.step(concurrency=20, attempts=2, backoff=0)
    async def fetch(self, name):
        step = mop.current_step()
        mark("began", name=name, attempt=step.attempt); await gate("go")
        if name == "die": os.kill(os.getpid(), 9)
        await asyncio.sleep(0.1)
        return [name, mop.current_step() == step]
    @mop.step(concurrency=5, timeout=0.3, attempts=1)
    async def short_on_loop(self, name): await gate(name)
    @mop.step(concurrency=5, timeout=0.3, attempts=1)
    def short_on_thread(self, name): self.wait(60); mark("told to stop"); raise mop.Requeue
    @mop.step
    def parse(self, payload): mark("parse")
    def stop(self): mark("stop")
"""


@pytest.fixture
def begin(app):
    """Calls an action from a thread. Each call waits at the gate of its name."""
    with ThreadPoolExecutor(10) as threads:

        def begin(action, name, *, begins=True):
            call = threads.submit(app.client.call, "w", action, {"name": name})
            if begins:
                until(lambda: name in begun(app), f"{name} to begin")
            return call

        yield begin


def begun(app):
    return [mark["name"] for mark in app.marks("began")]


def some_checks(app):
    app.wait_for_marks("check", len(app.marks("check")) + 3)


def route(*steps):
    built = mop.Route("r")
    for step in steps:
        built = built.step(step)
    return built


@pytest.mark.parametrize("action", ["on_loop", "on_thread"])
def test_up_to_n_overlap_and_any_other_call_waits_and_holds_back(app, begin, action):
    app.start(CONFIG, CODE, checks=0.1)
    calls = {name: begin(action, name) for name in "abc"}
    calls["d"] = begin(action, "d", begins=False)
    some_checks(app)
    assert begun(app) == list("abc")
    app.open("b")
    until(lambda: "d" in begun(app))
    for other, name in (("alone", "x"), (action, "e")):
        calls[name] = begin(other, name, begins=False)
        some_checks(app)
    for name in "ac":
        app.open(name)
    some_checks(app)
    assert begun(app) == list("abcd")
    app.open("d")
    until(lambda: "x" in begun(app))
    some_checks(app)
    assert begun(app) == list("abcdx")
    app.open("x")
    app.open("e")
    assert all(call.result(PATIENCE) == name for name, call in calls.items())
    assert app.worker("w")["restarts"] == 0


def test_a_call_may_wait_for_one_that_overlaps_it_but_not_for_one_that_cannot(app, begin):
    app.start(CONFIG, CODE, checks=0.1)
    outer, waiting = begin("nested", "a"), begin("alone", "x", begins=False)
    some_checks(app)
    app.open("a")
    app.open("x")
    assert (outer.result(PATIENCE), waiting.result(PATIENCE), begun(app)) == ("a", "x", list("aax"))
    with pytest.raises(mop.RemoteError, match="Deadlock"):
        app.client.call("w", "stuck")


def test_a_timeout_cancels_an_async_call_alone_and_lets_others_end_before_a_restart(app, begin):
    routes = app.start(CONFIG, CODE, checks=0.1).client.routes
    bystander = begin("on_thread", "a")
    with pytest.raises(mop.RouteFailed, match=r"longer than 300ms, and was cancelled(.|\n)*in gate"):
        routes.start(route("short_on_loop"), "never").wait(PATIENCE)
    overrun = routes.start(route("short_on_thread"))
    app.wait_for_marks("check", len(app.marks("check")) + 8)
    late = begin("on_loop", "b", begins=False)
    some_checks(app)
    assert (app.worker("w")["restarts"], begun(app), app.marks("told to stop")) == (0, ["a"], [])
    app.open("a")
    app.open("b")
    assert (bystander.result(PATIENCE), late.result(PATIENCE)) == ("a", "b")
    with pytest.raises(mop.RouteFailed, match="short_on_thread ran for longer than 300ms"):
        overrun.wait(PATIENCE)
    assert app.worker("w")["restarts_by_reason"] == {"timeout": 1}


def test_an_exit_and_a_stop_finish_all_that_have_begun(app, begin):
    app.start(CONFIG, CODE, checks=0.1)
    bystander, leaving = begin("on_loop", "a"), begin("on_thread", "exit")
    app.open("exit")
    assert isinstance(leaving.exception(PATIENCE), mop.RemoteError)
    app.open("a")
    assert bystander.result(PATIENCE) == "a"
    app.wait_for_restart("w")
    calls = [begin("on_loop", "b"), begin("on_thread", "c")]
    app.process.terminate()
    app.wait_for_worker("w", lambda it: it["state"] == "stopping")
    assert len(app.marks("stop")) == 1
    app.open("b")
    app.open("c")
    assert ([call.result(PATIENCE) for call in calls], app.wait()) == (["b", "c"], 0)


def test_steps_overlap_and_a_crash_is_charged_to_its_own_run(app, broker):
    routes = app.start(broker + CONFIG, CODE).client.routes
    names = [*map(str, range(29)), "die"]
    *good, fatal = routes.start_many(route("fetch", "parse"), names)
    app.wait_for_marks("began", 20)
    until(lambda: app.cli("routes").returncode == 0 and app.status()["steps"]["fetch"]["waiting"] == 10)
    assert (len(begun(app)), app.status()["steps"]["fetch"]["running"]) == (20, 20)
    app.open("go")
    assert [run.wait(PATIENCE) for run in good] == [[name, True] for name in names[:-1]]
    with pytest.raises(mop.RouteFailed, match="SIGKILL"):
        fatal.wait(PATIENCE)
    assert {mark["name"] for mark in app.marks("began") if mark["attempt"] > 1} == {"die"}


def test_recycling_waits_for_those_that_overlap(app, begin):
    app.start(CONFIG + 'max_memory = "1MiB"\nstop_timeout = 0.1', CODE, checks=0.1)
    slow, quick = begin("on_thread", "a"), begin("on_thread", "b")
    app.open("b")
    quick.result(PATIENCE)
    some_checks(app)
    app.open("a")
    assert slow.result(PATIENCE) == "a"
    assert app.wait_for_restart("w")["last_restart"]["reason"] == "recycled"

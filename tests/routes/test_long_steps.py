"""The contract of `report` and `checkpoint`, on SQLite and on RabbitMQ."""

import pytest
from support import PATIENCE, until
from support.runs import failure_of, retry, seen, start_worker, stop_worker, wait_for_counts

import mop
from mop import Route

CODE = """
import numpy
def begin(name):
    step = mop.current_step()
    mark(name, payload=step.resume, attempt=step.attempt)
    return step
class W(mop.Worker):
    @mop.step
    def reports(self, payload):
        step = mop.current_step()
        for done in range(20_001): step.report(done, 50_000)
        wait_for("more")
        step.report(numpy.int64(50_000), 50_000)
        wait_for("end")
    @mop.step
    def quiet(self, payload): begin("quiet"); wait_for("quiet")
    @mop.step(attempts=1)
    def misuse(self, how):
        step = mop.current_step()
        step.checkpoint(object()) if how == "checkpoint" else step.report(*how)
    @mop.step(attempts=5, backoff=0.01)
    def unlucky(self, mishaps):
        step = begin("unlucky")
        if (passed := step.resume or 0) == len(mishaps): return passed
        step.checkpoint("overwritten")
        step.checkpoint(passed + 1)
        if mishaps[passed] == "crash": os._exit(9)
        raise {"raise": OSError, "requeue": mop.Requeue, "abort": mop.Abort}[mishaps[passed]]("no luck")
    @mop.step(attempts=3, backoff=0.01)
    def forgetful(self, payload):
        step = begin("forgetful")
        if step.attempt == 1: step.checkpoint({"sums": numpy.arange(3), "of": payload})
        if step.attempt < 3: raise OSError("no luck")
        return step.resume["of"] + int(step.resume["sums"].sum())
    @mop.step(batch=4, backoff=0.01)
    def several(self, numbers):
        steps = mop.current_steps()
        for step, n in zip(steps, numbers): step.resume or step.checkpoint(-n)
        return [step.resume or mop.Requeue() for step in steps]
    @mop.step(backoff=0.01, timeout=0.5)
    def slow(self, payload):
        step = begin("slow")
        if step.resume: return step.resume
        while True: step.checkpoint("kept"); time.sleep(0.01)
    @mop.step(attempts=1, backoff="1m", timeout="10m")
    def long(self, payload):
        step = begin("long")
        count = step.resume or 0
        try:
            while not is_open("end"):
                count += 1
                try: step.checkpoint(count)
                except Exception: mark("caught")
                mark("stored", payload=count)
                time.sleep(0.01)
        except BaseException:
            mark("ended", payload=count)
            raise
        return "finished"
    @mop.step(attempts=1, backoff="1m", concurrency=2)
    async def overlapping(self, name):
        step = mop.current_step()
        if step.resume: return step.resume
        mark("overlapping")
        while True: step.checkpoint(name * 2); await asyncio.sleep(0.01)
"""
WORKERS = 'workers.w.target = "app:W"\n'


@pytest.fixture
def routes(app, broker):
    return app.start(broker + WORKERS, CODE).client.routes


def test_progress_is_what_the_step_reported_last(app, routes):
    run = routes.start(Route("r").step("reports").step("quiet"))
    until(lambda: run.progress() == {"step": "reports", "done": 20_000, "total": 50_000})
    app.open("more")
    until(lambda: run.progress().done == 50_000)
    app.open("end")
    until(lambda: run.progress() == {"step": "quiet", "done": None, "total": None})
    app.open("quiet")
    for how in ([0.5, 1], [-1, 1], [1, None], [1, 2**63]):
        assert "two whole numbers" in failure_of(routes.start("misuse", how)).error
    assert "cannot be sent" in failure_of(routes.start("misuse", "checkpoint")).error


def test_the_next_attempt_resumes_after_a_failure_a_crash_a_timeout_and_a_retry(app, routes):
    app.open("quiet")
    run = routes.start(Route("r").step("unlucky").step("quiet"), ["raise", "requeue", "crash", "abort"])
    assert failure_of(run).error == "Abort: no luck"
    retry(app, run.id)
    assert run.wait(PATIENCE) == 4
    assert (seen(app, "unlucky"), seen(app, "unlucky", "attempt")) == ([None, 1, 2, 3, 4], [1, 2, 2, 3, 1])
    assert seen(app, "quiet") == [None]
    twice = Route("r").step("forgetful", each=True).step("forgetful", each=True)
    assert routes.start(twice, [10, 20]).wait(PATIENCE) == [16, 26]
    assert routes.wait_all(routes.start_many("several", range(1, 7)), PATIENCE) == [-1, -2, -3, -4, -5, -6]
    assert routes.start("slow").wait(PATIENCE) == "kept"
    assert seen(app, "slow", "attempt")[-1] > 1


def test_a_stop_ends_a_step_at_its_checkpoint_and_spends_nothing(app, routes):
    def wait_until_under_way(count):
        app.wait_for_marks("long", count)
        app.wait_for_marks("stored", len(app.marks("stored")) + 1)

    run = routes.start("long")
    wait_until_under_way(1)
    app.client.restart("w")
    wait_until_under_way(2)
    stop_worker(app, "w")
    start_worker(app, "w")
    wait_until_under_way(3)
    assert (app.stop(), app.events("step_failed")) == (0, [])
    app.open("end")
    app.start()
    assert run.wait(PATIENCE) == "finished"
    assert (seen(app, "long"), seen(app, "long", "attempt")) == ([None, *seen(app, "ended")], [1] * 4)
    assert app.marks("caught") == []

    runs = routes.start_many("overlapping", ["a", "b"])
    app.wait_for_marks("overlapping", 2)
    app.client.restart("w")
    assert routes.wait_all(runs, PATIENCE) == ["aa", "bb"]


def test_a_cancel_ends_a_step_at_its_checkpoint_and_the_replica_goes_on(app, routes):
    pid = app.worker("w")["pid"]
    for count, (route, payload) in enumerate(
        [("long", None), (Route("r").step("long", each=True), [1, 2])], 1
    ):
        run = routes.start(route, payload)
        app.wait_for_marks("long", count)
        assert run.cancel()
        app.wait_for_marks("ended", count)
        with pytest.raises(mop.Cancelled):
            run.wait(PATIENCE)
    assert routes.start("unlucky", []).wait(PATIENCE) == 0
    wait_for_counts(app)
    assert (len(app.marks("long")), app.worker("w")["pid"], app.events("step_failed")) == (2, pid, [])

"""Joins, priorities, delays and cancels among several instances, and under a broker's policies and alarms."""

import asyncio
from collections import Counter

import psutil
import pytest
from support import PATIENCE, instances, until
from support.instances import (
    NESTED,
    WIDE,
    WORKER,
    lose_for_good,
    result_of,
    rows,
    seen_by,
    start_together,
    wait_for_more,
)
from support.rabbit import Namespace
from support.runs import (
    ask,
    chain,
    failed_ids,
    failure_of,
    retry,
    seen,
    start_worker,
    stop_worker,
    wait_for_counts,
)

import mop
from ipc.requests import CancelRuns, DiscardRun, RetryRuns
from mop import Route

CODE = (
    instances.CODE
    + """
    @mop.step
    def watch(self, name):
        step = mop.current_step()
        step.report(3, 7)
        mark("watch", payload=name)
        while not (step.cancelled or self.stopping): time.sleep(0.005)
        mark("noticed", payload=name)
    @mop.step
    def held(self, n):
        mark("held", payload=n)
        if n < 0: wait_for("go")
    @mop.step
    def fussy(self, n):
        mark("fussy", payload=n)
        if n < 0 and not is_open("fixed"): raise mop.Abort("negative")
    @mop.step
    def grow(self, size): return b"x" * size
    @mop.step(attempts=100, backoff=0.01)
    def long(self, laps):
        step = mop.current_step()
        mark("long", payload=step.resume)
        if step.resume == laps: return laps
        try:
            while True: step.checkpoint((step.resume or 0) + 1); time.sleep(0.01)
        except BaseException:
            mark("gave way", payload=self.stopping)
            raise
class Idle(mop.Worker):
    pass
"""
)
IDLE = 'workers.i.target = "app:Idle"\n'


@pytest.fixture
def space(rabbit):
    return Namespace(rabbit)


def each(step, **options):
    return Route("r").step(step, each=True, **options)


def assert_cancelled(*runs):
    for run in runs:
        with pytest.raises(mop.Cancelled):
            run.wait(PATIENCE)


def test_queues_are_made_on_first_use_and_served_by_instances_that_came_before_or_after(make_app, space):
    def start_of_each_kind():
        return [
            routes.start(WIDE, [1, 2]),
            routes.start(WIDE, [3], priority="low"),
            routes.start(chain("double"), 4, priority="high"),
            routes.start(chain("double"), 5, delay=0.3),
        ]

    starter, early, late = map(make_app, ("starter", "early", "late"))
    early.write(space.config + WORKER, CODE).launch()
    routes = starter.start(space.config + IDLE, CODE).client.routes
    assert routes.start(Route("r").step("end", "detached").step("double"), 1).wait(PATIENCE) == 2
    kinds = {name.split(".")[1] for name in space.quorum_queues()}
    assert kinds == {"step", "servers", "failed", "outcomes"}

    assert routes.wait_all(start_of_each_kind(), PATIENCE) == [[2, 4], [6], 8, 10]
    assert early.stop() == 0
    runs = start_of_each_kind()
    assert starter.stop() == 0
    late.start(space.config + WORKER, CODE)
    until(lambda: sorted(seen(late, "double")) == [1, 2, 3, 4, 5] and len(seen(late, "end")) == 2)
    starter.start()
    assert routes.wait_all(runs, PATIENCE) == [[2, 4], [6], 8, 10]


def test_a_keeper_that_is_stopped_in_mid_join_repeats_no_step(make_app, space):
    keeper, other = everyone = [make_app("keeper"), make_app("other")]
    assert keeper.start(space.config + WORKER, CODE).client.routes.start(WIDE, [-1]).wait(PATIENCE) == [-2]
    routes = other.start(space.config + WORKER, CODE).client.routes
    for app in everyone:
        app.open("slow")
    payloads = [list(range(400)), rows(1000, 10, 10)]
    runs = [routes.start(WIDE, payloads[0]), routes.start(NESTED, payloads[1])]
    wait_for_more([keeper], "double", 3)
    assert (keeper.stop(), runs[0].status()) == (0, "running")
    other.close("slow")
    assert routes.wait_all(runs, PATIENCE) == list(map(result_of, payloads))
    steps = {step: len(seen_by(everyone, step)) for step in ("double", "total", "count", "end")}
    assert steps == {"double": 501, "total": 10, "count": 10, "end": 3}


def test_progress_and_cancels_reach_other_instances_and_those_that_come_later(make_app, space):
    def watched(route, payload, name):
        run = routes.start(route, payload)
        until(lambda: name in seen(worker, "watch"))
        return run

    def assert_noticed(name, *runs):
        until(lambda: name in seen(worker, "noticed"))
        assert_cancelled(*runs)

    worker, starter, canceller, late = map(make_app, ("worker", "starter", "canceller", "late"))
    assert worker.start(space.config + WORKER, CODE).client.routes.start(WIDE, []).wait(PATIENCE) == []
    start_together(space.config + IDLE, CODE, starter, canceller)
    routes = starter.client.routes

    run = routes.start(each("held"), [1, 2, -3])
    until(lambda: run.progress() == {"step": "held", "done": 2, "total": 3})
    worker.open("go")
    assert run.wait(PATIENCE) == [1, 2, -3]
    run = watched(Route("r").step("watch").step("double"), "by id", "by id")
    until(lambda: run.progress() == {"step": "watch", "done": 3, "total": 7})
    ask(canceller, CancelRuns(run.id))
    assert_noticed("by id", run)

    run = watched(Route("doomed").step("watch", each=True).step("double"), ["by route", "never"], "by route")
    behind = routes.start(Route("doomed").step("watch"), "never")
    spared = routes.start(Route("spared").step("held"), 1)
    ask(canceller, CancelRuns(route="doomed"))
    assert_noticed("by route", run, behind)
    assert routes.wait_all([spared, routes.start(Route("doomed").step("held"), 2)], PATIENCE) == [1, 2]

    run = watched(each("watch"), ["by step"] * 3, "by step")
    behind = routes.start_many(chain("watch"), ["by step"] * 20)
    ask(canceller, CancelRuns(step="watch"))
    assert_noticed("by step", run, *behind)

    # No sweep finds these: the canceller has never heard of their step.
    assert worker.stop() == 0
    runs = [
        routes.start(chain("count"), [1]),
        routes.start(each("count"), [[1]]),
        routes.start(chain("count"), [2], delay=0.2),
    ]
    kept = routes.start(chain("count"), [3, 4])
    assert starter.stop() == 0
    for run in runs:
        ask(canceller, CancelRuns(run.id))
    lose_for_good(canceller)
    late.start(space.config + WORKER, CODE).wait_for_marks("count")
    starter.start()
    assert_cancelled(*runs)
    assert kept.wait(PATIENCE) == 2
    wait_for_counts(late)
    assert (seen(late, "count"), seen(worker, "double"), "never" in seen(worker, "watch")) == (
        [[3, 4]],
        [],
        False,
    )


def test_a_step_and_a_join_outlast_the_consumer_timeout(app, rabbit):
    space = Namespace(rabbit, consumer_timeout=1.6)
    run = app.start(space.config + WORKER, CODE).client.routes.start(
        Route("r").parallel("double", "long", "later"), 3
    )
    until(lambda: 3 in seen(app, "long"))
    assert (set(seen(app, "long")), False in seen(app, "gave way")) == ({None, 1, 2, 3}, True)
    assert app.stop() == 0  # by now only snapshots hold the first result
    app.start(space.config + WORKER, CODE.replace("def end", "def later"))
    assert run.wait(PATIENCE) == {"double": 6, "long": 3, "later": 3}


def test_a_join_goes_on_after_an_alarm_and_one_that_connected_in_it_learns_the_cancels(make_app, space):
    keeper, late = make_app("keeper"), make_app("late")
    routes = keeper.start(space.config + WORKER, CODE).client.routes
    ask(keeper, CancelRuns("early"))
    keeper.open("slow")
    run = routes.start(NESTED, payload := rows(0, 30, 10))
    keeper.wait_for_marks("double", 3)
    with space.node.alarm():
        keeper.wait_for_event("broker_blocked")
        late.start(space.config + WORKER, CODE).wait_for_event("broker_blocked")
        assert run.status() == "running"
        keeper.close("slow")
    assert run.wait(PATIENCE) == result_of(payload)
    assert set(Counter(seen_by([keeper, late], "double")).values()) == {1}
    stop_worker(keeper, "w")
    space.add_run("early", "double", -1)
    assert routes.start(chain("double"), -2).wait(PATIENCE) == -4
    assert [n for n in seen(late, "double") if n < 0] == [-2]


def test_a_cancel_returns_false_if_its_run_ends_before_the_broker_has_it(app, space):
    routes = app.start(space.config + WORKER, CODE).client.routes
    ask(app, CancelRuns("early"))  # so that the ledger is there
    run = routes.start(chain("held"), -1)
    app.wait_for_marks("held")
    broker = psutil.Process(space.node.process.pid).children(recursive=True)

    async def let_it_end(handle):
        try:
            await handle.status()  # which is answered after the cancel has found it running
            app.open("go")
            await handle.wait(PATIENCE)
        finally:
            for process in broker:
                process.resume()

    async def race():
        handle = await app.client.aio.routes.get(run.id)
        for process in broker:
            process.suspend()
        return (await asyncio.gather(handle.cancel(), let_it_end(handle)))[0]

    assert (asyncio.run(race()), run.status()) == (False, "done")


def test_parts_wait_for_room_in_a_full_queue_and_hold_up_no_other_route(app, space):
    space.set_policy("wide.double", max_length=50, overflow="reject-publish")
    routes = app.start(space.config + WORKER, CODE).client.routes
    stop_worker(app, "w")
    payloads = [list(range(300)), *rows(1000, 300, 1)]
    runs = routes.start_many(each("double"), payloads)
    assert "it is full" in app.wait_for_event("broker_refused")["message"]
    assert routes.start(each("fussy"), []).wait(PATIENCE) == []
    start_worker(app, "w")
    app.wait_for_marks("double", 600)
    assert routes.wait_all(runs, PATIENCE) == list(map(result_of, payloads))
    assert (len(seen(app, "double")), app.events("broker_disconnected")) == (600, [])


def test_parts_that_a_policy_fails_end_their_join_with_no_help_from_its_starter(make_app, space):
    space.set_policy("parts", message_ttl=1)
    keeper, starter = make_app("keeper"), make_app("starter")
    starter.write(space.config + IDLE, CODE, checks='"1h"')
    assert (
        keeper.start(space.config + IDLE, CODE, checks=0.2)
        .client.routes.start(each("double"), [])
        .wait(PATIENCE)
        == []
    )
    routes = starter.start().client.routes
    failing, tolerant = routes.start(each("double"), [1, 2]), routes.start(each("double", tolerate=1), [1])
    assert "2 of 2 parts failed: double[0]: it waited in the broker" in failure_of(failing).error
    assert tolerant.wait(PATIENCE) == [None]
    assert failed_ids(starter) == sorted([failing.id, f"{tolerant.id}@@double[0]"])
    until(lambda: space.ready("failed") == 2)
    space.clear_policy()
    assert keeper.stop() == 0
    keeper.start(space.config + WORKER)
    retry(starter, failing.id)
    assert failing.wait(PATIENCE) == [2, 4]


def test_large_results_fail_clearly_and_retrying_all_leaves_tolerated_parts(app, space):
    routes = app.start(space.config + WORKER, CODE).client.routes
    large = routes.start(each("grow"), [3 * 2**20] * 3)
    assert "more than the limit of 8 MiB together" in failure_of(large).error
    assert ask(app, DiscardRun(large.id)) == 1
    assert routes.start(each("grow"), [2 * 2**20] * 3).wait(PATIENCE) == [b"x" * 2 * 2**20] * 3

    tolerant, strict = routes.start(each("fussy", tolerate=1), [1, -2]), routes.start(each("fussy"), [3, -4])
    assert (tolerant.wait(PATIENCE), "1 of 2 parts" in failure_of(strict).error) == ([1, None], True)
    app.open("fixed")
    assert (ask(app, RetryRuns(None)), strict.wait(PATIENCE)) == (1, [3, -4])
    assert (failed_ids(app), sorted(seen(app, "fussy"))) == ([f"{tolerant.id}@@fussy[1]"], [-4, -4, -2, 1, 3])

"""The contract of each, parallel, choose and split, on SQLite and on RabbitMQ."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from support import PATIENCE, until
from support.runs import (
    ask,
    counts,
    failed_ids,
    failure_of,
    retry,
    seen,
    start_worker,
    stop_worker,
    wait_for_counts,
)

import mop
from ipc import requests
from mop import Route

CODE = """
import dataclasses
def trace(name, payload):
    step = mop.current_step()
    mark(name, payload=payload, id=step.step_id, run=step.run_id, attempt=step.attempt, key=step.key)
@dataclasses.dataclass
class Point:
    x: int
    y: int
class W(mop.Worker):
    replicas = 2
    @mop.step
    def double(self, n): trace("double", n); return n * 2
    @mop.step
    def inc(self, n): trace("inc", n); return n + 1
    @mop.step
    def total(self, numbers): trace("total", numbers); return sum(numbers)
    @mop.step
    def same(self, payload): trace("same", payload)
    @mop.step
    def left(self, payload): return "left"
    @mop.step
    def right(self, payload): return "right"
    @mop.step(attempts=1)
    def flip(self, point: Point): return Point(point.y, point.x)
    @mop.step
    def held(self, n):
        trace("held", n)
        if n == 0: wait_for("go")
    @mop.step(attempts=1)
    def fussy(self, n):
        trace("fussy", n)
        if n < 0 and not is_open(f"fixed{n}"): raise ValueError(f"bad {n}")
        return abs(n)
    @mop.step(attempts=3, backoff=0.01)
    def stubborn(self, tries):
        trace("stubborn", tries)
        if mop.current_step().attempt < tries: raise OSError("again")
"""
WORKERS = 'workers.w.target = "app:W"\n'
LONE = WORKERS + "workers.w.replicas = 1\n"


@dataclass
class Point:
    x: int
    y: int


@pytest.fixture
def routes(app, broker):
    return app.start(broker + WORKERS, CODE).client.routes


def each(step, **options):
    return Route("r").step(step, **{"each": True, **options})


def result(routes, route, payload):
    return routes.start(route, payload).wait(PATIENCE)


def test_every_shape_gives_the_same_in_the_file_and_in_the_builder(app, broker):
    config = """
    routes.items.steps = [{ step = "double", each = true }, "total"]
    routes.keyed.steps = [{ route = "two", each = "n" }]
    routes.two.steps = ["inc", "double"]
    routes.both.steps = [{ parallel = ["inc", { route = "two" }, { step = "inc", name = "again" }, "same"] }]
    routes.pick.steps = [{ choose = "k", cases = { a = "left", true = "right", 7 = { route = "wrap" }, "*" = "same" } }]
    routes.wrap.steps = [{ parallel = ["left"] }]
    routes.share.steps = [{ split = { inc = 0, two = 2.5 } }, "inc"]
    routes.grid.steps = [{ route = "items", each = true }, { step = "inc", each = true }]
    routes.pairs.steps = [{ parallel = ["inc", "double"], each = true }]
    [[routes.deep.steps]]
    parallel = [
      { name = "p", parallel = [{ step = "double", each = "n" }, { name = "s", split = { left = 1 } }] },
      { name = "c", choose = "k", cases = { a = { route = "keyed" } } },
    ]
    """
    routes = app.start(broker + WORKERS + config, CODE).client.routes
    two, items = Route("two").step("inc").step("double"), each("double").step("total")
    cases = {"a": "left", True: "right", 7: Route("wrap").parallel("left"), "*": "same"}
    inner = {"name": "p", "parallel": [{"step": "double", "each": "n"}, {"name": "s", "split": {"left": 1}}]}
    built = {
        "items": items,
        "keyed": Route("r").route(two, each="n"),
        "both": Route("r").parallel("inc", two, {"step": "inc", "name": "again"}, "same"),
        "pick": Route("r").choose("k", cases),
        "share": Route("r").split({"inc": 0, two: 2.5}).step("inc"),
        "grid": Route("r").route(items, each=True).step("inc", each=True),
        "pairs": Route("r").route(Route("pair").parallel(["inc", "double"]), each=True),
        "deep": Route("r").parallel(inner, {"name": "c", "choose": "k", "cases": {"a": {"route": "keyed"}}}),
    }
    for name, payload, expected in [
        ("items", [1, 2, 3], 12),
        ("items", [], 0),
        ("keyed", {"a": 1, "n": [1, 2], "z": [3]}, {"a": 1, "n": [4, 6], "z": [3]}),
        ("keyed", {"n": []}, {"n": []}),
        ("both", 3, {"inc": 4, "two": 8, "again": 4, "same": 3}),
        ("pick", {"k": "a"}, "left"),
        ("pick", {"k": True}, "right"),
        ("pick", {"k": 7}, {"left": "left"}),
        ("pick", {"k": 1}, {"k": 1}),
        ("pick", {"k": ["a"]}, {"k": ["a"]}),
        ("pick", {}, {}),
        ("share", 1, 5),
        ("grid", [[1, 2], [], [3]], [7, 1, 7]),
        ("pairs", [1, 5], [{"inc": 2, "double": 2}, {"inc": 6, "double": 10}]),
        (
            "deep",
            {"k": "a", "n": [1]},
            {"p": {"double": {"k": "a", "n": [2]}, "s": "left"}, "c": {"k": "a", "n": [4]}},
        ),
    ]:
        runs = [routes.start(route, payload) for route in (name, built[name])]
        assert [repr(run.wait(PATIENCE)) for run in runs] == [repr(expected)] * 2
    assert result(routes, "double", 4) == 8
    wait_for_counts(app)
    shown = json.loads(app.cli("routes", "--json").stdout)["routes"]
    assert shown["items"][0] == {"step": "double", "mode": "async", "each": True}
    assert list(shown["deep"][0]["branches"]) == ["p", "c"]
    assert all(word in app.cli("routes").stdout for word in ("parallel", "choose", "split", "each"))


def test_any_value_is_an_item_or_a_result_and_a_wrong_payload_fails_the_run(app, routes):
    odd = [None, (1, 2), {3}, b"x", [], {"a": [None]}, 2**70, "é"]
    assert result(routes, each("same"), odd) == odd
    assert result(routes, each("double"), (1, (2,), "a")) == [2, (2, 2), "aa"]
    assert result(routes, each("inc"), list(range(600))) == list(range(1, 601))
    points = routes.start(each("flip"), [Point(1, 2), Point(3, 4)]).wait(PATIENCE, type=list[Point])
    assert points == [Point(2, 1), Point(4, 3)]
    arrays = {"before": np.ones(2), "n": [np.arange(3), 5, np.eye(2)], "by": {np.int64(1): np.zeros(1)}}
    assert repr(result(routes, each("double", each="n"), arrays)) == repr(
        arrays | {"n": [item * 2 for item in arrays["n"]]}
    )
    both = result(routes, Route("r").parallel("inc", "left", "double"), np.arange(2))
    assert repr(both) == repr({"inc": np.array([1, 2]), "left": "left", "double": np.array([0, 2])})

    choose = Route("r").choose("k", {"a": "left", 1: "right"})
    assert result(routes, choose, {"k": np.int64(1)}) == "right"
    wrong = [
        (each("same"), None, "same", "it is None, not a list"),
        (each("same"), "text", "same", "type str, not a list"),
        (each("same"), {1}, "same", "type set, not a list"),
        (each("same"), np.arange(3), "same", "an array of shape (3,), not a list"),
        (each("same", each="n"), [1], "same", "type list, not a dict"),
        (each("same", each="n"), {"m": []}, "same", "'n': there is no such key"),
        (Route("r").step("same").step("inc", each="n"), {"n": 1}, "inc", "type int, not a list"),
        (each("flip"), [1], "flip", "1 of 1 parts failed"),
        (choose, {"k": "b"}, "choose", "'k' is 'b', and the cases are a, 1"),
        (choose, {"k": True}, "choose", "'k' is True"),
        (choose, {}, "choose", "no key 'k'"),
        (choose, 5, "choose", "type int, not a dict"),
    ]
    runs = [routes.start(route, payload) for route, payload, *_ in wrong]
    for run, (*_, step_id, words) in zip(runs, wrong, strict=True):
        failure = failure_of(run)
        assert (failure.step_id, words in failure.error) == (step_id, True), failure
    until(lambda: failed_ids(app) == sorted(run.id for run in runs))
    retry(app, runs[-1].id)
    assert "not a dict" in failure_of(runs[-1]).error
    for run in runs:
        until(lambda run=run: run.id in failed_ids(app))
        assert ask(app, requests.DiscardRun(run.id)) == 1
    wait_for_counts(app)


def test_a_split_keeps_to_its_weights_and_to_its_draw_for_an_id(routes):
    ids = [f"order:{number}" for number in range(200)]
    route = Route("r").split({"left": 80, "same": 0, "right": 20})
    taken = routes.wait_all(routes.start_many(route, ids, run_ids=ids), PATIENCE)
    assert (set(taken), 140 <= taken.count("left") <= 180) == ({"left", "right"}, True)
    # Every version must draw these, since instances of two versions may share a run.
    assert "".join(side[0] for side in taken[:24]) == "rlllrllllllllrlrllllllrl"


def test_shapes_take_every_mode(app, routes):
    for route, payload in [
        (each("inc", mode="sync"), [1, 2]),
        (each("inc", mode="sync"), []),
        (Route("r").parallel("inc", "double", mode="sync"), 1),
        (
            Route("r").step("same", "sync").choose("k", {"*": {"step": "inc", "each": "k"}}, "sync"),
            {"k": [1]},
        ),
        (Route("r").split({Route("two").step("inc").step("inc"): 1}, "sync"), 1),
    ]:
        assert routes.start(route, payload, timeout=PATIENCE).status() == "done"
    with pytest.raises(mop.RouteFailed, match="1 of 2 parts failed"):
        routes.start(each("fussy", mode="sync"), [1, -1], timeout=PATIENCE)
    with pytest.raises(mop.RouteFailed, match="not a list"):
        routes.start(each("inc", mode="sync"), 1, timeout=PATIENCE)

    later = routes.start(each("double", mode="sync").step("held", each=True), [0, 1], timeout=PATIENCE)
    assert later.status() == "running"
    route = each("held", mode="detached").parallel("total", mode="detached", name="p")
    route.choose("k", {"*": "left"}, "detached").split({"right": 1}, "detached")
    app.open("go")
    assert later.wait(PATIENCE) == [0, 2]
    app.close("go")
    assert routes.start(route.step("double"), [0, 3], run_id="d").wait(PATIENCE) == [0, 3, 0, 3]
    app.open("go")
    until(lambda: "d@@choose" in failed_ids(app))
    assert [routes.get(f"d@@{name}").wait(PATIENCE) for name in ("held", "p", "split")] == [
        [0, 3],
        {"total": 3},
        "right",
    ]
    aside = Route("r").parallel({"step": "double", "mode": "detached"}, "inc")
    assert result(routes, aside, 50) == {"double": 50, "inc": 51}
    until(lambda: 50 in seen(app, "double"))


def test_each_part_has_its_own_id_key_and_attempts_and_listeners_hear_one_end(app, broker):
    listener = """
class Listener(mop.Worker):
    @mop.on("route.*")
    def hear(self, value): mark(mop.current_event().topic, **value)
"""
    routes = app.start(broker + WORKERS + 'workers.l.target = "app:Listener"', CODE + listener).client.routes
    assert routes.start(each("stubborn"), [3, 1, 3], run_id="x").wait(PATIENCE) == [3, 1, 3]
    marks = app.marks("stubborn")
    assert sorted((mark["run"], mark["attempt"]) for mark in marks) == [
        (f"x@@stubborn[{index}]", attempt)
        for index, tries in enumerate([3, 1, 3])
        for attempt in range(1, tries + 1)
    ]
    assert len({mark["key"] for mark in marks}) == len({(mark["key"], mark["run"]) for mark in marks}) == 3
    failure_of(routes.start(Route("r").parallel("fussy", "inc"), -1, run_id="y"))
    app.wait_for_marks("route.failed")
    app.wait_for_marks("route.step.finished", 4)
    heard = [(it["what"], it["run_id"], it["step_id"], it["payload"]) for it in app.marks(worker="l")]
    assert sorted(heard) == [
        ("route.failed", "y", "parallel", -1),
        ("route.finished", "x", "stubborn", [3, 1, 3]),
        *[("route.step.finished", f"x@@stubborn[{i}]", "stubborn", n) for i, n in enumerate([3, 1, 3])],
        ("route.step.finished", "y@@parallel[inc]", "inc", 0),
    ]
    app.wait_for_event("run_failed")
    assert [event["run_id"] for event in app.events("part_failed")] == ["y@@parallel[fussy]"]
    assert [event["run_id"] for event in app.events("run_failed")] == ["y"]


def test_a_run_fails_once_its_other_parts_have_ended_and_a_retry_repeats_only_the_failed(app, routes):
    inner = Route("inner").step("held").step("fussy")
    run = routes.start(Route("r").route(inner, each=True).step("total"), [-1, 0, 5, -2])
    app.wait_for_event("part_failed", count=2)
    assert (run.status(), failed_ids(app)) == ("running", [])
    app.open("go")
    failure = failure_of(run)
    assert (failure.step_id, failure.error) == (
        "inner",
        "2 of 4 parts failed: inner[0] at inner/fussy: ValueError: bad -1; "
        "inner[3] at inner/fussy: ValueError: bad -2",
    )
    assert 'raise ValueError(f"bad {n}")' in failure.traceback
    assert app.stop() == 0
    app.start().open("fixed-1")
    with pytest.raises(mop.Invalid, match="a part cannot be retried alone"):
        ask(app, requests.RetryRuns(f"{run.id}@@inner[0]"))
    retry(app, run.id)
    assert failure_of(run).error.startswith("1 of 4 parts failed: inner[3]")
    app.open("fixed-2")
    retry(app, run.id)
    assert run.wait(PATIENCE) == 8
    assert (sorted(seen(app, "held")), sorted(seen(app, "fussy"))) == (
        [-2, -1, 0, 5],
        [-2, -2, -2, -1, -1, 0, 5],
    )

    rows = Route("r").route(Route("row").step("fussy", each=True).step("total"), each=True)
    run = routes.start(rows, [[10, 11], [12, -13], []])
    assert (
        "row[1] at row/fussy: 1 of 2 parts failed: row/fussy[1]: ValueError: bad -13" in failure_of(run).error
    )
    app.open("fixed-13")
    retry(app, run.id)
    assert run.wait(PATIENCE) == [21, 25, 0]
    assert sorted(seen(app, "fussy")[7:]) == [-13, -13, 10, 11, 12]

    many = routes.start(each("fussy"), [-7] * 50)
    error = failure_of(many).error
    assert error.startswith("50 of 50 parts failed: fussy[0]: ") and error.endswith("; and 30 more")
    app.open("fixed-7")
    retry(app, many.id)
    assert many.wait(PATIENCE) == [7] * 50
    wait_for_counts(app)


def test_a_tolerated_part_gives_none_and_can_only_be_discarded(app, routes):
    assert routes.start(each("fussy", tolerate=2), [-1, 2, -3], run_id="a").wait(PATIENCE) == [None, 2, None]
    both = routes.start(Route("r").parallel("fussy", "inc", tolerate=1), -5, run_id="b")
    assert both.wait(PATIENCE) == {"fussy": None, "inc": -4}
    rows = Route("r").route(Route("row").step("fussy", each=True), each=True, tolerate=1)
    assert routes.start(rows, [[1], [2, -3]], run_id="c").wait(PATIENCE) == [[1], None]
    tolerated = ["a@@fussy[0]", "a@@fussy[2]", "b@@parallel[fussy]", "c@@row[1]"]
    until(lambda: failed_ids(app) == tolerated)
    wait_for_counts(app, fussy=(0, 0, 4))
    with pytest.raises(mop.Invalid, match="the part can only be discarded"):
        ask(app, requests.RetryRuns(tolerated[0]))
    assert ask(app, requests.RetryRuns(None)) == 0
    assert "bad -3" in app.cli("routes", "show", tolerated[1]).stdout

    over = routes.start(each("fussy", tolerate=1), [-8, -9, 1], run_id="d")
    assert failure_of(over).error.startswith("2 of 3 parts failed")
    app.open("fixed-8")
    retry(app, "d")
    assert over.wait(PATIENCE) == [8, None, 1]
    failure_of(routes.start(rows, [[-1, 1], [-2], [3]], run_id="e"))
    kept = [*tolerated, "d@@fussy[1]", "e"]
    until(lambda: failed_ids(app) == kept)
    assert ask(app, requests.DiscardRun(kept[0])) == 1
    assert app.cli("routes", "discard", "--tolerated").stdout == "Discarded 4 tolerated parts.\n"
    assert (failed_ids(app), ask(app, requests.DiscardRun("e"))) == (["e"], 1)
    wait_for_counts(app)
    assert failed_ids(app) == []
    for gone in ("e", "e@@row[0]", "e@@row[0]@@row/fussy[0]"):
        with pytest.raises(mop.NotFound):
            routes.get(gone)
    assert routes.start(rows, [[4], [5], [6]], run_id="e").wait(PATIENCE) == [[4], [5], [6]]


def test_whole_runs_and_small_and_wide_fan_outs_take_turns(app, broker):
    client = app.start(broker + LONE, CODE).client
    stop_worker(app, "w")
    runs = [client.routes.start(each("same"), list(range(700)))]
    runs += client.routes.start_many("inc", range(700))
    wait_for_counts(app, same=(700, 0, 0), inc=(700, 0, 0))
    runs += client.routes.start_many("same", [-1] * 10)
    runs.append(client.routes.start(each("inc"), [-1] * 10))
    runs.append(client.routes.start(each("same"), [-2] * 10))
    wait_for_counts(app, same=(720, 0, 0), inc=(710, 0, 0))
    start_worker(app, "w")
    client.routes.wait_all(runs, PATIENCE)
    assert seen(app, "same")[:400].count(-2) == 10
    for step in ("same", "inc"):
        order = seen(app, step)
        assert order[:400].count(-1) == 10
        numbers = [n for n in order if n >= 0]
        # After a stall, an instance gives back what it holds, and RabbitMQ returns that in any order.
        assert (sorted(numbers) if broker else numbers) == list(range(700))


def test_parts_go_in_batches_and_side_by_side(app, broker):
    code = """
class W(mop.Worker):
    arrived = 0
    @mop.step(batch=10, wait=0.05, attempts=1)
    def squares(self, numbers):
        mark("batch", runs=[step.run_id for step in mop.current_steps()])
        return [ValueError("no") if n == 13 else n * n for n in numbers]
    @mop.step(concurrency=5)
    async def meet(self, n):
        self.arrived += 1
        while self.arrived < 5: await asyncio.sleep(0.005)
        return -n
"""
    routes = app.start(broker + WORKERS, code).client.routes
    squares = routes.start(each("squares", tolerate=1), list(range(40)), run_id="b").wait(PATIENCE)
    assert squares == [None if n == 13 else n * n for n in range(40)]
    batches = seen(app, "batch", "runs")
    assert 1 < max(map(len, batches)) <= 10
    assert sorted(run for batch in batches for run in batch) == sorted(f"b@@squares[{n}]" for n in range(40))
    assert result(routes, each("meet"), list(range(20))) == [-n for n in range(20)]


def test_a_lone_replica_that_awaits_its_own_parts_is_refused(app, broker):
    code = """
class Lone(W):
    @mop.action
    def own(self, route, payload):
        try: self.routes.wait_all([self.routes.start(route, payload)])
        except mop.Deadlock as error: return error.run_id
        return "ended"
class Other(mop.Worker):
    @mop.step
    def far(self, payload): wait_for("far")
"""
    config = """
    workers.w = { target = "app:Lone", replicas = 1 }
    workers.o.target = "app:Other"
    routes.items.steps = [{ step = "inc", each = true, mode = "sync" }]
    routes.both.steps = ["far", { parallel = ["far", "left"] }]
    routes.any.steps = [{ choose = "k", cases = { a = "left", b = "right" }, each = true }]
    routes.one.steps = ["far", { choose = "k", cases = { a = "left", b = "far" } }]
    """
    client = app.start(broker + config, CODE + code).client
    app.open("far")
    for route, payload, expected in [
        ("items", [1, 2], [2, 3]),
        ("both", 1, {"far": 1, "left": "left"}),
        ("any", [{"k": "b"}], ["right"]),
        ("one", {"k": "a"}, "left"),
    ]:
        refused = client.call("w", "own", {"route": route, "payload": payload})
        assert client.routes.get(refused).wait(PATIENCE) == expected
    assert client.call("w", "own", {"route": "one", "payload": {"k": "b"}}) == "ended"


def test_while_stopping_only_an_awaited_fan_out_goes_on(app, broker):
    code = """
class Caller(mop.Worker):
    stop_priority = 1
    def stop(self):
        self.routes.start(mop.Route("r").step("inc", each=True), [-1] * 300)
        row = mop.Route("row").step("inc", each=True).step("total")
        route = mop.Route("r").route(row, each=True).parallel("total", "same")
        mark("result", payload=self.routes.start(route, [[1] * 200, [2], []]).wait())
class Late(mop.Worker):
    stop_priority = 200
    def stop(self):
        try: self.routes.start(mop.Route("r").step("double", "sync", each=True), [1])
        except mop.Unavailable as error: mark("result", payload=str(error)[:41])
"""
    config = 'workers.c.target = "app:Caller"\nworkers.l.target = "app:Late"'
    assert app.start(broker + WORKERS + config, CODE + code).stop() == 0
    assert seen(app, "result") == [
        {"total": 403, "same": [400, 3, 0]},
        "the worker of the step double has stopped",
    ]
    assert -1 not in seen(app, "inc")
    app.start(broker + WORKERS).wait_for_marks("inc", 501)
    app.wait_for_marks("double")
    wait_for_counts(app)
    assert len(seen(app, "inc")) == 501


def test_a_stop_in_mid_fan_out_repeats_nothing(app, broker):
    row = Route("row").step("held", each=True).step("total")
    numbers = [list(range(start, start + 20)) for start in range(-100, 100, 20)]
    run = app.start(broker + LONE, CODE).client.routes.start(Route("r").route(row, each=True), numbers)
    until(lambda: 0 in seen(app, "held"))
    app.process.terminate()
    app.wait_for_worker("w", lambda it: it["state"] == "stopping")
    app.open("go")
    assert (app.wait(), len(seen(app, "held")) < 200) == (0, True)
    app.start()
    assert run.wait(PATIENCE) == list(map(sum, numbers))
    assert (sorted(seen(app, "held")), sorted(seen(app, "total"))) == (list(range(-100, 100)), numbers)
    until(lambda: not counts(app))

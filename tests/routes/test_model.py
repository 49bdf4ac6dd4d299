"""How runs advance and are written, and the mistakes that stop a start."""

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mop
from mop.route_model import advance, formats
from mop.route_model.advance import Patience, Start
from mop.route_model.hops import ForkHop, StepHop, steps_of
from mop.route_model.plan import plan
from mop.route_model.run import Run, Status

modes = st.sampled_from(["sync", "async", "detached"])
steps = st.tuples(st.just("step"), st.sampled_from("abc"), modes)
items = st.recursive(
    st.lists(steps, min_size=1, max_size=4),
    lambda inner: st.lists(
        steps | st.tuples(st.just("route"), st.tuples(st.sampled_from("ar"), inner), modes),
        min_size=1,
        max_size=3,
    ),
)


def expected_inputs(items, payload, found):
    """The plain reading of a definition, where each step appends its name to the payload."""
    for kind, what, mode in items:
        if kind == "step":
            found.append((what, payload))
        result = payload + what.encode() if kind == "step" else expected_inputs(what[1], payload, found)
        payload = payload if mode == "detached" else result
    return payload


@given(items, st.randoms())
def test_every_step_runs_once_with_the_right_input_and_a_key_of_its_own(items, chance):
    name, hops = plan(["top", items], {})
    pending, ran, step_ids, run_ids, results = [], [], [], set(), {}

    def store(change):
        for one in (change, *change.children):
            run_ids.add(one.run.id)
            if one.status is Status.DONE:
                assert results.setdefault(one.run.id, one) is one
            else:
                pending.append(formats.read(Run, formats.write(one.run)))

    store(advance.begin(Start(name, hops, "me", 1e9), "id", b""))
    while pending:
        run = pending.pop(chance.randrange(len(pending)))
        ran.append((run.step, run.payload))
        step_ids.append(run.step_id)
        store(advance.succeed(run, run.payload + run.step.encode()))
    wanted = []
    assert results["id"].run.payload == expected_inputs(items, b"", wanted)
    assert sorted(ran) == sorted(wanted)
    assert len(set(step_ids)) == len(step_ids) == len(list(steps_of(hops)))
    assert results.keys() == run_ids


def test_the_caller_waits_for_sync_steps_only_until_the_first_async_one():
    inner = mop.Route("inner").step("x").step("y")
    route = (
        mop.Route("r")
        .step("a", "sync")
        .step("d", "detached")
        .route(inner, "sync")
        .step("b")
        .step("a", "sync")
    )
    hops = plan(route.definition(), {})[1]
    assert [(hop.id, hop.awaited) for hop in hops] == [
        ("a", True),
        ("d", False),
        ("inner/x", True),
        ("inner/y", True),
        ("b", False),
        ("a#2", False),
    ]


def test_delays_double_up_to_five_minutes_and_then_attempts_run_out():
    change, delays = advance.begin(Start(*plan("a", {}, {"a"}), "me", 1e9), "id", b""), []
    while (change := advance.fail(change.run, Patience(12, 1), "no", "")).status is Status.RUNNING:
        delays.append(change.delay)
    assert delays == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    change = advance.retry(change.run)
    for _ in range(99):
        change = advance.interrupt(change.run)
    assert (change.status, change.run.attempt) == (Status.RUNNING, 1)
    assert advance.interrupt(change.run).status is Status.FAILED


def test_format_1_is_read_as_it_was_written_and_a_newer_one_is_refused():
    stored = {
        "v": 1,
        "id": "r1",
        "route": "r",
        "hops": [{"id": "a#2", "step": "a"}],
        "payload": b"\x01\x05",
        "starter": "s",
        "attempt": 3,
    }
    run = formats.read(Run, msgpack.packb(stored))
    assert (run.step, run.attempt, run.deaths) == ("a", 3, 0)
    assert msgpack.unpackb(formats.write(run)) == stored
    with pytest.raises(formats.Unreadable, match="newer MOP"):
        formats.read(Run, msgpack.packb({"v": 3}))


def test_a_fork_of_format_1_is_read_as_it_was_written():
    fork = {"id": "d", "fork": [{"id": "d/x", "step": "x", "awaited": True}], "route": "inner"}
    stored = {
        "v": 1,
        "id": "r1",
        "route": "r",
        "hops": [{"id": "a", "step": "a"}, fork],
        "payload": b"",
        "starter": "s",
    }
    run = formats.read(Run, msgpack.packb(stored))
    assert run.hops == (StepHop("a", "a"), ForkHop("d", (StepHop("d/x", "x", True),), "inner"))
    assert msgpack.unpackb(formats.write(run)) == stored


def test_each_message_has_the_lowest_format_that_can_carry_what_is_left_of_it():
    route = mop.Route("r").step("a").split({"b": 1}).step("d", "detached").step("b")
    start = Start(*plan(route.definition(), {}), "me", 1e9)
    first = advance.begin(start, "id", b"")
    second = advance.succeed(first.run, None)
    third = advance.succeed(second.run, None)
    assert [change.run.v for change in (first, second, third, *third.children)] == [2, 1, 1, 1]
    assert all(formats.read(Run, formats.write(one.run)) == one.run for one in (first, second, third))
    resumable = advance.checkpoint(second.run, b"\x01\x05")
    assert (resumable.v, advance.succeed(resumable, None)) == (2, third)
    urgent = advance.succeed(advance.begin(start._replace(priority=1), "id", b"").run, None)
    assert [one.run.v for one in (urgent, *advance.succeed(urgent.run, None).children)] == [2, 2]


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ('a.steps = [{ route = "b" }]', "no route named 'b'"),
        ('a.steps = [{ route = "b" }]\nb.steps = [{ route = "a", mode = "detached" }]', "cycle: a -> b -> a"),
        (
            'a.steps = [{ step = "one", mode = "later" }]',
            "routes.a.steps[0].mode: must be sync, async or detached",
        ),
        ("a.steps = []", "needs a list of steps"),
        ('a.steps = ["one", "two"]', "no worker offers the step two"),
        ('a.steps = ["one"]\n[workers.twin]\ntarget = "app:W"', "offered by both w and twin"),
    ],
)
def test_mistakes_in_routes_stop_the_start_before_any_hook(app, routes, message):
    app.write(
        f'workers.w.target = "app:W"\n[routes]\n{routes}'.replace(
            "workers.w.target =", "[workers.w]\ntarget ="
        ),
        "class W(Traced):\n    @mop.step\n    def one(self, payload): pass",
    )
    checked = app.cli("check")
    assert (checked.returncode, message in checked.stderr) == (2, True)
    assert (app.launch().wait(), message in app.text, app.marks()) == (2, True, [])


def test_a_step_timeout_past_the_brokers_is_refused_with_the_way_to_raise_both(app):
    code = "class W(mop.Worker):\n    @mop.step(timeout='1h')\n    def one(self, payload): pass"
    result = app.write('name = "x"\nbroker.url = "amqp://127.0.0.1:1"\nworkers.w.target = "app:W"', code).cli(
        "check"
    )
    assert (result.returncode, "raise consumer_timeout in both" in result.stderr) == (2, True)

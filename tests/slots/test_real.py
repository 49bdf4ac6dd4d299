"""Calls that are sent ahead, with real processes. Which calls are unusual is drawn from a seed."""

import asyncio
from collections import Counter

import pytest
from support import until, until_reached
from support.ahead import CODE, CONFIG, begun, each_began_once, fates, places, thaw

import mop


async def behind_a_gate(app, submit):
    """Returns what `submit` does, once the replicas have been let go."""
    replicas = len(app.replicas("w"))
    holds = [asyncio.ensure_future(app.client.aio.call("w", "hold")) for _ in range(replicas)]
    await asyncio.to_thread(app.wait_for_marks, "hold", replicas)
    submitted = await submit()
    app.open("go")
    await asyncio.gather(*holds)
    return submitted


def start_runs(app, planned):
    return asyncio.run(
        behind_a_gate(app, lambda: app.client.aio.routes.start_many("r", list(enumerate(planned))))
    )


def call_all(app, planned, meanwhile=lambda calls: None):
    async def submit():
        calls = [
            asyncio.ensure_future(app.client.aio.call("w", "action", {"n": n, "fate": fate}))
            for n, fate in enumerate(planned)
        ]
        await asyncio.ensure_future(app.client.aio.status())  # it is served after them
        return calls

    async def main():
        calls = await behind_a_gate(app, submit)
        await asyncio.to_thread(meanwhile, calls)
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(main())


def publish_all(app, topic, planned):
    async def submit():
        for work in enumerate(planned):
            await app.client.aio.bus.publish(topic, work)

    asyncio.run(behind_a_gate(app, submit))


def outcomes(app, handles):
    def outcome(run):
        try:
            return app.client.routes.get(run.id).wait(30)
        except mop.RouteFailed as failure:
            return failure

    return list(map(outcome, handles))


def failed(results):
    assert all(result == n for n, result in enumerate(results) if not isinstance(result, mop.Error))
    return {n for n, result in enumerate(results) if isinstance(result, mop.Error)}


def some_were_sent_ahead(app):
    assert any(mark.get("behind") or mark.get("in_a_series") for mark in app.marks())


@pytest.mark.parametrize("seed", [1, 2])
def test_a_crash_an_exit_or_a_timeout_is_charged_to_its_own_run_alone(app, broker, seed):
    app.start(f"{broker}\n{CONFIG}replicas = {seed}\nwork_timeout = 2", CODE)
    planned = fates(seed, 1000, crash=5, exit=3, hang=1)
    results = outcomes(app, app.client.routes.start_many("r", list(enumerate(planned))))
    assert failed(results) == places(planned, "crash", "exit", "hang")
    assert "ran for longer than 2s" in results[planned.index("hang")].error
    each_began_once(app, planned)
    some_were_sent_ahead(app)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_only_the_action_that_kills_its_process_fails_and_none_runs_twice(app, seed):
    app.start(f"{CONFIG}replicas = {seed}", CODE)
    planned = fates(seed, 900, crash=6, exit=4)
    assert failed(call_all(app, planned)) == places(planned, "crash", "exit")
    each_began_once(app, planned)
    some_were_sent_ahead(app)


@pytest.mark.parametrize(("topic", "replicas"), [("work", 1), ("work", 2), ("for all", 2)])
def test_events_behind_a_crash_are_handled_once_and_in_order(app, topic, replicas):
    app.start(f"{CONFIG}replicas = {replicas}", CODE)
    planned, copies = fates(replicas, 800, crash=4, exit=3), replicas if topic == "for all" else 1
    publish_all(app, topic, planned)
    until_reached(800 * copies, lambda: len(begun(app)), "events")
    assert Counter(n for n, _ in begun(app)) == dict.fromkeys(range(800), copies)
    for pid in {pid for _, pid in begun(app)}:
        assert (seen := [n for n, by in begun(app) if by == pid]) == sorted(seen)
    if copies == replicas:
        some_were_sent_ahead(app)


def test_actions_do_not_wait_behind_one_whose_process_can_do_nothing(app):
    app.start(f"{CONFIG}replicas = 5", CODE)
    planned = fates(4, 900, freeze=4)

    def thaw_once_the_rest_have_ended(calls):
        until_reached(896, lambda: sum(call.done() for call in calls), "answers")
        thaw(app, 4)

    assert not failed(call_all(app, planned, thaw_once_the_rest_have_ended))
    each_began_once(app, planned)
    some_were_sent_ahead(app)


def test_steps_do_not_wait_behind_one_whose_process_can_do_nothing(app, broker):
    app.start(f"{broker}\n{CONFIG}replicas = 5", CODE)
    planned = fates(5, 1500, freeze=4)
    handles = start_runs(app, planned)
    quick = sorted(places(planned, "quick"))
    assert outcomes(app, [handles[n] for n in quick]) == quick
    assert app.status()["steps"]["step"]["running"] == 4
    thaw(app, 4)
    assert not failed(outcomes(app, handles))
    each_began_once(app, planned)
    some_were_sent_ahead(app)


def test_a_deadlock_is_seen_in_a_call_that_was_sent_ahead(app):
    app.start(CONFIG, CODE)
    planned = fates(6, 900, self=15)
    results = call_all(app, planned)
    assert failed(results) == places(planned, "self")
    assert all("raised Deadlock" in str(results[n]) for n in places(planned, "self"))


def test_max_cycles_is_exact(app):
    app.start(f"{CONFIG}max_cycles = 37", CODE)
    assert not failed(outcomes(app, app.client.routes.start_many("r", list(enumerate(["quick"] * 370)))))
    assert list(Counter(pid for _, pid in begun(app)).values()) == [37] * 10


def test_restarts_and_a_stop_amid_quick_steps_repeat_none(app, broker):
    app.start(f"{broker}\n{CONFIG}replicas = 2\nstop_timeout = 20", CODE)
    planned = ["quick"] * 8000
    start_runs(app, planned)
    app.client.restart("w")
    assert app.stop() == 0
    app.start()
    until_reached(len(planned), lambda: len({n for n, _ in begun(app)}), "steps")
    each_began_once(app, planned)


def test_a_crash_of_mop_repeats_at_most_64_steps_and_one_for_each_replica(app):
    app.start(f"{CONFIG}replicas = 6\nstop_timeout = 20", CODE)
    planned = ["quick"] * 6000
    start_runs(app, planned)
    until(lambda: len(begun(app)) > 1000)
    app.kill()
    app.start()
    until_reached(len(planned), lambda: len({n for n, _ in begun(app)}), "steps")
    assert app.stop() == 0
    assert len(begun(app)) - len(planned) <= 64 + 6


def test_cycles_checks_and_tasks_get_their_turns_amid_quick_steps(app):
    code = """
        class W(mop.Worker):
            interval = 0.01
            async def start(self): self.task = asyncio.create_task(self.tick())
            async def tick(self):
                while True: await asyncio.sleep(0.01); self.note("task")
            def note(self, what):
                if getattr(self, "steps", 0) > 100: mark(what)
            def do_work(self): self.note("cycle")
            def is_healthy(self): self.note("check"); return True
            @mop.step(backoff=0)
            def step(self, payload):
                self.steps = getattr(self, "steps", 0) + 1
                raise mop.Requeue
    """
    app.start(CONFIG, code, checks=0.2).client.routes.start_many("r", range(500))
    for what in ("task", "cycle", "check"):
        app.wait_for_marks(what, 3)

"""Workers together in the test's process, with their actions, events and runs."""

import contextlib
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ipc import calls, requests
from ipc.large import Value
from ipc.wire import Message
from mop.route_model import advance, ids, plan
from mop.route_model.cancellation import lineage
from mop.route_model.hops import Hops, steps_of
from mop.route_model.plan import Definitions
from mop.route_model.run import Change, Run, Status
from mop.testing import replies, stand_ins
from mop.testing.held import as_bytes
from mop.testing.hosted import Hosted, StartedRun, offers_of
from mop.testing.runs import Runs
from mop.testing.turns import Turns
from worker_runtime.errors import Deadlock, NotFound, RouteFailed, Timeout, Unavailable
from worker_runtime.route import CHILD_SEPARATOR
from worker_runtime.values import decode

MOST_TRIES = 1000
"""Of one step of one run."""
LONGEST_CHAIN = 1000
"""Of runs and events that each come from the one before."""

_log = logging.getLogger("mop.testing")


class Team:
    def __init__(self, workers: Sequence[Hosted], routes: Definitions, actions: stand_ins.StandIns) -> None:
        self._workers = {one.name: one for one in workers}
        self._routes, self._actions, self._offers = routes, actions, offers_of(workers)
        self._runs, self._turns = Runs(), Turns()
        self._state = self._turns.changed
        """Held for all that follows, and never during a call."""
        self._events: deque[tuple[Hosted, calls.Event, int]] = deque()
        self._in_a_step: dict[tuple[str, str], Run] = {}
        self._tries: Counter[tuple[str, str]] = Counter()
        self._links: dict[str, int] = {}
        """By the id that it was started with, each run's place in its chain."""
        self._link = 0
        self._asleep: list[str | None] = []
        self._endless = ""

    def run(self, request: requests.StartRuns) -> Value:
        """Carry out one run, and then all that it has set going."""
        run_id = request.runs[0][0]
        self._start(None, request)
        while self._deliver_an_event() or self._run_a_step(None, lambda run: True):
            self._refuse_the_endless()
        for other, change in self._runs.latest.items():
            if change.status is Status.FAILED and other != run_id:
                _log.error("%s", _failure(change))
        return self._await(None, requests.AwaitRun(run_id, True, 0)) or b""

    def serve(self, worker: Hosted, request: Message) -> Any:
        match request:
            case requests.Publish(topic, value):
                for one in self._workers.values():
                    if methods := one.handlers(topic):
                        self._events.append((one, calls.Event(topic, value, methods), self._next_link()))
                return None
            case requests.CallAction() | requests.CallEach():
                return self._call(worker, request)
            case requests.SaveCheckpoint(run_id, step_id, value):
                with self._state:
                    if run := self._in_a_step.get((run_id, step_id)):
                        self._in_a_step[run_id, step_id] = advance.checkpoint(run, as_bytes(value))
                return run is None  # its attempt is over, so nothing more counts
            case requests.StartRuns():
                return self._start(worker, request)
            case requests.AwaitRun():
                return self._await(worker.name, request)
            case requests.GetRun(run_id):
                return {"id": run_id, "status": self._latest(run_id).status.value}
            case requests.GetResults():
                return []  # so that each is waited for
        raise Unavailable("run_route has no supervisor; use mop.testing.running")

    # Actions and events

    def _call(self, caller: Hosted, request: requests.CallAction | requests.CallEach) -> Any:
        name = f"{request.worker}.{request.action}"
        if stand_in := self._actions.get(name):
            return stand_ins.answer(stand_in, request)
        if (worker := self._workers.get(request.worker)) is None:
            raise NotFound(
                f"there is no worker named {request.worker!r}; there are: {', '.join(self._workers)}."
                f' Add it to workers, or pass actions={{"{name}": function}}'
            )
        manner = worker.action(request.action).manner
        if not worker.is_serving:
            raise Unavailable(f"{worker.name} {worker.why_not_serving}")

        def perform(arguments: Value, form: str | None) -> Value:
            action = calls.Action(request.action, arguments, request.deadline, form)
            return replies.result_of_action(name, worker.call("action", manner, [action])[0][0])

        with contextlib.ExitStack() as turn:
            with self._state:
                if self._turns.waits_on(worker.name, caller.name):
                    raise Deadlock(f"{name} can never run: its one replica is waiting on this caller")
                turn.enter_context(self._turns.of(worker.name, caller.name))
            return stand_ins.answer_by(perform, request)

    def _deliver_an_event(self) -> bool:
        if not self._events:
            return False
        worker, event, self._link = self._events.popleft()
        with self._turns.of(worker.name, None), worker.as_the_process():
            began, failed = time.monotonic(), type(worker.perform(event)) is calls.Failed
            worker.history.count("event", time.time(), time.monotonic() - began, failed, 1)
        return True

    # Runs

    def plan(self, route: Any) -> tuple[str, Hops]:
        try:
            name, hops = plan.plan(route, self._routes, self._offers)
        except NotFound as error:
            steps = ", ".join(self._offers) or "none"
            hint = "" if self._routes else '; for the routes of a file, pass config="mop.toml"'
            raise NotFound(f"{error}; and the steps: {steps}{hint}") from None
        if missing := next((step for step in steps_of(hops) if step not in self._offers), None):
            raise NotFound(f"no worker offers the step {missing}; add its worker to workers")
        return name, hops

    def _start(self, starter: Hosted | None, request: requests.StartRuns) -> tuple[bool, list[str]]:
        name, hops = self.plan(request.route)
        start = advance.Start(name, hops, "test", time.time(), request.priority)
        with self._state:
            known = [run_id for run_id, _ in request.runs if run_id in self._runs.latest]
            for run_id in known:
                if refusal := ids.refusal(run_id, self._runs.latest[run_id].run.route, name):
                    raise refusal
            for run_id, payload in request.runs:
                if run_id not in self._runs.latest:
                    self._links[run_id] = self._next_link()
                    self._runs.store(advance.begin(start, run_id, as_bytes(payload)))
                    if starter:
                        starter.started.append(StartedRun(name, decode(payload), run_id))
        return not request.not_before and any(hop.awaited for hop in hops), known

    def _await(self, waiter: str | None, request: requests.AwaitRun) -> Value | None:
        """The waiter runs that run's steps itself. Any other might need the waiter, and fail for it."""
        run_id, to_the_end, _ = request
        while True:
            with self._state:
                run, status, *_ = change = self._latest(run_id)
            if status is Status.DONE or not (to_the_end or run.holds_its_caller):
                return run.payload if to_the_end else None
            if status is Status.FAILED:
                raise _failure(change)
            self._refuse_the_endless()
            self._run_a_step(waiter, lambda run: run_id in lineage(run.id), partial(self._sleep, change))

    def _sleep(self, awaited: Change, waiter: str | None) -> None:
        """None of the run's steps can begin, but another thread may be in one."""
        if self._runs.latest[awaited.run.id] is not awaited:
            return
        sleepers = [*self._asleep, waiter]
        if all(any(self._turns.waits_on(one, it) for it in sleepers) for one in self._turns.busy):
            raise Deadlock(
                f"run {awaited.run.id} is stored, but cannot be waited for: each worker has one replica here,"
                " and the one that could run its step is waiting on this caller or has not started"
            )
        self._asleep.append(waiter)
        try:
            self._state.wait()
        finally:
            self._asleep.remove(waiter)

    def _run_a_step(
        self,
        waiter: str | None,
        is_wanted: Callable[[Run], bool],
        if_none: Callable[[str | None], None] = lambda waiter: None,
    ) -> bool:
        def most(step: str) -> int:
            offer = self._offers[step]
            if not self._workers[offer.worker].is_serving or self._turns.waits_on(offer.worker, waiter):
                return 0
            return offer.manner.batch or 1

        with contextlib.ExitStack() as turn:
            with self._state:
                if not (runs := self._runs.take(most, is_wanted)):
                    if_none(waiter)
                    return False
                worker = self._workers[self._offers[runs[0].step].worker]
                turn.enter_context(self._turns.of(worker.name, waiter))
                turn.enter_context(self._as_the_link_of(runs))
                self._in_a_step |= {(run.id, run.step_id): run for run in runs}
            if waiter is None:
                turn.enter_context(worker.as_the_process())
            self._attempt(worker, runs)
        return True

    def _attempt(self, worker: Hosted, runs: list[Run]) -> None:
        step, patience = worker.step(runs[0].step), self._offers[runs[0].step].patience
        members = [
            calls.Step(step.method, run.payload, run.id, run.route, run.step_id, run.attempt, run.resume)
            for run in runs
        ]
        answers, in_doubt = worker.call("step", step.manner, members)
        with self._state:
            for member, reply in zip(members, answers, strict=True):
                run = self._in_a_step.pop(key := (member.run_id, member.step_id))
                change = replies.change_after(run, reply, patience, in_doubt=in_doubt)
                self._tries[key] += 1
                if change.status is not Status.RUNNING or change.run.hops is not run.hops:
                    del self._tries[key]
                elif self._tries[key] >= MOST_TRIES:
                    self._endless = (
                        f"run {run.id} is still at step {run.step_id} after {MOST_TRIES:,} tries; "
                        f"the last ended with {replies.as_failure(reply).error}"
                    )
                self._runs.store(change)

    def _latest(self, run_id: str) -> Change:
        if run_id not in self._runs.latest:
            raise NotFound(f"this test knows no run {run_id!r}")
        return self._runs.latest[run_id]

    # What would go on for ever

    @contextlib.contextmanager
    def _as_the_link_of(self, runs: list[Run]) -> Iterator[None]:
        outer = self._link
        self._link = max(self._links[run.id.partition(CHILD_SEPARATOR)[0]] for run in runs)
        try:
            yield
        finally:
            self._link = outer

    def _next_link(self) -> int:
        if self._link >= LONGEST_CHAIN:
            self._endless = (
                f"the runs and events do not end: {LONGEST_CHAIN:,} in a row have each led to another"
            )
        return self._link + 1

    def _refuse_the_endless(self) -> None:
        """It is noted and raised apart, so that no step's own handler can swallow it for good."""
        if self._endless:
            raise Timeout(self._endless)


def _failure(change: Change) -> RouteFailed:
    return RouteFailed(change.run.id, change.run.step_id, change.error, change.traceback)

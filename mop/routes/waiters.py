"""Callers that are waiting for runs."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ipc import requests
from mop.core.replica import Replica
from mop.engines.engine import Record, RunChanged
from mop.logs.secrets import Secrets
from mop.route_model.hops import BranchHop, Hops, needs_of
from mop.route_model.run import Change, Status
from mop.server.server import Caller
from mop.services.deadlocks import Beside, Deadlocks
from mop.state.large_values import LargeValues
from worker_runtime.errors import Cancelled, Deadlock, Error, NotFound, RouteFailed, Unavailable

MAX_WAITERS = 10_000


def unknown_run(run_id: str) -> NotFound:
    return NotFound(f"this instance knows no run {run_id!r}; finished runs are kept for [broker] retention")


@dataclass(eq=False)
class Waiter:
    request: requests.AwaitRun
    caller: Caller
    hops: Hops = ()

    @property
    def present(self) -> bool:
        return self.caller.waiting and self.request.deadline > time.monotonic()

    def needs_ahead(self) -> Iterator[frozenset[str]]:
        return needs_of(tuple(hop for hop in self.hops if hop.awaited or self.request.to_the_end))

    def open_choices(self) -> set[str]:
        return {hop.id for hop in self.hops if isinstance(hop, BranchHop)}


class Waiters:
    """`sole_servers` gives the replicas that alone can run a step, or None if others might."""

    def __init__(
        self,
        deadlocks: Deadlocks,
        secrets: Secrets,
        large_values: LargeValues,
        sole_servers: Callable[[str], list[Replica] | None],
    ) -> None:
        self._large_values = large_values
        self._deadlocks, self._secrets, self._sole_servers = deadlocks, secrets, sole_servers
        # Not plain dicts, which take ever longer to find their first entry as entries leave.
        self._by_run: OrderedDict[str, OrderedDict[Waiter, None]] = OrderedDict()
        self._count = 0
        self._stopped_steps: set[str] = set()
        self._unchecked: dict[str, set[Waiter]] = {}
        """By run, the waiters that have not been compared with the stopped steps since either changed."""

    def __contains__(self, run_id: object) -> bool:
        """Drops the absent waiters that it meets, so that none is passed over twice."""
        while isinstance(run_id, str) and (waiters := self._by_run.get(run_id)):
            if (first := next(iter(waiters))).present:
                return True
            self._remove(first)
        return False

    def __bool__(self) -> bool:
        while self._by_run:
            if next(iter(self._by_run)) in self:
                return True
        return False

    def run_ids(self) -> list[str]:
        return list(self._by_run)

    def add(self, request: requests.AwaitRun, caller: Caller) -> Waiter:
        if self._count >= MAX_WAITERS:
            raise Unavailable(f"{MAX_WAITERS:,} callers are already waiting for runs")
        waiter = Waiter(request, caller)
        self._by_run.setdefault(request.run_id, OrderedDict())[waiter] = None
        self._count += 1
        return waiter

    def found(self, waiter: Waiter, record: Record | None) -> None:
        """The engine's answer to where the run stood when the waiter came."""
        run_id = waiter.request.run_id
        if record is None:
            self.refuse(waiter, unknown_run(run_id))
        elif waiter.caller.waiting:
            self._tell(waiter, record.change)
        if waiter.caller.waiting and record:
            waiter.hops = waiter.hops if record.step_known else ()

    def can_end(self, waiter: Waiter) -> bool:
        return self._deadlocks.begin(waiter.caller, waiter.request.deadline, partial(self._needs, waiter))

    def refuse_if_stuck(self, waiter: Waiter) -> None:
        if waiter.caller.waiting and not self.can_end(waiter):
            stuck = "every replica that could run a step of it is waiting on this caller"
            self.refuse(
                waiter, Deadlock(f"run {waiter.request.run_id} is stored, but cannot be waited for: {stuck}")
            )

    def changed(self, event: RunChanged) -> None:
        change = event.change
        for waiter in [*self._by_run.get(change.run.id, ())]:
            choices = waiter.open_choices()
            self._tell(waiter, change)
            if choices and change.status is Status.RUNNING and choices - waiter.open_choices():
                self.refuse_if_stuck(waiter)  # only now is it known which steps the run needs

    def refuse(self, waiter: Waiter, error: Error) -> None:
        if self._remove(waiter):
            waiter.caller.refuse(error)

    def refuse_stranded(self, stopped_steps: set[str], in_hand: set[str]) -> None:
        """MOP is stopping, and nobody is left to run `stopped_steps`. Looks only at what has changed."""
        if not stopped_steps <= self._stopped_steps:
            self._unchecked = {run_id: set(waiters) for run_id, waiters in self._by_run.items()}
        self._stopped_steps = stopped_steps
        unchecked, self._unchecked = self._unchecked, {}
        for run_id, waiters in unchecked.items():
            if run_id in in_hand:
                self._unchecked[run_id] = waiters
                continue
            for waiter in waiters:
                if steps := next((need for need in waiter.needs_ahead() if need <= stopped_steps), None):
                    why = f"the worker of the step {min(steps)} has stopped; run {run_id} stays stored"
                    self.refuse(waiter, Unavailable(why))

    def drop_expired(self) -> None:
        for waiter in self._all():
            if not waiter.present:
                self._remove(waiter)

    def _all(self) -> list[Waiter]:
        return [waiter for waiters in self._by_run.values() for waiter in waiters]

    def _needs(self, waiter: Waiter) -> list[list[Replica]]:
        return [servers for servers in map(self._sole_servers_of_any, waiter.needs_ahead()) if servers]

    def _sole_servers_of_any(self, steps: frozenset[str]) -> list[Replica] | None:
        by_step = list(map(self._sole_servers, steps))
        if not all(by_step):
            return None
        replicas = list(dict.fromkeys(replica for servers in by_step for replica in servers or ()))
        return Beside(replicas) if any(isinstance(servers, Beside) for servers in by_step) else replicas

    def _tell(self, waiter: Waiter, change: Change) -> None:
        run, to_the_end = change.run, waiter.request.to_the_end
        waiter.hops = run.hops
        if change.status is Status.CANCELLED:
            self.refuse(waiter, Cancelled(f"run {run.id} was cancelled"))
        elif change.status is Status.DONE or not (to_the_end or run.holds_its_caller):
            if self._remove(waiter):
                caller = waiter.caller
                self._large_values.resolve(run.payload if to_the_end else None, caller.answer, caller.refuse)
        elif change.status is Status.FAILED:
            error, traceback = self._secrets.mask(change.error), self._secrets.mask(change.traceback)
            self.refuse(waiter, RouteFailed(run.id, run.step_id, error, traceback))
        elif self._stopped_steps:
            self._unchecked.setdefault(run.id, set()).add(waiter)

    def _remove(self, waiter: Waiter) -> bool:
        waiters = self._by_run.get(waiter.request.run_id)
        if not waiters or waiter not in waiters:
            return False
        del waiters[waiter]
        self._count -= 1
        if not waiters:
            del self._by_run[waiter.request.run_id]
        return True

"""Cycles that someone asked for, outside the schedule."""

from collections import defaultdict, deque
from collections.abc import Callable

from ipc import calls, requests
from mop.core.group import Group
from mop.replicas.driver import Driver
from mop.replicas.jobs import Job, Loss, Pause
from mop.replicas.supervisor import Supervisor
from mop.schedules.cycles import CycleJob, Cycles
from mop.server.server import LATER, Caller, ServiceServer
from mop.services.deadlocks import Deadlocks
from worker_runtime.errors import CutShort, Invalid, RemoteError, Unavailable

MAX_WAITING_TRIGGERS = 100


class _TriggeredCycle(CycleJob):
    is_triggered = True

    def __init__(self, cycles: Cycles, driver: Driver, caller: Caller, mask: Callable[[str], str]) -> None:
        super().__init__(cycles, driver)
        self._caller, self._mask = caller, mask

    def answered(self, reply: calls.Done | calls.Failed) -> None:
        super().answered(reply)
        if isinstance(reply, calls.Failed) and reply.program_status:
            self._fail(f"the cycle failed: {self._driver.history.last_error}", reply.traceback)
        elif isinstance(reply, calls.Failed):
            self._fail(f"the cycle raised {reply.error}", reply.traceback)
        elif self._caller.waiting:
            self._caller.answer()

    def lost(self, loss: Loss) -> None:
        super().lost(loss)
        self._fail(f"the cycle was cut short: {loss.detail}", loss.stack, CutShort)

    def _fail(self, why: str, traceback: str, kind: type[RemoteError] = RemoteError) -> None:
        if self._caller.waiting:
            self._caller.refuse(kind(self._mask(why), self._mask(traceback)))


class Triggers:
    def __init__(
        self,
        server: ServiceServer,
        supervisor: Supervisor,
        cycles: Cycles,
        deadlocks: Deadlocks,
        run_again: Callable[[str, Caller | None], object],
    ) -> None:
        self._run_again = run_again
        self._supervisor, self._cycles, self._deadlocks = supervisor, cycles, deadlocks
        self._waiting: defaultdict[str, deque[Caller]] = defaultdict(deque)
        server.handle(requests.Trigger, self._trigger)
        supervisor.on_change.append(self._refuse_hopeless)

    def take(self, driver: Driver, ahead: bool) -> Job | Pause | None:
        waiting = self._waiting.get(driver.name)
        if not waiting or self._supervisor.application.draining:
            return None
        if ahead:
            return Pause()
        return _TriggeredCycle(self._cycles, driver, waiting.popleft(), self._supervisor.journal.secrets.mask)

    def has_work(self, group: Group) -> bool:
        return bool(self._waiting.get(group.name))

    def _trigger(self, request: requests.Trigger, caller: Caller) -> object:
        worker, group = request.worker, self._supervisor.group(request.worker)
        if group.policy.is_job:
            return self._run_again(worker, caller if request.wait else None)
        if not self._can_run(worker) or not group.described:
            raise Unavailable(f"{worker} is not running")
        if not self._supervisor.descriptions[worker].has_do_work:
            raise Invalid(f"{worker} has no do_work to run")
        if not group.policy.enabled:
            raise Invalid(f"{worker} is disabled; for cycles on request only, use passive = true")
        if len(self._waiting[worker]) >= MAX_WAITING_TRIGGERS:
            raise Unavailable(f"{MAX_WAITING_TRIGGERS} cycles of {worker} are waiting already")
        self._waiting[worker].append(caller)
        self._supervisor.wake(worker)
        return LATER if request.wait else None

    def _can_run(self, worker: str) -> bool:
        return bool(self._deadlocks.servers_of(worker)) and not self._supervisor.application.draining

    def _refuse_hopeless(self) -> None:
        for worker in [worker for worker in self._waiting if not self._can_run(worker)]:
            for caller in self._waiting.pop(worker):
                if caller.waiting:
                    caller.refuse(Unavailable(f"{worker} stopped before the cycle could begin"))

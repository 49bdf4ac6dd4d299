"""The monitoring round: every `health.interval`, ask each replica, and judge those that stayed silent."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from mop.core.calls import Call
from mop.events.workers import WorkerCallOverdue
from mop.replicas.driver import Driver
from mop.replicas.supervisor import Supervisor
from worker_runtime.units import format_duration


def overdue_call(driver: Driver, now: float) -> Call | None:
    call = driver.replica.call if driver.job else driver.replica.event
    limit = driver.replica.policy.busy_timeout
    return call if call and 0 < limit < now - call.began else None


class Monitor:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._loop = supervisor, supervisor.loop
        self._interval = supervisor.config.health.interval
        self.each_round: list[Callable[[], None]] = [
            supervisor.forget_removed,
            supervisor.factory.oom_kills.each_round,
        ]
        self.once_answered: Callable[[], None] = lambda: None
        """Called in mid-round, which costs an idle MOP no wake-up of its own."""
        self._flagged: WeakKeyDictionary[Driver, Call] = WeakKeyDictionary()
        self._round_timer = self._loop.timer(self._round)
        self._half_timer = self._loop.timer(self._half_round)
        self._round_timer.after(self._interval)

    def _round(self) -> None:
        self._round_timer.after(self._interval)
        self._half_timer.after(self._interval / 2)
        succeeded = False
        try:
            self._supervisor.carry_out_effects()  # one that started in this turn is not measured yet
            for driver in self._supervisor.drivers():
                self._check(driver)
            for task in self.each_round:
                task()
            succeeded = True
        finally:
            self._supervisor.application.monitored(succeeded)

    def _check(self, driver: Driver) -> None:
        replica, now = driver.replica, self._loop.now
        pid = driver.process and driver.process.pid
        if not pid:
            return
        driver.usage.sample_cpu(driver.pid, now)
        if driver.process and driver.process.looks.may_have_paused_it() and replica.health.silent_since:
            return
        computing = replica.health.silent_since is not None and driver.usage.computed_since_watched(pid)
        memory = driver.memory_to_watch()
        replica.health_round(now, computing=computing, memory=memory if memory > driver.memory_excused else 0)
        call = overdue_call(driver, now)
        if call and self._flagged.get(driver) is not call:
            self._flagged[driver] = call
            age = format_duration(now - call.began)
            self._supervisor.events.emit(WorkerCallOverdue(driver.origin, call.title, age))

    def _half_round(self) -> None:
        # However late this comes, those whom it asks must have time to answer.
        self._round_timer.set(max(self._round_timer.due or 0.0, self._loop.now + self._interval / 4))
        for replica in self._supervisor.application.replicas():
            if replica.health.silent_since is not None:
                driver = self._supervisor.driver(replica)
                replica.half_round()
                if driver.process and driver.process.pid:
                    driver.usage.watch_threads(driver.process.pid)
        self.once_answered()

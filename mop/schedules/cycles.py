"""Cycles as a source of work: by interval, by `mop.AGAIN`, or by a claimed cron slot."""

import time
from functools import partial

from ipc import calls, requests
from mop.core.calls import Kind
from mop.core.effects import Reason
from mop.core.group import Group
from mop.core.replica import Phase
from mop.events.history import CycleEnded
from mop.events.origin import Origin
from mop.events.workers import CronSlotInterrupted, WorkerFailing
from mop.replicas.driver import Driver
from mop.replicas.history import FAILING_AFTER
from mop.replicas.jobs import Job, Loss, Pause
from mop.replicas.reports import with_last_line
from mop.replicas.supervisor import Supervisor
from mop.schedules.arbiter import Arbiter
from mop.schedules.job_outcomes import JobOutcomes
from mop.schedules.worker_timetable import WorkerTimetable
from mop.state import slots
from mop.state.database import Database

_WORK = calls.Work()
_NO_LINES: tuple[str, ...] = ()


class CycleJob(Job):
    __slots__ = ("_cycles", "_driver", "_slot")
    counted_as = "cycle"
    is_triggered = False

    def __init__(self, cycles: "Cycles", driver: Driver, slot: int | None = None) -> None:
        super().__init__("do_work", driver.replica.cycle_timeout, Kind.CYCLE)
        self.request, self._cycles, self._driver, self._slot = _WORK, cycles, driver, slot

    def answered(self, reply: calls.Done | calls.Failed) -> None:
        self._cycles.ended(self._driver, self._slot, reply, self.is_triggered)

    def lost(self, loss: Loss) -> None:
        self._cycles.lost(self._driver, self._slot, loss, self.is_triggered, self.began)


class Cycles:
    def __init__(self, supervisor: Supervisor, database: Database, arbiter: Arbiter | None) -> None:
        self._supervisor, self._database, self._arbiter = supervisor, database, arbiter
        self._timetables: dict[str, WorkerTimetable] = {}
        self._emit, self._jobs = supervisor.events.emit, JobOutcomes(supervisor)
        supervisor.on_described.append(self._follow_schedule)
        supervisor.on_reconfigured.append(self._forget_removed)
        database.submit(slots.take_interrupted, self._report_earlier_run, lambda error: None)

    def take(self, driver: Driver, ahead: bool) -> Job | Pause | None:
        replica, slot = driver.replica, None
        if not replica.cycle_due(self._supervisor.loop.now):
            timetable = self._timetables.get(driver.name)
            if timetable is None or not replica.may_cycle:
                return None
            if ahead:
                return Pause() if timetable.wants_a_replica else None
            if (slot := timetable.take()) is None:
                return None
        return Pause() if ahead else CycleJob(self, driver, slot)

    def has_work(self, group: Group) -> bool:
        return group.name in self._timetables and self._timetables[group.name].wants_a_replica

    def next_run(self, driver: Driver) -> float | None:
        """On the wall clock."""
        if not driver.replica.may_cycle or not driver.replica.wanted:
            return None
        if timetable := self._timetables.get(driver.name):
            return timetable.next_run
        due = driver.replica.next_cycle
        return None if due is None else time.time() + max(0, due - self._supervisor.loop.now)

    def count_events(self, report: requests.CountEvents) -> None:
        """An EventWorker's events are its cycles."""
        for driver in self._supervisor.drivers(report.worker)[report.replica :][:1]:
            was_failing = driver.history.failing
            driver.history.count_events(time.time(), report)
            times = self._supervisor.call_times[driver.name].of("cycle", "process_event")
            times.add_several(report.seconds, report.events)
            driver.replica.count_cycles(self._supervisor.loop.now, report.events)
            if report.errors:
                self._emit(
                    CycleEnded(driver.origin, None, False, "failed", report.last_error, report.last_traceback)
                )
            if not was_failing:
                self._flag_if_failing(driver)

    def _flag_if_failing(self, driver: Driver) -> None:
        if driver.history.failing and driver.process:
            driver.process.catch_up()
            last_error = driver.history.last_error or ""
            self._emit(WorkerFailing(driver.origin, FAILING_AFTER, last_error))

    def review(self) -> None:
        """The wall clock may have jumped."""
        for timetable in self._timetables.values():
            timetable.review()

    def close(self) -> None:
        for timetable in self._timetables.values():
            timetable.close()

    def _forget_removed(self) -> None:
        for name in self._timetables.keys() - self._supervisor.config.workers.keys():
            self._timetables.pop(name).close()

    def _follow_schedule(self, group: Group, description: calls.Description) -> None:
        cron, old = group.policy.cron if group.policy.scheduled else None, self._timetables.get(group.name)
        if old and old.cron != cron:
            self._timetables.pop(group.name).close()
        if cron and group.name not in self._timetables:
            self._timetables[group.name] = WorkerTimetable(
                self._supervisor, self._database, self._arbiter, group, cron
            )

    def ended(
        self, driver: Driver, slot: int | None, reply: calls.Done | calls.Failed, is_triggered: bool
    ) -> None:
        error, status, lines = None, 0, _NO_LINES
        if isinstance(reply, calls.Failed):
            error, driver.history.last_traceback = reply.error, reply.traceback
            status = reply.program_status or 1
        if driver.process and self._supervisor.config.workers[driver.name].runs_program_each_cycle:
            lines = driver.report.program_ended(driver.process, error)
            error = error and with_last_line(error, lines)
        driver.history.count_cycle(time.time(), reply.seconds, error)
        driver.replica.cycle_ended(
            self._supervisor.loop.now, isinstance(reply, calls.Done) and reply.again, error, status
        )
        if driver.replica.group.policy.once:
            self._job_worked(driver, reply.seconds, driver.history.last_traceback if error else "", lines)
        elif isinstance(reply, calls.Failed):
            stack, seconds = reply.traceback, reply.seconds
            self._emit(CycleEnded(driver.origin, slot, False, "failed", error or "", stack, seconds, lines))
        elif slot is not None or is_triggered:
            self._emit(CycleEnded(driver.origin, slot, False, "succeeded", seconds=reply.seconds))
        if driver.history.errors_in_a_row == FAILING_AFTER:
            self._flag_if_failing(driver)
        self._release(driver, slot)

    def lost(self, driver: Driver, slot: int | None, loss: Loss, is_triggered: bool, began: float) -> None:
        seconds = self._supervisor.loop.now - began
        if driver.replica.policy.once:
            self._job_worked(driver, seconds, loss.stack)
        elif slot is not None or is_triggered:
            cause = driver.replica.cause
            by_request = loss.requested and (cause is None or cause.reason is Reason.REQUESTED)
            self._interrupted(driver.origin, slot, loss._replace(requested=by_request), seconds)
        self._release(driver, slot)

    def _job_worked(self, driver: Driver, seconds: float, stack: str, lines: tuple[str, ...] = ()) -> None:
        self._jobs.worked(driver.origin, seconds, stack, lines)
        if driver.replica.phase is Phase.STOPPING and not driver.replica.ending:
            self._jobs.end(driver.origin, "interrupted", "it was stopped before its end")

    def _interrupted(
        self, origin: Origin, slot: int | None, loss: Loss, seconds: float | None = None
    ) -> None:
        if slot is not None:
            self._emit(
                CronSlotInterrupted(origin, self._supervisor.journal.timestamp(slot, "seconds"), loss.detail)
            )
        detail, stack, by_request = loss.detail, loss.stack, loss.requested
        self._emit(CycleEnded(origin, slot, False, "interrupted", detail, stack, seconds, (), by_request))

    def _release(self, driver: Driver, slot: int | None) -> None:
        if slot is not None:
            finish = partial(slots.finish, worker=driver.name, slot=slot)
            self._database.submit(finish, lambda _: None, lambda error: None)

    def _report_earlier_run(self, interrupted: list[tuple[str, int]]) -> None:
        for worker, slot in interrupted:
            self._interrupted(Origin(worker), slot, Loss("MOP itself ended", requested=False))

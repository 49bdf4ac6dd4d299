"""Problems of replicas: unwell, overdue, a failed job, and failed cycles that no cron governs."""

from collections.abc import Iterator
from functools import lru_cache
from weakref import WeakKeyDictionary

from ipc.status import CodeLine, Problem
from mop.core.calls import Call
from mop.core.replica import Phase
from mop.events.origin import Origin
from mop.events.workers import ProcessEnding, WorkerReplacing
from mop.loop.tasks import Task
from mop.problems.ledger import GRACE, Finding
from mop.processes.process import WorkerProcess
from mop.replicas.driver import Driver
from mop.replicas.history import FAILING_AFTER
from mop.replicas.monitor import overdue_call
from mop.replicas.reports import with_last_line
from mop.replicas.supervisor import Supervisor
from worker_runtime.units import format_duration


def trouble(driver: Driver, now: float, threshold: int) -> str | None:
    """The most pressing thing that is wrong with a replica, in a line."""
    if driver.replica.ending or not driver.replica.wanted:
        return _illness(driver, now, threshold)
    return _illness(driver, now, threshold) or _delay(driver, now) or _failing_streak(driver)


def _illness(driver: Driver, now: float, threshold: int) -> str | None:
    replica = driver.replica
    if replica.ending:
        return replica.ending.detail if replica.ending.status else None
    if replica.cause and not replica.cause.planned:
        return replica.cause.detail
    if replica.phase is Phase.RUNNING and replica.health.failures:
        return f"failed {replica.health.failures} of {threshold} checks: {replica.health.detail}"
    if replica.crash_looping(now) and replica.wanted:
        return f"crash-looping: {replica.last_own_failure}"
    if replica.losses.of_cycles and replica.wanted:
        return f"no cycle has ended since the last was lost: {replica.losses.of_cycles}"
    return None


def _delay(driver: Driver, now: float) -> str | None:
    call = overdue_call(driver, now)
    return f"{call.title} has been running for {format_duration(now - call.began)}" if call else None


def _failing_streak(driver: Driver) -> str | None:
    history = driver.history
    return f"its last {FAILING_AFTER} cycles failed: {history.last_error}" if history.failing else None


class ReplicaWatch:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._fell_at: WeakKeyDictionary[Driver, CodeLine | None] = WeakKeyDictionary()
        self._stuck_at: WeakKeyDictionary[Driver, tuple[Call, CodeLine | None]] = WeakKeyDictionary()
        self._line_in = lru_cache(100)(supervisor.line_in)  # each review asks again
        supervisor.events.subscribe(ProcessEnding, self._on_ending)

    def findings(self, now: float) -> Iterator[Finding]:
        for driver in self._supervisor.drivers():
            replica = driver.replica
            has_suffered = (
                replica.ending or replica.cause or replica.last_own_failure or replica.losses.of_cycles
            )
            is_failing = replica.health.failures or driver.history.errors_in_a_row
            if (has_suffered or is_failing or replica.calls or replica.event) and replica.in_service:
                yield from self._of(driver, now)

    def stands(self, problem: Problem) -> bool:
        """A job or a cycle has failed until it succeeds, also while it is being tried again."""
        driver = self._driver(Origin(problem["worker"] or "", problem["replica"]))
        if not (driver and driver.replica.wanted):
            return False
        policy = driver.replica.policy
        if problem["kind"] == "job_failed":
            return policy.is_job
        has_yet_to_run = policy.scheduled and not policy.cron and not driver.history.calls["cycle"].count
        return problem["kind"] == "cycle_failed" and has_yet_to_run

    def _of(self, driver: Driver, now: float) -> Iterator[Finding]:
        replica, history = driver.replica, driver.history
        illness = _illness(driver, now, self._supervisor.config.health.threshold)

        def finding(kind: str, text: str, line: CodeLine | None, grace: float = 0.0) -> Finding:
            return Finding(
                kind, f"{driver.origin}: {text}", driver.name, replica.index, line=line, grace=grace
            )

        if illness:
            line = self._fell_at.get(driver)
            if replica.ending and replica.policy.is_job:
                yield finding("job_failed", f"the job failed: {illness}", line)
            elif replica.ending:
                yield finding("unwell", self._quoting(driver, f"it failed, and stays down: {illness}"), line)
            elif replica.crash_looping(now):
                yield finding(
                    "unwell", self._quoting(driver, f"crash-looping: {replica.last_own_failure}"), line
                )
            elif replica.phase is Phase.RUNNING and replica.health.failures:
                yield finding("unwell", illness, self._line_in(history.check_traceback, driver.name))
            else:  # one death, after which it may be back in a moment
                yield finding("unwell", illness, line, 0.0 if replica.losses.of_cycles else GRACE)
        if not replica.wanted:
            return
        if delay := _delay(driver, now):
            yield finding("overdue", delay, self._where_stuck(driver, now))
        policy, error = replica.policy, history.last_error or ""
        if not history.errors_in_a_row or policy.is_job or (policy.cron and policy.scheduled):
            return
        kind = "unwell" if error.startswith("SystemExit") else "cycle_failed"  # it may become a crash loop
        if kind == "unwell" and illness:
            return
        line = self._line_in(history.last_traceback, driver.name)
        if streak := _failing_streak(driver):
            yield finding(kind, streak, line)
        elif policy.scheduled and not policy.pulls_events:
            grace = GRACE if policy.interval < GRACE else 0.0  # the next cycle will soon tell
            yield finding(kind, f"its latest cycle failed: {error}", line, grace)

    def _quoting(self, driver: Driver, text: str) -> str:
        """With the last words of a program that should have run on."""
        worker, restarts = self._supervisor.config.workers.get(driver.name), driver.history.restarts
        if worker and worker.keeps_a_program_running and restarts:
            return with_last_line(text, restarts[-1].last_lines)
        return text

    def _where_stuck(self, driver: Driver, now: float) -> CodeLine | None:
        """It is asked once for each call, and the answer is in time for a later review."""
        call, known = overdue_call(driver, now), self._stuck_at.get(driver)
        if known and known[0] is call:
            return known[1]
        if call and driver.process and driver.process.pid:
            self._stuck_at[driver] = call, None
            Task(self._supervisor.loop, self._look(driver, driver.process, call))
        return None

    async def _look(self, driver: Driver, process: WorkerProcess, call: Call) -> None:
        stacks = (await process.looks.take("stacks")).decode()
        self._stuck_at[driver] = call, self._supervisor.line_in(stacks, driver.name)

    def _on_ending(self, event: ProcessEnding) -> None:
        if not isinstance(event, WorkerReplacing) and (driver := self._driver(event.origin)):
            history = driver.history
            raised = history.last_traceback if driver.replica.policy.is_job else ""
            text = history.check_traceback if event.reason == "unhealthy" else event.stack or raised
            self._fell_at[driver] = self._supervisor.line_in(text, driver.name)

    def _driver(self, origin: Origin) -> Driver | None:
        group = self._supervisor.application.groups.get(origin.worker)
        if group and origin.replica is not None and origin.replica < len(group.replicas):
            return self._supervisor.driver(group.replicas[origin.replica])
        return None

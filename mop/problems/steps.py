"""Problems of steps: attempts that keep failing, failed runs, and runs that nothing serves."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ipc.status import ANY_STEP, CodeLine, Problem, StepStatus
from mop.events.routes import PartFailed, RunFailed, StepFailed, StepFinished
from mop.problems.ledger import GRACE, MOST_OPEN, Finding, Ledger
from mop.replicas.supervisor import Supervisor
from mop.routes.service import Routes
from worker_runtime.units import format_count

_RUNS_IN_A_ROW, _ATTEMPTS_IN_A_ROW = 3, 10
_LATEST = ". The latest: "


@dataclass
class _Streak:
    attempts: int = 0
    runs: set[str] = field(default_factory=set)
    latest: float = 0.0


class StepWatch:
    def __init__(self, supervisor: Supervisor, ledger: Ledger, routes: Routes) -> None:
        self._supervisor, self._ledger, self._routes = supervisor, ledger, routes
        self._streaks: dict[str, _Streak] = {}
        self._last_failures: dict[str, tuple[str, CodeLine | None]] = {}
        self._steps: dict[str, StepStatus] = {}
        self._hears_successes = False
        supervisor.events.subscribe(StepFailed, self._on_failure)
        supervisor.events.subscribe(RunFailed, self._on_failure)
        supervisor.events.subscribe(PartFailed, self._on_failure)
        for problem in ledger.of_kind("step_failing"):
            self._streak(problem["step"] or "")

    def findings(self, now: float) -> Iterator[Finding]:
        self._steps = self._routes.views.steps()
        for name in [name for name in self._streaks if self._is_over(name, now)]:
            del self._streaks[name]
        for name, step in self._steps.items():
            if step["failed"] and (name != ANY_STEP or not self._explain_all_failed_runs()):
                yield self._failed_runs(name, step)
            elif not step["failed"]:
                self._last_failures.pop(name, None)
            if why := self._routes.views.unserved(name, step):
                yield Finding("unserved", why, step["worker"], step=name, grace=GRACE)

    def stands(self, problem: Problem) -> bool:
        kind = problem["kind"]
        if kind == "step_failing":
            return problem["step"] in self._streaks
        if kind not in ("failed_runs", "unserved"):
            return False
        may_be_unsorted = kind == "failed_runs" and ANY_STEP in self._steps
        return may_be_unsorted or bool(self._routes.engine.problem)  # the counts may be wrong

    def _explain_all_failed_runs(self) -> bool:
        """After a restart on RabbitMQ, those of an open problem are at first known only as a total."""
        counted = [name for name, step in self._steps.items() if step["failed"]]
        return any(it["step"] not in (None, *counted) for it in self._ledger.of_kind("failed_runs"))

    def _failed_runs(self, name: str, step: StepStatus) -> Finding:
        runs = f"{format_count(step['failed'], 'failed run')}; see `mop routes failed`"
        if name == ANY_STEP:
            return Finding("failed_runs", f"the broker holds {runs}")
        error, line = self._last_failures.get(name) or self._failure_before_this_start(name)
        message = f"the step {name} has {runs}" + (error and _LATEST + error)
        return Finding("failed_runs", message, step["worker"], step=name, line=line)

    def _failure_before_this_start(self, name: str) -> tuple[str, CodeLine | None]:
        known = self._ledger.open.get(f"failed_runs:{name}")
        return (known["message"].partition(_LATEST)[2], known["line"]) if known else ("", None)

    def _is_over(self, name: str, now: float) -> bool:
        """No run is left that has failed or could succeed. A broker's counts may be a round behind."""
        step, engine = self._steps.get(name), self._routes.engine
        lag = 2 * self._supervisor.config.health.interval * engine.is_shared
        is_idle = not (step and (step["waiting"] or step["running"] or step["failed"]))
        is_settled = not self._ledger.inherited and now - self._streaks[name].latest >= lag
        return is_idle and is_settled and not engine.problem

    def _streak(self, step: str) -> _Streak:
        if not self._hears_successes:  # until a step has failed, its successes cost nothing
            self._hears_successes = True
            self._supervisor.events.subscribe(StepFinished, self._on_success)
        return self._streaks.setdefault(step, _Streak())

    def _on_success(self, event: StepFinished) -> None:
        if self._streaks and (name := event.before.step) in self._streaks:
            del self._streaks[name]
            self._ledger.clear(f"step_failing:{name}")

    def _on_failure(self, event: StepFailed | RunFailed | PartFailed) -> None:
        if not event.run.hops or len(self._streaks) >= MOST_OPEN:
            return
        name, worker = event.run.step, event.origin.worker
        streak = self._streak(name)
        streak.attempts, streak.latest = streak.attempts + 1, self._supervisor.loop.now
        if len(streak.runs) < _RUNS_IN_A_ROW:
            streak.runs.add(event.run.id)
        keeps_failing = len(streak.runs) == _RUNS_IN_A_ROW or streak.attempts >= _ATTEMPTS_IN_A_ROW
        if not keeps_failing and isinstance(event, StepFailed):
            return
        line = self._supervisor.line_in(event.traceback, worker)
        if not isinstance(event, StepFailed):
            self._last_failures[name] = event.error, line
        if keeps_failing:
            message = f"the step {name} has failed {streak.attempts:,} times in a row: {event.error}"
            self._ledger.note(Finding("step_failing", message, worker, step=name, line=line))

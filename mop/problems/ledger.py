"""The open problems. Each keeps its id and its beginning, however its words change."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import NamedTuple

from ipc.status import CodeLine, Problem
from mop.events.problems import ProblemCleared, ProblemOpened
from mop.events.stream import EventStream
from mop.logs.journal import Journal
from mop.logs.text import encodable

MOST_OPEN, _LONGEST_MESSAGE = 1000, 1000
GRACE = 3.0
"""For trouble that usually ends by itself."""
_WARNINGS = ("overdue", "slot_missed", "slot_interrupted", "step_failing", "events_dropped", "breaker_open")
_OF_A_PROCESS = ("unwell", "overdue", "job_failed")


class Finding(NamedTuple):
    kind: str
    message: str
    worker: str | None = None
    replica: int | None = None
    step: str | None = None
    line: CodeLine | None = None
    subject: str | None = None
    """What it is about, unless that is its step, its replica or its worker."""
    grace: float = 0.0
    """It opens only once every review has found it for so long."""

    @property
    def id(self) -> str:
        replica = "" if self.replica is None else f".{self.replica}"
        own = self.step or (self.worker and self.worker + replica)
        subject = own if self.subject is None else self.subject
        return f"{self.kind}:{subject}" if subject else self.kind


class Ledger:
    def __init__(self, events: EventStream, journal: Journal, inherited: list[Problem]) -> None:
        self._emit, self._journal = events.emit, journal
        self.open = {problem["id"]: problem for problem in inherited}
        self.inherited = set(self.open)
        """From the MOP before. No review clears one, until this MOP has had the time to meet it again."""
        self._held: set[str] = set()
        self._unconfirmed = {one for one, it in self.open.items() if it["kind"] in _OF_A_PROCESS}
        self.suspected: dict[str, float] = {}
        """Since when each has been in its grace."""

    def worst_first(self) -> list[Problem]:
        return sorted(
            map(self._shown, self.open.values()),
            key=lambda it: (it["severity"] != "error", datetime.fromisoformat(it["since"])),
        )

    def _shown(self, problem: Problem) -> Problem:
        if problem["id"] not in self._unconfirmed:
            return problem
        return {**problem, "message": f"before MOP restarted, {problem['message']}"}

    def of_kind(self, *kinds: str) -> list[Problem]:
        return [problem for problem in self.open.values() if problem["kind"] in kinds]

    def note(self, finding: Finding) -> None:
        self._unconfirmed.discard(finding.id)
        known, mask = self.open.get(finding.id), self._journal.secrets.mask_all
        if not known and len(self.open) >= MOST_OPEN:
            return
        problem = self.open[finding.id] = {
            "id": finding.id,
            "kind": finding.kind,
            "severity": "warning" if finding.kind in _WARNINGS else "error",
            "since": known["since"] if known else self._journal.timestamp(),
            "worker": finding.worker,
            "replica": finding.replica,
            "step": finding.step,
            "message": encodable(" ".join(mask(finding.message).split())[:_LONGEST_MESSAGE]),
            "line": mask(finding.line),
        }
        if not known:
            self._emit(ProblemOpened(problem))

    def hold(self, finding: Finding) -> None:
        """No review clears it."""
        self._held.add(finding.id)
        self.note(finding)

    def clear(self, *ids: str) -> None:
        for one in ids:
            self.inherited.discard(one)
            self._held.discard(one)
            if problem := self.open.pop(one, None):
                self._emit(ProblemCleared(problem))

    def review(self, now: float, findings: Iterable[Finding], stands: Callable[[Problem], bool]) -> None:
        """One that is not found again is cleared, unless it `stands` for another reason."""
        found, before, self.suspected = {it.id: it for it in findings}, self.suspected, {}
        for one, problem in list(self.open.items()):
            if not (one in found or one in self.inherited or one in self._held or stands(problem)):
                self.clear(one)
        for one, finding in found.items():
            if one in self.open or now - before.get(one, now) >= finding.grace:
                self.note(finding)
            else:
                self.suspected[one] = before.get(one, now)

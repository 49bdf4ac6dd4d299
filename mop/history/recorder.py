"""A subscriber of the events, which makes the history's entries."""

import itertools
import time
from datetime import datetime
from typing import Any

from ipc.replies import HistoryEntry, HistoryKind
from ipc.states import PLANNED_REASONS
from mop.events.application import ApplicationStarting
from mop.events.history import CycleEnded, HistoryRecalled, HistoryReset, RestartRecorded, RouteSlotChanged
from mop.events.origin import Origin
from mop.events.problems import ProblemCleared, ProblemOpened
from mop.events.workers import CronSlotsMissed
from mop.history import entries
from mop.history.ending import Ending
from mop.history.life import Life
from mop.history.repeats import Repeats
from mop.history.store import Store
from mop.problems.desk import Desk
from mop.replicas.supervisor import Supervisor
from mop.schedules.cron_routes import RouteSlotCancelled
from mop.state.folder import StateFolder

_LONGEST_DETAIL, _LONGEST_STACK = 2000, 64 * 1024


class Recorder:
    def __init__(self, supervisor: Supervisor, folder: StateFolder, desk: Desk) -> None:
        self._supervisor, self._journal, events = supervisor, supervisor.journal, supervisor.events
        now = time.time()
        self._life = Life.begin(self._journal.timestamp(now, "microseconds"))
        self._numbers, self._repeats = itertools.count(), Repeats()
        self._unfinished: dict[Origin, tuple[str, int, str | None]] = {}
        """The key, count and `since` of each restart whose process has yet to end."""
        self._successes: dict[str, float] | None = None
        self._has_started = False
        self._ending = Ending(supervisor, self._life, desk)
        retention, were_open = supervisor.config.history_retention, desk.ledger.worst_first()
        self.store = Store(supervisor.loop, events, folder, retention, self._life, were_open, self._begun)
        start = entries.new_entry(self._journal.timestamp(now), "start", outcome="started")
        self._start = self._life.row_of(start, now)
        self.store.add(self._start)
        events.subscribe(RestartRecorded, self._restart)
        events.subscribe(CycleEnded, self._cycle)
        events.subscribe(RouteSlotChanged, self._route_slot)
        events.subscribe(RouteSlotCancelled, self._cancelled)
        events.subscribe(CronSlotsMissed, self._missed)
        events.subscribe(ProblemOpened, self._problem)
        events.subscribe(ProblemCleared, self._problem)
        events.subscribe(ApplicationStarting, self._starting)
        events.subscribe(HistoryReset, lambda event: self.store.add(self._start))

    def close(self, exit_status: int) -> None:
        now = time.time()
        detail, worker, stack = self._ending.conclude(exit_status)
        entry = self._entry(now, "end", None, self._life.outcome, detail, stack, worker)
        entry["problems"] = self._ending.problems
        self.store.add(self._life.row_of(entry, now))
        self.store.close()

    def _restart(self, event: RestartRecorded) -> None:
        origin, entry = event.origin, entries.of_restart(event.origin.worker, event.record)
        entry.update(self._texts(entry["detail"], entry["stack"] or "", origin.worker))
        now = datetime.fromisoformat(entry["time"]).timestamp()
        if not event.is_update:
            key = self._repeats.fold(self._new_key(), now, entry)
            self._unfinished[origin] = key, entry["count"], entry["since"]
        elif origin in self._unfinished:
            key, entry["count"], entry["since"] = self._unfinished.pop(origin)
        else:
            return
        self.store.add(entries.to_row(key, now, entry), urgent=entry["outcome"] not in PLANNED_REASONS)

    def _cycle(self, event: CycleEnded) -> None:
        now, origin = time.time(), event.origin
        kind: HistoryKind = "job" if event.is_job else "cycle" if event.slot is None else "slot"
        entry = self._entry(now, kind, origin, event.outcome, event.error, event.traceback, origin.worker)
        entry["seconds"] = event.seconds and round(event.seconds, 6)
        entry["last_lines"] = list(event.last_lines)
        if event.slot is None:
            key = self._repeats.fold(self._new_key(), now, entry)
            self.store.add(entries.to_row(key, now, entry), urgent=event.is_job)
        else:  # MOP may have been killed after a slot's outcome was written, and take it for interrupted
            self._add_slot(now, event.slot, entry, yields=event.seconds is None)

    def _route_slot(self, event: RouteSlotChanged) -> None:
        now = time.time()
        entry = self._entry(
            now, "slot", event.origin, event.outcome, event.error, event.traceback, event.worker
        )
        self._add_slot(now, event.slot, entry, yields=event.outcome == "started")

    def _cancelled(self, event: RouteSlotCancelled) -> None:
        now = time.time()
        entry = self._entry(now, "slot", event.origin, "interrupted", "its run was cancelled")
        self._add_slot(now, event.slot, entry, yields=False)

    def _missed(self, event: CronSlotsMissed) -> None:
        now = time.time()
        entry = self._entry(now, "slot", event.origin, "missed", event.detail)
        entry["count"] = event.count
        self._add_slot(now, event.first, entry, yields=True)

    def _add_slot(self, now: float, slot: int, entry: HistoryEntry, *, yields: bool) -> None:
        entry["slot"] = self._journal.timestamp(slot, "seconds")
        self.store.add(entries.to_row(f"{entry['worker']}@{slot}", now, entry, yields=yields))

    def _problem(self, event: ProblemOpened | ProblemCleared) -> None:
        now, problem = time.time(), event.problem
        is_open = isinstance(event, ProblemOpened)
        entry = self._entry(now, "problem", None, "opened" if is_open else "cleared", problem["message"])
        entry.update({"worker": problem["worker"], "replica": problem["replica"], "line": problem["line"]})
        key = self._repeats.fold(self._new_key(), now, entry, problem["id"])
        self.store.add(entries.to_row(key, now, entry), urgent=entry["count"] == 1)

    def _starting(self, event: ApplicationStarting) -> None:
        self._has_started = True
        self._supervisor.loop.soon(self._recall)

    def _begun(self, successes: dict[str, float]) -> None:
        self._successes = successes
        self._recall()

    def _recall(self) -> None:
        """Not before the services have subscribed."""
        if self._has_started and (successes := self._successes) is not None:
            self._successes = None
            self._supervisor.events.emit(HistoryRecalled(successes))

    def _new_key(self) -> str:
        return f"{self._start.time:.6f} {next(self._numbers)}"

    def _entry(
        self,
        now: float,
        kind: HistoryKind,
        origin: Origin | None,
        outcome: str,
        detail: str,
        stack: str = "",
        code_of: str | None = None,
    ) -> HistoryEntry:
        fields = self._texts(detail, stack, code_of) | (origin._asdict() if origin else {})
        return entries.new_entry(self._journal.timestamp(now), kind, outcome=outcome, **fields)

    def _texts(self, detail: str, stack: str, code_of: str | None) -> Any:
        mask = self._journal.secrets.mask
        stack = mask(stack)
        return {
            "detail": entries.cut(mask(detail), _LONGEST_DETAIL),
            "stack": entries.cut(stack, _LONGEST_STACK) or None,
            "line": self._supervisor.line_in(stack, code_of or "") if stack else None,
        }

"""Problems of cron schedules. They are told by events, and last until a later run puts them right."""

from ipc.status import CodeLine, Problem
from mop.events.history import CycleEnded, RouteSlotChanged
from mop.events.origin import Origin
from mop.events.workers import CronSlotHeldUp, CronSlotPassedOn, CronSlotsMissed
from mop.problems.ledger import Finding, Ledger
from mop.replicas.supervisor import Supervisor
from mop.schedules.route_timetable import ROUTE_PREFIX

_KINDS = ("cycle_failed", "slot_missed", "slot_interrupted")


class ScheduleWatch:
    def __init__(self, supervisor: Supervisor, ledger: Ledger) -> None:
        self._supervisor, self._ledger = supervisor, ledger
        supervisor.events.subscribe(CycleEnded, self._on_cycle)
        supervisor.events.subscribe(RouteSlotChanged, self._on_route_slot)
        supervisor.events.subscribe(CronSlotsMissed, self._on_missed)
        supervisor.events.subscribe(CronSlotHeldUp, self._on_held_up)
        supervisor.events.subscribe(CronSlotPassedOn, lambda event: self._clear(event.origin))

    def stands(self, problem: Problem) -> bool:
        is_ours = problem["kind"] in _KINDS and problem["replica"] is None
        return is_ours and self._has_slots(problem["id"].partition(":")[2])

    def _has_slots(self, name: str) -> bool:
        if name.startswith(ROUTE_PREFIX):
            return name.removeprefix(ROUTE_PREFIX) in self._supervisor.config.cron_routes
        group = self._supervisor.application.groups.get(name)
        if not group or group.is_off:
            return False
        return not group.described or bool(group.policy.cron and group.policy.scheduled)

    def _on_cycle(self, event: CycleEnded) -> None:
        if event.outcome == "succeeded":
            self._clear(event.origin)
            return
        if event.outcome == "interrupted" and event.slot:
            slot = self._supervisor.journal.timestamp(event.slot, "seconds")
            kind = "slot_interrupted" if event.by_request else "cycle_failed"
            text = f"the run of {slot} was interrupted, and is not repeated"
        elif event.outcome == "failed" and self._has_slots(event.origin.worker):
            kind, text = "cycle_failed", "its latest cycle failed"
        else:
            return
        line = self._supervisor.line_in(event.traceback, event.origin.worker)
        self._note(kind, event.origin, f"{text}: {event.error}", line)

    def _on_route_slot(self, event: RouteSlotChanged) -> None:
        if event.outcome != "failed":
            self._clear(event.origin)
        elif self._has_slots(event.origin.worker) and any(
            event.step in (it["step"], None) for it in self._ledger.of_kind("failed_runs")
        ):
            # Otherwise that step's problem is about to open, and says it all.
            line = self._supervisor.line_in(event.traceback, event.worker or "")
            self._note("cycle_failed", event.origin, f"its latest run failed at {event.error}", line)

    def _on_missed(self, event: CronSlotsMissed) -> None:
        count, _, rest = event.detail.partition(" missed")
        slots = "slot was" if event.count == 1 else "slots were"
        self._note("slot_missed", event.origin, f"{count} cron {slots} missed{rest}")

    def _on_held_up(self, event: CronSlotHeldUp) -> None:
        slot, began = (self._supervisor.journal.timestamp(it, "seconds") for it in (event.slot, event.began))
        why = f"{event.call} has been running on {event.origin} since {began}"
        hint = f"`mop stack {event.origin.worker}` shows where"
        self._note("slot_missed", event.origin, f"its cron slot of {slot} was missed: {why}; {hint}")

    def _note(self, kind: str, origin: Origin, text: str, line: CodeLine | None = None) -> None:
        name = origin.worker
        worker = None if name.startswith(ROUTE_PREFIX) else name
        self._ledger.note(Finding(kind, f"{name}: {text}", worker, line=line, subject=name))

    def _clear(self, origin: Origin) -> None:
        self._ledger.clear(*(f"{kind}:{origin.worker}" for kind in _KINDS))

"""Keeps the list from before the services open to the exit, and hands it to the alerts and the next MOP."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from mop.events.application import ApplicationDraining, ApplicationError, ApplicationWasKilled
from mop.events.history import CycleEnded
from mop.events.problems import ProblemCleared, ProblemOpened
from mop.events.workers import WorkerKilled, WorkerLost, WorkerStartFailed
from mop.problems.ledger import Finding, Ledger
from mop.problems.saved import Saved, SavedFile
from mop.replicas.supervisor import Supervisor

if TYPE_CHECKING:
    from mop.alerts.service import Alerts

_PATIENCE_WITH_THE_DISK = 2.0
_Fall = WorkerStartFailed | WorkerLost | WorkerKilled


class Desk:
    def __init__(self, supervisor: Supervisor, folder: str) -> None:
        self._supervisor, self._file = supervisor, SavedFile(folder)
        self._found = self._written = self._file.read()
        self.ledger = Ledger(supervisor.events, supervisor.journal, self._found.problems)
        self.instance: str | None = None
        """Known once the database is open."""
        self._alerts: Alerts | None = None
        self._save_timer = supervisor.loop.timer(self._save)
        self._why_ending = "an internal error"
        self._fall: _Fall | None = None
        subscribe = supervisor.events.subscribe
        subscribe(ProblemOpened, self._changed)
        subscribe(ProblemCleared, self._changed)
        for ending in (ApplicationError, ApplicationDraining):
            subscribe(ending, lambda event: setattr(self, "_why_ending", event.detail))
        subscribe(WorkerStartFailed, self._on_fall)
        subscribe(WorkerLost, self._on_fall)
        subscribe(WorkerKilled, self._on_fall)
        subscribe(ApplicationWasKilled, self._on_kill)
        subscribe(CycleEnded, self._on_cycle)
        supervisor.on_reconfigured.append(self._follow_the_file)
        self._follow_the_file()

    @property
    def culprit(self) -> _Fall | None:
        """What befell the worker that is to blame for the exit, if one is."""
        return self._fall if self._fall and self._is_to_blame(self._fall) else None

    def finish(self, exit_status: int) -> None:
        """The loop has ended."""
        if exit_status:
            self.ledger.note(self._exit(exit_status))
        else:
            self.ledger.clear("exit", "killed")
        if self._alerts:
            self._alerts.flush()
            self._save()  # it may be killed while it waits
            self._alerts.finish(on_error=bool(exit_status))
        self._save()
        self._file.wait(_PATIENCE_WITH_THE_DISK)

    def _exit(self, status: int) -> Finding:
        message = f"MOP exits with status {status}: {self._why_ending}"
        if not (fall := self.culprit):
            return Finding("exit", message)
        worker, replica = fall.origin
        why = fall.why if isinstance(fall, WorkerKilled) else fall.detail
        line = self._supervisor.line_in(fall.stack, worker)
        return Finding("exit", f"{message}; {fall.origin}: {why}", worker, replica, line=line, subject="")

    def _is_to_blame(self, fall: _Fall) -> bool:
        if isinstance(fall, WorkerKilled):
            return True
        return f" {fall.origin.worker} " in f" {self._why_ending} "

    def _on_fall(self, fall: _Fall) -> None:
        draining, earlier = self._supervisor.application.draining, self._fall
        if draining and earlier and self._is_to_blame(earlier):
            return
        if draining or not isinstance(fall, WorkerKilled):
            self._fall = fall

    def _on_kill(self, event: ApplicationWasKilled) -> None:
        """The MOP before could not leave this problem behind, as it does an `exit`."""
        self.ledger.note(Finding("killed", event.message))
        self.ledger.inherited.add("killed")
        self._changed()

    def _on_cycle(self, event: CycleEnded) -> None:
        """A job's traceback comes apart from its failure, just after."""
        if event.is_job and self._fall and self._fall.origin == event.origin and not self._fall.stack:
            self._fall = replace(self._fall, stack=event.traceback)

    def _follow_the_file(self) -> None:
        if not self._alerts and self._supervisor.config.alerts.destinations:
            from mop.alerts.service import Alerts

            told, unsent = self._found.told, self._found.unsent
            self._alerts = Alerts(
                self._supervisor,
                self.ledger.open,
                told,
                unsent,
                lambda: self.instance,
                self._changed,
                self._on_delivery,
            )

    def _on_delivery(self, destination: str, failure: str | None) -> None:
        from mop.alerts.service import FAILING

        finding = Finding(FAILING, f"alerts do not reach the {destination}: {failure}", subject=destination)
        if failure:
            self.ledger.hold(finding)
        else:
            self.ledger.clear(finding.id)

    def _changed(self, event: object = None) -> None:
        self._save_timer.after(0)

    def _save(self) -> None:
        told, unsent = self._alerts.unfinished() if self._alerts else (self._found.told, self._found.unsent)
        saved = Saved(problems=list(self.ledger.open.values()), told=told, unsent=unsent)
        if saved != Saved() or self._written != Saved():  # with nothing to keep, the disk is left alone
            self._written = saved
            self._file.write(saved)

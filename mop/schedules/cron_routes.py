"""Keeps a timetable for each route that has a `cron` in the file."""

from mop.engines.engine import RunCancelled
from mop.events.event import Event
from mop.events.history import RouteSlotChanged
from mop.events.origin import Origin
from mop.events.routes import RunFailed, RunFinished
from mop.replicas.supervisor import Supervisor
from mop.schedules.arbiter import Arbiter
from mop.schedules.route_timetable import ROUTE_PREFIX, RouteTimetable, Start, slot_of
from mop.state.database import Database


class RouteSlotCancelled(Event, frozen=True):
    origin: Origin
    slot: int


class CronRoutes:
    def __init__(
        self, supervisor: Supervisor, database: Database, arbiter: Arbiter | None, start: Start
    ) -> None:
        self._supervisor, self._database, self._arbiter, self._start = supervisor, database, arbiter, start
        self._timetables: dict[str, RouteTimetable] = {}
        self._followed: set[str] = set()
        """Also those that a reload has taken off their schedule, since a run of theirs may go on."""
        supervisor.on_reconfigured.append(self._follow_the_file)
        supervisor.on_change.append(self.review)
        self._follow_the_file()

    def next_slot(self, route: str) -> int | None:
        timetable = self._timetables.get(route)
        return timetable.next_slot if timetable and not self._supervisor.application.draining else None

    def review(self) -> None:
        """The application may have finished starting, or the wall clock may have jumped."""
        for timetable in self._timetables.values():
            timetable.review()

    def _run_ended(self, event: RunFinished | RunFailed) -> None:
        run, emit = event.run, self._supervisor.events.emit
        if "@" in run.id and run.route in self._followed and (slot := slot_of(run.route, run.id)):
            origin = Origin(ROUTE_PREFIX + run.route)
            if isinstance(event, RunFailed):
                error, step = f"{run.step_id}: {event.error}", run.step if run.hops else None
                emit(
                    RouteSlotChanged(
                        origin, slot, "failed", error, event.traceback, event.origin.worker, step
                    )
                )
            else:
                emit(RouteSlotChanged(origin, slot, "succeeded"))

    def _run_cancelled(self, event: RunCancelled) -> None:
        run_id = event.change.run.id  # SQLite tells no more of it
        if (route := run_id.partition("@")[0]) in self._followed and (slot := slot_of(route, run_id)):
            self._supervisor.events.emit(RouteSlotCancelled(Origin(ROUTE_PREFIX + route), slot))

    def _follow_the_file(self) -> None:
        wanted = self._supervisor.config.cron_routes
        if wanted and not self._followed:  # each run would pay for it
            self._supervisor.events.subscribe(RunFinished, self._run_ended)
            self._supervisor.events.subscribe(RunFailed, self._run_ended)
            self._supervisor.events.subscribe(RunCancelled, self._run_cancelled)
        self._followed.update(wanted)
        for route, timetable in list(self._timetables.items()):
            if route in wanted and wanted[route].cron == timetable.cron:
                timetable.settings = wanted[route]
            else:
                self._timetables.pop(route).close()
        for route in wanted.keys() - self._timetables.keys():
            self._timetables[route] = RouteTimetable(
                self._supervisor, self._database, self._arbiter, self._start, route, wanted[route]
            )

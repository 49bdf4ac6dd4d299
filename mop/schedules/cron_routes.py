"""Keeps a timetable for each route that has a `cron` in the file."""

from mop.events.history import RouteSlotChanged
from mop.events.origin import Origin
from mop.events.routes import RunFailed, RunFinished
from mop.replicas.supervisor import Supervisor
from mop.schedules.arbiter import Arbiter
from mop.schedules.route_timetable import ROUTE_PREFIX, RouteTimetable, Start, slot_of
from mop.state.database import Database


class CronRoutes:
    def __init__(
        self, supervisor: Supervisor, database: Database, arbiter: Arbiter | None, start: Start
    ) -> None:
        self._supervisor, self._database, self._arbiter, self._start = supervisor, database, arbiter, start
        self._timetables: dict[str, RouteTimetable] = {}
        self._follows_runs = False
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
        if "@" in run.id and run.route in self._timetables and (slot := slot_of(run.route, run.id)):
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

    def _follow_the_file(self) -> None:
        wanted = self._supervisor.config.cron_routes
        if wanted and not self._follows_runs:  # each run would pay for it
            self._follows_runs = True
            self._supervisor.events.subscribe(RunFinished, self._run_ended)
            self._supervisor.events.subscribe(RunFailed, self._run_ended)
        for route, timetable in list(self._timetables.items()):
            if route in wanted and wanted[route].cron == timetable.cron:
                timetable.settings = wanted[route]
            else:
                self._timetables.pop(route).close()
        for route in wanted.keys() - self._timetables.keys():
            self._timetables[route] = RouteTimetable(
                self._supervisor, self._database, self._arbiter, self._start, route, wanted[route]
            )

"""One cron route's slots. Each is settled only once its run is stored, and its id makes a repeat harmless."""

import contextlib
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from ipc.large import Value
from ipc.requests import StartRuns
from mop.config.routes import CronRoute
from mop.core.application import State
from mop.core.cron_slots import Due, count_before, due, is_in_time
from mop.events.history import RouteSlotChanged
from mop.events.workers import CronSlotsMissed
from mop.loop.tasks import Task, outcome_of
from mop.replicas.supervisor import Supervisor
from mop.schedules.arbiter import Arbiter, Failed
from mop.schedules.timetable import Timetable
from mop.state import slots
from mop.state.database import Database
from worker_runtime.errors import Error, Invalid

Start = Callable[[StartRuns, bool, Callable[[object], object], Failed], None]

ROUTE_PREFIX = "route/"
"""Before a route's name, where a worker's could stand. No worker's has a slash."""
_LEASE, _RENEW_EVERY = 5.0, 1.0
_ASK_AGAIN_AFTER = 0.2


def run_id(route: str, slot: int) -> str:
    """Instances of any zone or version must agree on it, so it may not change."""
    return f"{route}@{datetime.fromtimestamp(slot, UTC):%Y-%m-%dT%H:%M:%SZ}"


def slot_of(route: str, id: str) -> int | None:
    """None if that is no id of a slot's run."""
    with contextlib.suppress(ValueError):
        slot = int(datetime.fromisoformat(id.removeprefix(f"{route}@")).timestamp())
        return slot if run_id(route, slot) == id else None
    return None


class RouteTimetable(Timetable):
    def __init__(
        self,
        supervisor: Supervisor,
        database: Database,
        arbiter: Arbiter | None,
        start: Start,
        route: str,
        settings: CronRoute,
    ) -> None:
        self._arbiter, self._start, self._route, self.settings = arbiter, start, route, settings
        self._in_hand = self._stored = 0
        """The slot of the latest try, and the latest whose run this process has stored."""
        self._renewal = supervisor.loop.timer(self._renew_lease)
        super().__init__(supervisor, database, ROUTE_PREFIX + route, settings.cron)

    @property
    def _may_start(self) -> bool:
        """Not before the workers have started either, since a run keeps its route, even a mistaken one."""
        return not self._closed and self._supervisor.application.state is State.RUNNING

    def _on_work(self) -> None:
        if self._may_start and not self._waiting and self.next_slot is not None:
            self._waiting = True
            Task(self._supervisor.loop, self._take_turn(self.next_slot)).then(self._turn_ended, self._failed)

    async def _take_turn(self, first: int) -> Due | None:
        """Returns what it has settled, or None if it is not this instance's turn."""
        now, catch_up = time.time(), self.settings.catch_up
        if self._in_hand < first or not is_in_time(self._in_hand, now, catch_up):
            self._in_hand = due(self.cron, first, now, catch_up).latest
        slot = self._in_hand
        if self._arbiter:
            settled, leased = await outcome_of(self._arbiter.lease_slot, self._route, slot, _LEASE)
            if settled >= slot:
                return await self._record(Due(slot, run=False, missed=0))
            if not leased:
                return None
            slot = leased
            first = min(slot, self.cron.next_after(settled) if settled >= first else first)
        if not self._may_start:
            self._end_lease()
            return None
        if run := slot == self._stored or is_in_time(slot, now, catch_up):
            await self._store_run(slot)
        if self._arbiter:  # before the disk, so that after a kill this instance is the first to look again
            await outcome_of(self._arbiter.settle_slot, self._route, slot)
        found = await self._record(Due(slot, run, count_before(self.cron, first, slot) + (not run)))
        self.next_slot = first
        return found

    async def _store_run(self, slot: int) -> None:
        runs: list[tuple[str, Value]] = [(run_id(self._route, slot), self.settings.payload)]
        request = StartRuns(self._route, runs, fresh=False, priority=self.settings.priority)
        self._renewal.after(_RENEW_EVERY)
        try:
            await outcome_of(self._start, request, False)
        except Invalid as error:  # no later try would do better, and the next slots must not wait for it
            self._emit(CronSlotsMissed(self._origin, 1, f"1 missed: {error}", slot))
        except Error:
            self._end_lease()  # another instance may be able to store it
            raise
        else:
            self._emit(RouteSlotChanged(self._origin, slot, "started"))
        finally:
            self._renewal.set(None)
        self._stored = slot

    async def _record(self, found: Due) -> Due:
        settle = partial(slots.settle, worker=self._name, slot=found.latest, run=False)
        await outcome_of(self._database.submit, settle)
        return found

    def _turn_ended(self, found: Due | None) -> None:
        if found:
            self._settled(found)
        else:
            self._retry.after(_ASK_AGAIN_AFTER)

    def _renew_lease(self) -> None:
        if self._arbiter:
            self._arbiter.lease_slot(self._route, self._in_hand, _LEASE, lambda _: None, lambda error: None)
            self._renewal.after(_RENEW_EVERY)

    def _end_lease(self) -> None:
        if self._arbiter:
            self._arbiter.end_lease(self._route)

"""Gathers the figures for a scrape of `/metrics`: the parent's counters, and the workers' own metrics."""

import time
from collections import Counter
from dataclasses import dataclass

from ipc import requests
from ipc.metrics import MOST_BYTES, Buckets, Figures, OwnMetrics, ScheduleFigures
from mop.events.history import CycleEnded, HistoryRecalled, RouteSlotChanged
from mop.events.workers import CronSlotsMissed
from mop.replicas.call_times import BOUNDS, Histogram
from mop.replicas.supervisor import Supervisor
from mop.routes.dispatch import Dispatch
from mop.schedules.route_timetable import ROUTE_PREFIX
from mop.server.server import LATER, Caller, ServiceServer
from worker_runtime.errors import Invalid

PATIENCE = 1.0
MOST_BYTES_IN_ALL = 16 * MOST_BYTES


@dataclass
class _Source:
    """A process that has imported prometheus_client."""

    asks: Caller | None = None
    """None while it is collecting."""
    collected: bytes | None = None


class FigureService:
    def __init__(self, server: ServiceServer, supervisor: Supervisor, dispatch: Dispatch) -> None:
        self._supervisor, self._dispatch = supervisor, dispatch
        self._successes: dict[str, float] = {}
        self._missed: Counter[str] = Counter()
        self._sources: dict[int, _Source] = {}
        self._awaited: set[int] = set()
        self._scrapes: list[Caller] = []
        self._timer = supervisor.loop.timer(self._answer)
        server.handle(requests.GetFigures, self._scrape)
        server.handle(requests.AwaitScrape, self._hear)
        supervisor.events.subscribe(CycleEnded, self._note_cycle)
        supervisor.events.subscribe(RouteSlotChanged, self._note_slot)
        supervisor.events.subscribe(HistoryRecalled, self._recall)
        supervisor.events.subscribe(CronSlotsMissed, self._note_missed)

    def _note_cycle(self, event: CycleEnded) -> None:
        if event.outcome == "succeeded" and (event.is_job or event.slot is not None):
            self._successes[event.origin.worker] = time.time()

    def _note_slot(self, event: RouteSlotChanged) -> None:
        if event.outcome == "succeeded":
            self._successes[event.origin.worker] = time.time()

    def _recall(self, event: HistoryRecalled) -> None:
        self._successes = event.last_successes | self._successes

    def _note_missed(self, event: CronSlotsMissed) -> None:
        self._missed[event.origin.worker] += event.count

    def _scrape(self, request: requests.GetFigures, caller: Caller) -> object:
        """One that has not answered an earlier scrape is not waited for again."""
        self._scrapes.append(caller)
        if len(self._scrapes) == 1:
            self._forget_ended()
            for incarnation, source in self._sources.items():
                if source.asks and source.asks.waiting:
                    source.asks.answer()
                    self._awaited.add(incarnation)
                source.asks = None
            self._timer.after(PATIENCE if self._awaited else 0)
        return LATER

    def _hear(self, request: requests.AwaitScrape, caller: Caller) -> object:
        if request.incarnation not in self._supervisor.by_incarnation:
            raise Invalid("no replica has that process")
        if request.incarnation not in self._sources:
            self._forget_ended()
        self._sources[request.incarnation] = _Source(caller, request.collected)
        self._awaited.discard(request.incarnation)
        if self._scrapes and not self._awaited:
            self._timer.after(0)
        return LATER

    def _forget_ended(self) -> None:
        for incarnation in self._sources.keys() - self._supervisor.by_incarnation.keys():
            del self._sources[incarnation]

    def _answer(self) -> None:
        scrapes, self._scrapes = self._scrapes, []
        self._awaited.clear()
        figures: Figures = {
            "bounds": list(BOUNDS),
            "calls": [
                (worker, kind, name, _buckets(histogram))
                for worker, times in self._supervisor.call_times.items()
                for (kind, name), histogram in times.by_name.items()
            ],
            "steps": {
                step: {"outcomes": one.outcomes(), "waits": _buckets(one.waits)}
                for step, one in self._dispatch.figures.items()
            },
            "schedules": self._schedules(),
            "own": self._own(),
        }
        for caller in scrapes:
            caller.answer(figures)

    def _schedules(self) -> dict[str, ScheduleFigures]:
        found: dict[str, ScheduleFigures] = {}
        for name, group in self._supervisor.application.groups.items():
            if group.policy.cron or group.policy.once:
                missed = self._missed[name] if group.policy.cron else None
                found[name] = {"last_success": self._successes.get(name), "missed": missed}
            elif times := self._supervisor.call_times.get(name):
                found[name] = {"last_success": times.last_good_cycle, "missed": None}
        for route in self._supervisor.config.cron_routes:
            name = ROUTE_PREFIX + route
            found[name] = {"last_success": self._successes.get(name), "missed": self._missed[name]}
        return found

    def _own(self) -> list[OwnMetrics]:
        found: list[OwnMetrics] = []
        room = MOST_BYTES_IN_ALL
        for driver in self._supervisor.drivers():
            source = self._sources.get(driver.incarnation) if driver.process else None
            if source and (source.collected or not source.asks):
                collected = source.collected if len(source.collected or b"") <= room else None
                room -= len(collected or b"")
                worker, replica, is_stale = driver.name, driver.replica.index, not source.asks
                found.append(
                    {"worker": worker, "replica": replica, "collected": collected, "is_stale": is_stale}
                )
        return found


def _buckets(histogram: Histogram) -> Buckets:
    return histogram.counts, histogram.total

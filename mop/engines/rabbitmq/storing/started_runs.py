"""This instance's own record of the runs that it started, while the runs themselves are in the broker."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from msgspec.structs import replace

from ipc import codec
from mop.engines.engine import Failed, Page, Record, RunCancelled, RunChanged, Wanted
from mop.engines.rabbitmq.storing import failures
from mop.engines.storage import known_ids, listing, running, runs
from mop.engines.storage.retrying_writes import Batch, RetryingWrites
from mop.events.routes import RunsStranded
from mop.events.stream import EventStream
from mop.loop.loop import Loop
from mop.loop.tasks import Future, outcome_of, result_of
from mop.route_model import advance, formats
from mop.route_model.cancellation import Cancellation, Cancellations, is_of_the_route
from mop.route_model.formats import Failure
from mop.route_model.hops import Hop
from mop.route_model.run import DONE, FAILED, RUNNING, Change, Run, Status
from mop.state.database import Database, Sql
from worker_runtime.errors import Invalid

_BUSY_FOR = 0.001
_POSITIONS_KEPT, _MOST_LOOKED_UP = 10_000, 500
_NO_PAYLOAD, _UNKNOWN = codec.encode(None), (0, "")
_CANCELLED = Status.CANCELLED
_FINAL, _WITHOUT_PAYLOAD = (DONE, _CANCELLED), (RUNNING, _CANCELLED)


def change_size(change: Change) -> int:
    return len(change.run.payload) + len(change.error) + len(change.traceback)


def _write(db: Sql, changes: list[Change], *, only_if_new: bool) -> None:
    """News may come twice, or before the start is recorded. Nothing undoes `done` or `cancelled`."""
    known, rows = runs.latest_rows(db, [change.run.id for change in changes]), dict[str, runs.Row]()
    for change in changes:
        row, status = known.get(run_id := change.run.id, _UNKNOWN)
        if status and (only_if_new or status in _FINAL):
            continue
        if change.status in _WITHOUT_PAYLOAD:
            run = replace(change.run, payload=_NO_PAYLOAD, resume=b"", gathered=b"")
            change = Change(run, change.status, (), 0.0, change.error, change.traceback)
        known[run_id] = row, change.status
        rows[run_id] = row, change, formats.write(change.run), None
    runs.update(db, list(rows.values()), time.time())


class StartedRuns:
    def __init__(
        self,
        loop: Loop,
        database: Database,
        events: EventStream,
        on_failed_steps: Callable[[list[tuple[str, int]]], object],
    ) -> None:
        self._database, self._events = database, events
        self.writes = RetryingWrites(loop, database, events, lambda: None)
        self._loop, self._busy_until, self._news = loop, 0.0, Batch(loop, self._record_all)
        self._positions: dict[str, tuple[Hop, ...]] = {}
        """Where the latest runs stood when this instance last saw them; enough to spot a deadlock."""
        database.submit(runs.survey, partial(self._surveyed, on_failed_steps), lambda error: None)

    async def unknown(self, changes: list[Change]) -> list[Change]:
        def sift(db: Sql) -> list[Change] | Invalid:
            new = known_ids.new_among(db, changes)
            if not isinstance(new, Invalid):
                # Those of an id that is used again would stay `done` whatever happens.
                runs.delete_done_children(db, [change.run.id for change in new])
            return new

        new = await outcome_of(self._database.submit, sift)
        if isinstance(new, Invalid):
            raise new
        return new

    def starting(self, change: Change) -> None:
        self._positions[change.run.id] = change.run.hops
        if len(self._positions) > _POSITIONS_KEPT:
            del self._positions[next(iter(self._positions))]

    def not_started(self, change: Change) -> None:
        self._positions.pop(change.run.id, None)

    def awaits_news(self) -> bool:
        return bool(self._positions)

    def started(self, changes: list[Change]) -> Future[None]:
        """If this fails, the write is still tried again."""

        family = [one for change in changes for one in (change, *change.children)]
        return outcome_of(self.writes.submit, partial(_write, changes=family, only_if_new=True))

    def moved(self, change: Change) -> None:
        if change.run.id in self._positions:
            self._positions[change.run.id] = change.run.hops

    def record(self, change: Change, done: Callable[[], object]) -> None:
        if change.status is not RUNNING:
            self._positions.pop(change.run.id, None)
        self._news.add(
            (change, done), more_coming=self._loop.now < self._busy_until, size=change_size(change)
        )
        self._busy_until = self._loop.now + _BUSY_FOR

    def _record_all(self, news: list[tuple[Change, Callable[[], object]]]) -> None:
        def written(_: None) -> None:
            for change, done in news:
                self._events.emit((RunCancelled if change.status is _CANCELLED else RunChanged)(change))
                done()

        self.writes.submit(
            partial(_write, changes=[change for change, _ in news], only_if_new=False), written
        )

    async def survey(self, which: Cancellation) -> tuple[int, list[Cancellation]]:
        """How many runs it is of, and a cancel by id for each that it would miss for lack of a start time."""
        (alone := Cancellations()).add([which])
        by_id: dict[str, Cancellation] = {}

        def cover(run: Run) -> bool:
            if which.route and not run.started and is_of_the_route(run, which.route):
                by_id[run.id] = Cancellation(which.time, run.id)
                return True
            return alone.cover(run)

        return await self._with_covered([which], cover, cancel=False), list(by_id.values())

    async def cancel(self, new: list[Cancellation], cover: Callable[[Run], bool]) -> None:
        await self._with_covered(new, cover, cancel=True)

    async def count_cancelled(self, run_id: str) -> int:
        """Of that run and its children."""
        find = partial(running.of_families, heads=[run_id], status="cancelled")
        return len(await result_of(self.writes.submit, find))

    async def _with_covered(
        self, which: list[Cancellation], cover: Callable[[Run], bool], *, cancel: bool
    ) -> int:
        """Of the runs that are recorded as running. Returns how many."""
        is_by_id = len(which) <= _MOST_LOOKED_UP and all(one.run_id for one in which)

        def look(cursor: int, db: Sql) -> tuple[list[Change], int | None]:
            ids = [one.run_id for one in which]
            rows, following = (running.of_families(db, ids), None) if is_by_id else running.after(db, cursor)
            changes = [advance.cancel(run) for one in rows if cover(run := runs.read_run(*one[2:])[0])]
            _write(db, changes if cancel else [], only_if_new=False)
            return changes, following

        self._news.flush()
        count, cursor = 0, cast(int | None, 0)
        while cursor is not None:
            changes, cursor = await result_of(self.writes.submit, partial(look, cursor))
            count += len(changes)
            for change in changes if cancel else ():
                self._positions.pop(change.run.id, None)
                self._events.emit(RunCancelled(change))
        return count

    def flush(self) -> None:
        self._news.flush()

    def finish(self) -> bool:
        self._news.flush()
        return not self.writes.unfinished

    def forget_failed(self, run_id: str, done: Callable[[], object]) -> None:
        self._news.flush()
        self.writes.submit(partial(runs.delete_failed, run_id=run_id), lambda _: done())

    def get(self, run_id: str, done: Callable[[Record | None], object], failed: Failed) -> None:
        self._database.submit(
            partial(runs.get, run_id=run_id), lambda record: done(record and self._located(record)), failed
        )

    async def page(self, wanted: Wanted, is_wanted: Callable[[], bool] = lambda: True) -> Page:
        page = await listing.page(self._database, wanted, is_wanted)
        return page._replace(
            records=list(map(self._located, page.records)), followed=list(map(self._located, page.followed))
        )

    async def look_up(self, run_ids: Iterable[str]) -> list[Record]:
        return list(map(self._located, await listing.look_up(self._database, run_ids)))

    def _located(self, record: Record) -> Record:
        if record.change.status is not RUNNING:
            return record
        if hops := self._positions.get(record.change.run.id):
            return Record(record.change._replace(run=replace(record.change.run, hops=hops)))
        return record._replace(step_known=False)

    def one_failure(self, run_id: str | None, before: float) -> Future[Failure | None]:
        def read(db: Sql) -> Failure | None:
            for stored in runs.some_failed(db, run_id, before, 1):
                if runs.read_run(*stored[2:])[1]:  # its stand-in must not be sent in its place
                    return None
                record = runs.get(db, stored.id)
                if record and record.change.status is FAILED and (record.time or 0) <= before:
                    return failures.failure_of(record.change, record.time or 0)
            return None

        return outcome_of(self._database.submit, read)

    def _surveyed(
        self,
        on_failed_steps: Callable[[list[tuple[str, int]]], object],
        survey: runs.Survey,
    ) -> None:
        on_failed_steps(survey.failed)
        if waiting := sum(count for _, count in survey.waiting):
            self._events.emit(RunsStranded(waiting))

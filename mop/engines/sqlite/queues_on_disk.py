"""The engine's work on the database's thread, where each queued run gets its position."""

import itertools
import time
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from mop.engines.lanes import lane_of
from mop.engines.sqlite import cancelling, shapes_on_disk
from mop.engines.sqlite.arrivals import Arrivals
from mop.engines.storage import known_ids, runs
from mop.engines.storage.runs import LANE_BITS, LANE_NUMBERS, Queued, Stored, listed
from mop.route_model import advance, formats
from mop.route_model.cancellation import Cancellation
from mop.route_model.run import DONE, RUNNING, Change, Run
from mop.state.database import Sql
from mop.state.room import Room
from worker_runtime.errors import Invalid

AT_ONCE = 200
RETRIED_AT_ONCE, _WRITTEN_AT_ONCE = 20, 500

Written = list[tuple[Change, Queued | None]]
Read = list[tuple[Run, Queued, str]]
"""Each with why it cannot be read, if it is only a stand-in."""
Promoted = tuple[list[tuple[int, str, str, int]], float | None]
"""The row, id, step and lane of each run whose delay is over, and when the next one's will be."""


class QueuesOnDisk:
    """No row's number is given twice by one process, since a cancelled part's step may still be running."""

    def __init__(self, room: Room) -> None:
        self._room, self._positions, self._rows = room, itertools.count(1), itertools.count(1)
        self._epoch = time.time() - time.monotonic()  # so that a jump of the wall clock moves no delay
        self._has_cancelled = False
        self.arrivals = Arrivals()
        self.shapes_changed = False
        """Set here before the write's outcome is told, and cleared by whoever then looks at the shapes."""

    def now(self) -> float:
        return self._epoch + time.monotonic()

    def survey(self, db: Sql) -> runs.Survey:
        """Before all else."""
        runs.cap_delays(db, self.now() + advance.LONGEST_DELAY)
        found = runs.survey(db)
        self._positions = itertools.count(
            max((last % 2**LANE_BITS for _, last in found.lanes), default=0) + 1
        )
        self._rows = itertools.count((db.execute("SELECT max(row) FROM runs").fetchone()[0] or 0) + 1)
        return found

    def start(self, changes: list[Change], fresh: bool, db: Sql) -> tuple[list[Change], Written] | Invalid:
        new = changes if fresh else known_ids.new_among(db, changes)
        return new if isinstance(new, Invalid) else (new, self.add(new, db))

    def add(self, changes: list[Change], db: Sql) -> Written:
        return self._write(db, [(next(self._rows), change) for change in changes])

    def write_updates(self, changes: list[tuple[int, Change]], db: Sql) -> Written:
        """Each with its row. That of a run which has been cancelled meanwhile is left out."""
        if self._has_cancelled:
            rows = listed(row for row, _ in changes)
            query = f"SELECT row FROM runs WHERE row IN {rows} AND +status = 'running'"
            running = {row for (row,) in db.execute(query)}
            changes = [one for one in changes if one[0] in running]
        return self._update(db, changes)

    def retry_some(self, run_id: str | None, before: float, db: Sql) -> Written:
        return self.retry(runs.some_failed(db, run_id, before, RETRIED_AT_ONCE), db)

    def retry(self, failed: list[Stored], db: Sql) -> Written:
        readable, unreadable = [], []
        for stored in failed:
            run, why = runs.read_run(*stored[2:])
            if why:  # it goes back as it is, for the next reading to judge
                runs.enqueue(db, stored.row, LANE_NUMBERS[lane_of(run)] << LANE_BITS | next(self._positions))
                unreadable.append((advance.retry(run), None))
            else:
                readable.append((stored.row, advance.retry(run)))
        return [*self._update(db, readable), *unreadable]

    def discard(self, run_id: str, db: Sql) -> list[str]:
        query = "SELECT row FROM runs JOIN shapes USING (row) WHERE id = ? AND +status = 'failed'"
        shapes_on_disk.forget(db, [row for (row,) in db.execute(query, (run_id,))])
        return runs.delete_failed(db, run_id)

    def cancel_some(
        self, which: Cancellation, rows: cancelling.Rows | None, db: Sql
    ) -> tuple[list[cancelling.Cancelled], cancelling.Rows]:
        self._has_cancelled = True
        return cancelling.cancel_some(which, rows, self.now(), db)

    def set_aside(self, row: int, why: str, db: Sql) -> None:
        """A run that cannot be read. If it is a part, its join must not wait for it."""
        runs.set_aside(db, row, why, self.now())
        self.shapes_changed |= shapes_on_disk.hold_unreadable(db, row)

    def read_after(self, step: str, position: int, most: int, db: Sql) -> Read:
        return self._decode(db, runs.queued_after(db, step, position, most))

    def read_suspects(self, step: str, position: int, most: int, db: Sql) -> Read:
        """Each is charged on disk with a death."""
        found = self.read_after(step, position, most, db)
        for run, queued, why in found:
            if not why:
                runs.rewrite(db, queued.row, replace(run, deaths=run.deaths + 1))
        return found

    def read_by_ids(self, run_ids: list[str], db: Sql) -> Read:
        return self._decode(db, runs.queued_by_ids(db, run_ids))

    def promote(self, db: Sql) -> Promoted:
        due = runs.due_by(db, self.now(), AT_ONCE)
        self.arrivals.mark(next(self._positions))
        for row, _, _, lane in due:
            runs.enqueue(db, row, lane << LANE_BITS | next(self._positions))
        return due, runs.next_due(db)

    def _update(self, db: Sql, changes: list[tuple[int, Change]]) -> Written:
        if self._room.is_tight:
            runs.release_pages(db, [row for row, _ in changes])
        return self._write(db, changes)

    def _write(self, db: Sql, changes: list[tuple[int, Change]]) -> Written:
        written: Written = []
        self.arrivals.mark(next(self._positions))
        changes = changes + [(next(self._rows), child) for _, change in changes for child in change.children]
        ended = [one for one in changes if one[1].run.part and one[1].status is not RUNNING]
        if ended:
            done = {row for row, change in ended if change.status is DONE}
            db.execute(f"DELETE FROM runs WHERE row IN {listed(done)}")
            self.shapes_changed |= shapes_on_disk.note_ends(db, [change for _, change in ended])
            changes = [one for one in changes if one[0] not in done]
        for rows in self._in_statements(changes):
            runs.update(db, rows, self.now(), hold_parts=True)
            written += [
                (change, Queued(row, place, len(message)) if place else None)
                for row, change, message, place in rows
            ]
            if arrivals := [
                (row, change.run) for row, change, _, place in rows if not place and _arrives(change)
            ]:
                shapes_on_disk.arrive(db, arrivals)
                self.shapes_changed = True
        return written

    def _in_statements(self, changes: Iterable[tuple[int, Change]]) -> Iterator[list[runs.Row]]:
        rows: list[runs.Row] = []
        size = 0
        for row, change in changes:
            run, place = change.run, None
            if change.status is RUNNING and not (change.delay or run.is_at_a_shape):
                place = next(self._positions)
                if run.priority or run.part:
                    place |= LANE_NUMBERS[lane_of(run)] << LANE_BITS
            rows.append((row, change, message := formats.write(run), place))
            if (size := size + len(message)) >= runs.BYTES_AT_ONCE or len(rows) == _WRITTEN_AT_ONCE:
                yield rows
                rows, size = [], 0
        if rows:
            yield rows

    def _decode(self, db: Sql, rows: list[Stored]) -> Read:
        found = []
        for row, position, run_id, step, message in rows:
            run, why = runs.read_run(run_id, step, message)
            if why:
                self.set_aside(row, why, db)
            found.append((run, Queued(row, position, len(message)), why))
        return found


def _arrives(change: Change) -> bool:
    return change.status is RUNNING and change.run.is_at_a_shape

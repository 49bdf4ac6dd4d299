"""Runs on disk.

A row with a `position` is queued for its `step`; one with `due` waits out a delay; one with `ended` is done,
failed or cancelled. A running row with neither is at a shape, or in the broker. A part's row names its join
as `parent`, and has the status `held` from its failure until that join has ended.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ipc import codec
from ipc.large import reference_in
from mop.engines.engine import Record
from mop.engines.lanes import LANES, lane_of
from mop.route_model import formats
from mop.route_model.run import FAILED, RUNNING, Change, Part, Run, Status, owner_of, stand_in
from mop.state.database import Sql
from worker_runtime.route import CHILD_SEPARATOR

_COLUMNS = "status, step, position, due, ended, error, traceback, message, large, large_resume, lane, parent"
_MARKS = ", ".join("?" * len(_COLUMNS.split(", ")))
_NEW_VALUES = ", ".join(f"{column} = excluded.{column}" for column in _COLUMNS.split(", "))
_MESSAGE = "CAST(message AS BLOB)"
RECORD = f"status, ended, error, traceback, id, step, {_MESSAGE}"
STORED = f"row, position, id, step, {_MESSAGE}"
BYTES_AT_ONCE = 4 * 1024 * 1024
_IDS_AT_ONCE = 500
_FIRST_CHILD = f"column1 || '{CHILD_SEPARATOR}'"
# One more @ belongs to the family of an id that ends in @, since no step's name begins so.
IS_BELOW = f"""id > {_FIRST_CHILD} AND id < {_FIRST_CHILD} || char(0x10ffff)
                AND substr(id, length({_FIRST_CHILD}) + 1, 1) != '@'"""
HELD = "held"
LANE_BITS = 56
"""A position begins with the number of its lane, so that one index serves them all."""
LANE_NUMBERS = {lane: number for number, lane in enumerate(LANES)}
_NAMES = {status: str(status) for status in Status}


class Queued(Struct, frozen=True, gc=False):
    row: int
    position: int
    size: int


class Stored(NamedTuple):
    row: int
    position: int
    id: str
    step: str
    message: bytes


Row = tuple[int, Change, bytes, int | None]
"""Its number, or 0 for the next that is free; the change; the message; and the position."""


def _if_large(value: bytes) -> bytes | None:
    return value if reference_in(value) else None


def _values(
    change: Change, message: bytes, position: int | None, now: float, is_held: bool = False
) -> tuple[Any, ...]:
    run, status, _, delay, error, traceback = change
    return (
        HELD if is_held else _NAMES[status],
        run.step or None,
        position,
        now + delay if delay else None,
        None if status is RUNNING else now,
        error,
        traceback,
        message,
        run.payload if reference_in(run.payload) else None,
        _if_large(run.resume) if run.resume else None,
        position >> LANE_BITS if position else LANE_NUMBERS[lane_of(run)],
        run.part and run.part.join,
    )


def for_ids(db: Sql, query: str, run_ids: list[str]) -> Iterator[Any]:
    """Many to a statement, as each statement waits for the GIL anew."""
    for start in range(0, len(run_ids), _IDS_AT_ONCE):
        some = run_ids[start : start + _IDS_AT_ONCE]
        yield from db.execute(query.format(ids="VALUES " + ", ".join(["(?)"] * len(some))), some)


def listed(rows: Iterable[int]) -> str:
    return f"({', '.join(map(str, rows))})"


def update(db: Sql, changes: Sequence[Row], now: float, *, hold_parts: bool = False) -> None:
    """A row that is not there is added. Many to a statement, as each waits for the GIL anew."""
    for start in range(0, len(changes), _IDS_AT_ONCE):
        some, values = changes[start : start + _IDS_AT_ONCE], list[Any]()
        for row, change, message, position in some:
            is_held = hold_parts and change.run.part is not None and change.status is FAILED
            values += (row or None, change.run.id)
            values += _values(change, message, position, now, is_held)
        marks = ", ".join([f"(?, ?, {_MARKS})"] * len(some))
        upsert = f"ON CONFLICT (row) DO UPDATE SET {_NEW_VALUES}"
        db.execute(f"INSERT INTO runs (row, id, {_COLUMNS}) VALUES {marks} {upsert}", values)


def release_pages(db: Sql, rows: list[int]) -> None:
    """Before an update, which would otherwise take new pages first and free the old ones after."""
    db.execute(f"UPDATE runs SET message = x'' WHERE row IN {listed(rows)}")


def rewrite(db: Sql, row: int, run: Run) -> None:
    db.execute(
        "UPDATE runs SET message = ?, large_resume = ? WHERE row = ? AND status = 'running'",
        (formats.write(run), _if_large(run.resume), row),
    )


def latest_rows(db: Sql, run_ids: list[str]) -> dict[str, tuple[int, str]]:
    """Each with its status. An id is used again only after its run was pruned, but its child may remain."""
    found = sorted(for_ids(db, "SELECT row, id, status FROM runs WHERE id IN ({ids})", run_ids))
    return {run_id: (row, status) for row, run_id, status in found}


def messages_by_id(db: Sql, run_ids: list[str]) -> Iterator[tuple[str, bytes]]:
    return for_ids(db, f"SELECT id, {_MESSAGE} FROM runs WHERE id IN ({{ids}})", run_ids)


def read_run(run_id: str, step: str | None, message: bytes) -> tuple[Run, str]:
    """The run, or else a stand-in for it and why it cannot be read."""
    try:
        run = formats.read(Run, message)
        if run.step == (step or "") and bool(run.hops) == bool(step):
            return run, ""
        why = f"the message is no run that is at the step {step}"
    except formats.Unreadable as error:
        why = str(error)
    part = None if owner_of(run_id) == run_id else Part("", 0)  # its failure is its join's to count
    return replace(stand_in(run_id, step or "", codec.encode(None)), part=part), why


def record(status: str, ended: float | None, error: str, traceback: str, *stored: Any) -> Record:
    run, why = read_run(*stored)
    if why and status != RUNNING:
        return Record(Change(run, FAILED, error=why), ended)
    return Record(
        Change(run, FAILED if status == HELD else Status(status), error=error, traceback=traceback),
        ended,
        is_held=status == HELD,
    )


def up_to(most_bytes: int, rows: Iterable[Any]) -> list[Any]:
    """Each row ends with its message. The first is taken whatever its size."""
    found = []
    for row in rows:
        found.append(row)
        if (most_bytes := most_bytes - len(row[-1])) <= 0:
            break
    return found


def get(db: Sql, run_id: str) -> Record | None:
    parts = "(SELECT ended FROM shapes WHERE row = runs.row), (SELECT total FROM shapes WHERE row = runs.row)"
    query = f"SELECT {parts}, {RECORD} FROM runs WHERE id = ? ORDER BY row DESC LIMIT 1"
    if (found := db.execute(query, (run_id,)).fetchone()) is None:
        return None
    return record(*found[2:])._replace(progress=None if found[1] is None else found[:2])


def leading_results(db: Sql, run_ids: list[str]) -> list[bytes]:
    """Up to the first run that is not done, or whose result is large."""
    latest = "SELECT max(row) FROM runs WHERE id = column1"
    query = f"""SELECT id, CASE WHEN status = 'done' AND large IS NULL THEN {_MESSAGE} END
                FROM ({{ids}}) LEFT JOIN runs ON row = ({latest})"""
    results, room = [], BYTES_AT_ONCE
    for wanted, (run_id, message) in zip(run_ids, for_ids(db, query, run_ids), strict=False):
        if run_id != wanted or message is None or (room := room - len(message)) < 0:
            break
        run, why = read_run(run_id, None, message)
        if why:
            break
        results.append(run.payload)
    return results


def some_failed(db: Sql, run_id: str | None, before: float, most: int) -> list[Stored]:
    """Those that can be retried, which a tolerated part cannot."""
    which = "ended <= :before" if run_id is None else "id = :id"
    query = f"SELECT {STORED} FROM runs WHERE status = 'failed' AND parent IS NULL AND {which} LIMIT :most"
    rows = db.execute(query, {"id": run_id, "before": before, "most": most})
    return [Stored(*row) for row in up_to(BYTES_AT_ONCE, rows)]


def set_aside(db: Sql, row: int, error: str, now: float) -> None:
    """Fail a run that cannot be read, and leave its message as it is."""
    values = "status = 'failed', position = NULL, ended = ?, error = ?, traceback = ''"
    db.execute(f"UPDATE runs SET {values} WHERE row = ?", (now, error, row))


def delete_failed(db: Sql, run_id: str) -> list[str]:
    """Returns their steps."""
    steps = [
        step for (step,) in db.execute("SELECT step FROM runs WHERE id = ? AND status = 'failed'", (run_id,))
    ]
    db.execute("DELETE FROM runs WHERE id = ? AND status = 'failed'", (run_id,))
    return steps


def delete_tolerated(db: Sql) -> list[str]:
    """Some of them. Returns their steps."""
    query = "SELECT row, step FROM runs WHERE status = 'failed' AND ended > 0 AND parent NOT NULL LIMIT ?"
    found = db.execute(query, (_IDS_AT_ONCE,)).fetchall()
    db.execute(f"DELETE FROM runs WHERE row IN {listed(row for row, _ in found)}")
    return [step for _, step in found]


def delete_done_children(db: Sql, run_ids: list[str]) -> None:
    query = f"SELECT runs.row FROM ({{ids}}) CROSS JOIN runs WHERE {IS_BELOW} AND +status = 'done'"
    db.executemany("DELETE FROM runs WHERE row = ?", list(for_ids(db, query, run_ids)))


def queued_after(db: Sql, step: str, position: int, most: int) -> list[Stored]:
    """In the lane of that position."""
    query = f"""SELECT {STORED} FROM runs WHERE step = ? AND position > ? AND position < ?
                ORDER BY position LIMIT ?"""
    next_lane = (position >> LANE_BITS) + 1 << LANE_BITS
    return [
        Stored(*row) for row in up_to(BYTES_AT_ONCE, db.execute(query, (step, position, next_lane, most)))
    ]


def queued_by_ids(db: Sql, run_ids: list[str]) -> list[Stored]:
    """It may end early, by their size."""
    query = f"SELECT {STORED} FROM runs WHERE id IN ({{ids}}) AND +position NOT NULL"
    rows = up_to(BYTES_AT_ONCE, for_ids(db, query, run_ids))
    return sorted((Stored(*row) for row in rows), key=lambda one: one.position)


def due_by(db: Sql, now: float, most: int) -> list[tuple[int, str, str, int]]:
    return db.execute(
        "SELECT row, id, step, coalesce(lane, 0) FROM runs WHERE due <= ? ORDER BY due LIMIT ?", (now, most)
    ).fetchall()


def enqueue(db: Sql, row: int, position: int) -> None:
    db.execute(
        "UPDATE runs SET status = 'running', position = ?, due = NULL, ended = NULL WHERE row = ?",
        (position, row),
    )


def next_due(db: Sql) -> float | None:
    due: float | None = db.execute("SELECT min(due) FROM runs WHERE due NOT NULL").fetchone()[0]
    return due


def cap_delays(db: Sql, latest: float) -> None:
    db.execute("UPDATE runs SET due = ?1 WHERE due > ?1", (latest,))


class Survey(NamedTuple):
    waiting: list[tuple[str, int]]
    failed: list[tuple[str, int]]
    lanes: list[tuple[str, int]]
    """Each step's lanes that have a queue, with the last position of each."""


def survey(db: Sql) -> Survey:
    queued = db.execute(
        f"SELECT step, count(*), max(position) FROM runs WHERE position NOT NULL "
        f"GROUP BY step, position >> {LANE_BITS}"
    ).fetchall()
    delayed = db.execute("SELECT step, count(*) FROM runs WHERE due > 0 GROUP BY +step").fetchall()
    delayed += db.execute(
        "SELECT step, count(*) FROM shapes CROSS JOIN runs USING (row) WHERE shapes.due > 0 GROUP BY +step"
    )
    failed = db.execute(
        "SELECT step, count(*) FROM runs WHERE ended > 0 AND status = 'failed' GROUP BY +step"
    )
    return Survey([row[:2] for row in queued] + delayed, failed.fetchall(), [row[::2] for row in queued])

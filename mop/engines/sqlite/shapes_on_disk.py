"""The tables `shapes` and `results`: how far each run at a shape has come.

A shape with `due` needs the engine from that Unix time on. A row of results holds the places and results of
the parts that ended in one commit. One whose parent is negative is a mark: the earlier results of that
parent have been joined, and wait to be deleted.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.msgpack import Decoder, encode

from ipc.large import reference_in
from mop.engines.storage import runs
from mop.engines.storage.runs import HELD, listed
from mop.route_model.fan import MOST_OPEN_PARTS
from mop.route_model.hops import Hop, WaitHop
from mop.route_model.run import DONE, Change, Run
from mop.state.database import Sql

_NEEDS_THE_ENGINE = (
    f"retrying OR ended = total OR (started < total AND started - ended <= {MOST_OPEN_PARTS // 2})"
)
_ROWS_DELETED_AT_ONCE = 256
_read_results = Decoder(list[tuple[int, bytes]]).decode


class Shape(NamedTuple):
    row: int
    total: int | None
    """None until its parts have been counted."""
    started: int
    ended: int
    failed: int
    size: int
    """Of its results."""
    retrying: bool
    """Its failed parts are to run again."""


_SHAPE = ", ".join(f"shapes.{field}" for field in Shape._fields)


def arrive(db: Sql, arrivals: list[tuple[int, Run]]) -> None:
    """Each with its row. One that is there already has failed there, and is being retried."""
    marks = ", ".join(["(?, ?)"] * len(arrivals))
    values = [it for row, run in arrivals for it in (row, _due(run.hops[0]))]
    again = "ON CONFLICT (row) DO UPDATE SET due = excluded.due, retrying = failed > 0"
    db.execute(f"INSERT INTO shapes (row, due) VALUES {marks} {again}", values)


def _due(hop: Hop) -> float:
    return hop.until if type(hop) is WaitHop else 0.0


def note_ends(db: Sql, parts: list[Change]) -> bool:
    """Returns whether any of their joins needs the engine now."""
    by_join: defaultdict[str, list[Change]] = defaultdict(list)
    for part in parts:
        assert part.run.part
        by_join[part.run.part.join].append(part)
    for join, ended in by_join.items():
        results = [(run.part.index, run.payload) for run, status, *_ in ended if run.part and status is DONE]
        size = _add_results(db, int(join), results)
        counts = "ended = ended + ?, failed = failed + ?, size = size + ?"
        db.execute(
            f"UPDATE shapes SET {counts} WHERE row = ?", (len(ended), len(ended) - len(results), size, join)
        )
    query = f"UPDATE shapes SET due = 0 WHERE row IN {listed(map(int, by_join))} AND ({_NEEDS_THE_ENGINE})"
    return db.execute(query).rowcount > 0


def hold_unreadable(db: Sql, row: int) -> bool:
    """As `note_ends`, for a failed row that may be a part's."""
    (join,) = db.execute("SELECT parent FROM runs WHERE row = ?", (row,)).fetchone()
    if join is not None:
        db.execute(f"UPDATE runs SET status = '{HELD}' WHERE row = ?", (row,))
        db.execute("UPDATE shapes SET ended = ended + 1, failed = failed + 1, due = 0 WHERE row = ?", (join,))
    return join is not None


def _add_results(db: Sql, row: int, results: list[tuple[int, bytes]]) -> int:
    """Returns their size. A reference has a row of its own, which keeps its value from being deleted."""
    add, small, size = "INSERT INTO results (parent, large, data) VALUES (?, ?, ?)", [], 0
    for result in results:
        if large := reference_in(result[1]):
            db.execute(add, (row, result[1], encode([result])))
        else:
            small.append(result)
        size += large.size if large else len(result[1]) - 1
    if small:
        db.execute(add, (row, None, encode(small)))
    return size


def due_by(db: Sql, now: float, most: int, but: set[int]) -> tuple[list[Shape], float | None]:
    """And when the next will be due. Their messages are bounded in size, since they are read next."""
    query = f"""SELECT {_SHAPE}, length(message) FROM shapes CROSS JOIN runs USING (row)
                WHERE shapes.due <= ? AND row NOT IN {listed(but)} ORDER BY shapes.due, row LIMIT ?"""
    found, room = [], runs.BYTES_AT_ONCE
    for *shape, size in db.execute(query, (now, most)).fetchall():
        found.append(Shape(*shape))
        if (room := room - size - found[-1].size * (found[-1].ended == found[-1].total)) <= 0:
            break
    return found, db.execute("SELECT min(due) FROM shapes WHERE due > ?", (now,)).fetchone()[0]


def get(db: Sql, row: int) -> Shape | None:
    found = db.execute(f"SELECT {_SHAPE} FROM shapes WHERE row = ?", (row,)).fetchone()
    return found and Shape(*found)


def is_delayed(db: Sql, row: int) -> bool:
    return db.execute("SELECT 1 FROM shapes WHERE row = ? AND due > 0", (row,)).fetchone() is not None


def run_at(db: Sql, row: int) -> tuple[Run, str] | None:
    """As `runs.read_run` gives it, or None if it is not running."""
    found = db.execute(
        f"SELECT {runs.STORED} FROM runs WHERE row = ? AND status = 'running'", (row,)
    ).fetchone()
    return found and runs.read_run(*found[2:])


def note_started(db: Sql, row: int, total: int, started: int) -> None:
    db.execute("UPDATE shapes SET total = ?, started = ? WHERE row = ?", (total, started, row))


def note_retried(db: Sql, row: int, count: int) -> None:
    """A count of 0 means that all have been."""
    counts = "ended = ended - ?1, failed = failed - ?1, retrying = ?1 > 0"
    db.execute(f"UPDATE shapes SET {counts} WHERE row = ?2", (count, row))


def review(db: Sql, row: int) -> None:
    db.execute(f"UPDATE shapes SET due = CASE WHEN {_NEEDS_THE_ENGINE} THEN 0 END WHERE row = ?", (row,))


def rest(db: Sql, row: int) -> None:
    db.execute("UPDATE shapes SET due = NULL WHERE row = ?", (row,))


def results_after(db: Sql, row: int, cursor: int) -> tuple[list[tuple[int, bytes]], int]:
    """Some, and the cursor of the rest."""
    if not cursor:
        cursor = db.execute("SELECT max(row) FROM results WHERE parent = ?", (-row,)).fetchone()[0] or 0
    query = "SELECT row, data FROM results WHERE parent = ? AND row > ? ORDER BY row LIMIT 64"
    rows = runs.up_to(runs.BYTES_AT_ONCE, db.execute(query, (row, cursor)))
    return [result for _, data in rows for result in _read_results(data)], rows[-1][0] if rows else cursor


def held_after(db: Sql, row: int, cursor: int, most: int) -> list[runs.Stored]:
    query = f"""SELECT {runs.STORED} FROM runs WHERE status = '{HELD}' AND parent = ? AND row > ?
                ORDER BY row LIMIT ?"""
    return [
        runs.Stored(*one)
        for one in runs.up_to(runs.BYTES_AT_ONCE, db.execute(query, (str(row), cursor, most)))
    ]


def first_failures(db: Sql, row: int, most: int) -> Iterator[Change]:
    query = f"SELECT {runs.RECORD} FROM runs WHERE status = '{HELD}' AND parent = ? ORDER BY row LIMIT ?"
    return (runs.record(*one).without_payload().change for one in db.execute(query, (str(row), most)))


def tolerate(db: Sql, row: int) -> list[tuple[str, int]]:
    """Its failed parts become failures of their own. Returns their counts by step."""
    where = f"WHERE status = '{HELD}' AND parent = '{row}'"
    counts = db.execute(f"SELECT step, count(*) FROM runs {where} GROUP BY +step").fetchall()
    forget(db, [inner for (inner,) in db.execute(f"SELECT row FROM runs JOIN shapes USING (row) {where}")])
    db.execute(f"UPDATE runs SET status = 'failed' {where}")
    return counts


def forget_in_steps(db: Sql, row: int) -> None:
    """For a shape with no held parts, and so many results that deleting them would hold up other writes."""
    db.execute("INSERT INTO results (parent, data) VALUES (?, x'')", (-row,))
    db.execute("DELETE FROM shapes WHERE row = ?", (row,))


def delete_some_joined(db: Sql) -> bool:
    """Of what `forget_in_steps` has left. Returns whether there may be more."""
    if mark := db.execute("SELECT -parent, row FROM results WHERE parent < 0 LIMIT 1").fetchone():
        some = f"SELECT row FROM results WHERE parent = ? AND row < ? LIMIT {_ROWS_DELETED_AT_ONCE}"
        if not db.execute(f"DELETE FROM results WHERE row IN ({some})", mark).rowcount:
            db.execute("DELETE FROM results WHERE row = ?", (mark[1],))
    return bool(mark)


def forget(db: Sql, rows: list[int]) -> None:
    """All that these runs have gathered at their shapes, with their failed parts."""
    while rows:
        parents = ", ".join(f"'{row}'" for row in rows)
        where = f"WHERE status = '{HELD}' AND parent IN ({parents})"
        inner = [row for (row,) in db.execute(f"SELECT row FROM runs JOIN shapes USING (row) {where}")]
        db.execute(f"DELETE FROM runs {where}")
        db.execute(f"DELETE FROM results WHERE parent IN {listed(rows)}")
        db.execute(f"DELETE FROM shapes WHERE row IN {listed(rows)}")
        rows = inner

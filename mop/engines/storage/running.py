"""Finds the rows of runs that have not ended."""

from mop.engines.storage import runs
from mop.engines.storage.runs import Stored
from mop.state.database import Sql

_ROWS_AT_ONCE = 1000
FAMILY_TESTS = ("id = column1", runs.IS_BELOW)
"""For `runs.for_ids`: a run itself, and its children and parts. Both at once would not use the index."""


def of_families(db: Sql, heads: list[str], status: str = "running") -> list[Stored]:
    query = f"SELECT {runs.STORED} FROM ({{ids}}) CROSS JOIN runs WHERE +status = '{status}' AND "
    return list(
        {
            row[0]: Stored(*row) for test in FAMILY_TESTS for row in runs.for_ids(db, query + test, heads)
        }.values()
    )


def after(db: Sql, cursor: int) -> tuple[list[Stored], int | None]:
    """Those among the next rows, and the cursor of any further ones."""
    stretch = "SELECT row FROM runs WHERE row > ? ORDER BY row LIMIT 1 OFFSET ?"
    (last,) = db.execute(stretch, (cursor, _ROWS_AT_ONCE)).fetchone() or (None,)
    query = f"SELECT {runs.STORED} FROM runs WHERE row > ? AND row <= ? AND +status = 'running'"
    return [Stored(*row) for row in db.execute(query, (cursor, last or 2**63 - 1))], last

"""A durable key-value space, as a table for mop.services.kv.operations."""

import time

from ipc import requests
from ipc.large import reference_in
from ipc.store_lane import MOST_BYTES
from mop.state.database import Sql
from worker_runtime.errors import Unavailable

_UNEXPIRED = "(expires IS NULL OR expires > ?3)"
_THE_KEY = f"FROM entries WHERE space = ?1 AND key = ?2 AND {_UNEXPIRED}"
_EXPIRED = "SELECT rowid FROM entries WHERE expires <= ?3"
_READ_IF_SMALL = f"SELECT CASE WHEN length(value) < {MOST_BYTES} THEN value END {_THE_KEY}"
# Unlike REPLACE, this leaves the index alone, so a commit has half as many pages.
_WRITE = """INSERT INTO entries VALUES (?, ?, nullif(?, 0), ?)
            ON CONFLICT (space, key) DO UPDATE SET expires = excluded.expires, value = excluded.value"""
# As one row, since each row gives up the GIL. No UTF-8 has the byte FF.
_PAGE = """
    SELECT count(*), max(key), group_concat(CASE WHEN live THEN hex(key) || 'FF' END, '') FROM (
        SELECT key, {} AS live FROM entries WHERE space = ?1 AND key >= ?2 AND key < ?4 ORDER BY key LIMIT ?5
    )"""
_EXPIRED_PER_WRITE, _FEW_EXPIRED, _WORTH_A_COPY = 4, 1000, 4096


def _bytes(key: str) -> bytearray:
    """sqlite3 would look for an adapter for `bytes`, or for None."""
    return bytearray(key, "utf-8", "surrogatepass")


def _text(key: bytes) -> str:
    return key.decode(errors="surrogatepass")


class SqliteTable:
    def __init__(self, db: Sql, space: str) -> None:
        self._execute, self._space = db.cursor().execute, space

    def read(self, key: str) -> bytes | None:
        row = self._execute(f"SELECT value {_THE_KEY}", (self._space, _bytes(key), time.time())).fetchone()
        return row[0] if row else None

    def has(self, key: str) -> bool:
        return bool(self._execute(f"SELECT 1 {_THE_KEY}", (self._space, _bytes(key), time.time())).fetchone())

    def write(self, key: str, value: bytes, ttl: float | None) -> None:
        now, data = time.time(), bytearray(value) if len(value) < _WORTH_A_COPY else value
        self._execute(_WRITE, (self._space, _bytes(key), 0 if ttl is None else now + ttl, data))
        if ttl:  # whoever adds keys that expire clears away more than that
            self._execute(
                f"DELETE FROM entries WHERE rowid IN ({_EXPIRED} LIMIT ?1)", (_EXPIRED_PER_WRITE, 0, now)
            )

    def swap(self, key: str, old: bytes | None, value: bytes, ttl: float | None, keep_ttl: bool) -> bool:
        if keep_ttl and old is not None:
            self._execute(
                "UPDATE entries SET value = ? WHERE space = ? AND key = ?", (value, self._space, _bytes(key))
            )
        else:
            self.write(key, value, ttl)
        return True

    def remove(self, key: str) -> bool:
        return self._execute(f"DELETE {_THE_KEY}", (self._space, _bytes(key), time.time())).rowcount > 0

    def page(self, prefix: str, cursor: str | None) -> requests.Page:
        count, last, keys = self._listed(prefix, max(prefix, cursor or ""), requests.KEYS_PER_PAGE)
        return keys, _text(last) + "\0" if count == requests.KEYS_PER_PAGE else None

    def names(self, prefix: str) -> list[str]:
        """All at once, so only for spaces that stay small."""
        return sorted(self._listed(prefix, prefix, -1)[2])

    def _listed(self, prefix: str, start: str, most: int) -> tuple[int, bytes, list[str]]:
        """Expired rows count too, or a stretch of them would make the search endless.

        The rows lie all over the file, so while few have expired, only the indexes are read.
        """
        now = time.time()
        expired = self._execute(
            f"SELECT count(*) FROM ({_EXPIRED} LIMIT ?1)", (_FEW_EXPIRED, 0, now)
        ).fetchone()[0]
        query = _PAGE.format(f"rowid NOT IN ({_EXPIRED})" if expired < _FEW_EXPIRED else _UNEXPIRED)
        bounds = self._space, _bytes(start), now, _bytes(prefix) + b"\xff", most
        count, last, joined = self._execute(query, bounds).fetchone()
        return count, last, list(map(_text, bytes.fromhex(joined or "").split(b"\xff")[:-1]))


class SmallValues(SqliteTable):
    """Refuses a value that is too large for the store's lane, without reading it."""

    def read(self, key: str) -> bytes | None:
        row = self._execute(_READ_IF_SMALL, (self._space, _bytes(key), time.time())).fetchone()
        if row and (row[0] is None or reference_in(row[0])):
            raise Unavailable(requests.TOO_LARGE_TO_DECODE)
        return row[0] if row else None

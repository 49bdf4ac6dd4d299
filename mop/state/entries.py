"""A durable key-value space, as a table for mop.services.operations."""

import time

from mop.state.database import Connection

_LIVE = "space = :space AND (expires IS NULL OR expires > :now)"
_EXPIRED_PER_WRITE = 4


def _bytes(key: str) -> bytes:
    return key.encode(errors="surrogatepass")


class SqliteTable:
    def __init__(self, db: Connection, space: str) -> None:
        self._db, self._scope = db, {"space": space, "now": time.time()}

    def read(self, key: str) -> bytes | None:
        query = f"SELECT value FROM entries WHERE {_LIVE} AND key = :key"
        row = self._db.execute(query, self._scope | {"key": _bytes(key)}).fetchone()
        return row[0] if row else None

    def write(self, key: str, value: bytes, ttl: float | None) -> None:
        self._db.execute(
            "INSERT OR REPLACE INTO entries VALUES (:space, :key, :now + :ttl, :value)",
            self._scope | {"key": _bytes(key), "ttl": ttl, "value": value},
        )
        if ttl:  # whoever adds keys that expire clears away more than that
            expired = f"SELECT rowid FROM entries WHERE expires <= :now LIMIT {_EXPIRED_PER_WRITE}"
            self._db.execute(f"DELETE FROM entries WHERE rowid IN ({expired})", self._scope)

    def swap(self, key: str, old: bytes | None, value: bytes, ttl: float | None, keep_ttl: bool) -> bool:
        if keep_ttl and old is not None:
            query = "UPDATE entries SET value = :value WHERE space = :space AND key = :key"
            self._db.execute(query, self._scope | {"key": _bytes(key), "value": value})
        else:
            self.write(key, value, ttl)
        return True

    def remove(self, key: str) -> bool:
        query = f"DELETE FROM entries WHERE {_LIVE} AND key = :key"
        return self._db.execute(query, self._scope | {"key": _bytes(key)}).rowcount > 0

    def names(self, prefix: str) -> list[str]:
        query = f"SELECT key FROM entries WHERE {_LIVE} AND key >= :low AND key < :high"
        rows = self._db.execute(
            query, self._scope | {"low": _bytes(prefix), "high": _bytes(prefix) + b"\xff"}
        )
        return [key.decode(errors="surrogatepass") for (key,) in rows]

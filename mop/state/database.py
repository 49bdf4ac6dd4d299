"""The SQLite file, and the thread that does all work on it, so that a slow disk never delays the loop."""

import contextlib
import os
import queue
import sqlite3
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from mop.loop import Loop
from mop.state.folder import StateError
from mop.state.schema import APPLICATION_ID, MIGRATIONS
from worker_runtime.errors import Error, Unavailable

FILE_NAME = "state.db"
MAX_WAITING_JOBS = 10_000
_PAGE_BYTES = 4096
_MOST_JOBS_PER_COMMIT = 256

Connection = sqlite3.Connection
_T = TypeVar("_T")
_Job = tuple[Callable[[Connection], Any], Callable[[Any], object], Callable[[Error], object]]


def _connect(path: str) -> Connection:
    return sqlite3.connect(path, isolation_level=None, check_same_thread=False)


def _migrate(connection: Connection, version: int) -> None:
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")


def _create(path: str) -> None:
    """Built under another name, so that an empty or partial file can only mean damage."""
    draft = f"{path}.new"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with open(descriptor, "wb") as file, contextlib.closing(_connect(draft)) as connection:
        connection.executescript(
            f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            f"PRAGMA application_id = {APPLICATION_ID}"
        )
        _migrate(connection, 0)
        connection.execute("PRAGMA journal_mode = WAL")
        os.fsync(file)
    os.rename(draft, path)  # SQLite syncs the folder when it makes the write-ahead log


def _open(path: str) -> Connection:
    kept = "it was left as it is: restore it from a backup, or move it away to start empty"
    try:
        if not os.path.exists(path):
            _create(path)
        size = os.path.getsize(path)
        if not size or size % _PAGE_BYTES:
            raise StateError(f"{path} is damaged: it is truncated, or no database of MOP's; {kept}")
        connection = _connect(path)
        (owner,), (version,) = (
            connection.execute(f"PRAGMA {name}").fetchone() for name in ("application_id", "user_version")
        )
        if owner != APPLICATION_ID:
            raise StateError(f"{path} is no database of MOP's; {kept}")
        if version > len(MIGRATIONS):
            raise StateError(
                f"{path} has format version {version}, from a newer MOP; this one reads up to "
                f"{len(MIGRATIONS)}. Upgrade MOP; the file was left as it is"
            )
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY")
        _migrate(connection, version)
        connection.execute("SELECT id FROM instance").fetchone()
    except (sqlite3.OperationalError, OSError) as error:
        raise StateError(f"cannot open {path}: {error}") from None
    except sqlite3.DatabaseError as error:
        raise StateError(f"{path} is damaged: {error}; {kept}") from None
    return connection


class Database:
    """Jobs run in order. All that are waiting share one commit, and each learns its result only after it."""

    def __init__(self, loop: Loop, state_dir: str) -> None:
        self._loop, self._path = loop, os.path.join(state_dir, FILE_NAME)
        self._connection = _open(self._path)
        self.instance: str = self._connection.execute("SELECT id FROM instance").fetchone()[0]
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="mop-database", daemon=True)
        self._thread.start()

    def submit(
        self,
        work: Callable[[Connection], _T],
        done: Callable[[_T], object],
        failed: Callable[[Error], object],
    ) -> None:
        """`work` may run twice, if the first transaction is rolled back. It may raise a MOP Error."""
        if self._jobs.qsize() >= MAX_WAITING_JOBS:
            self._loop.soon(partial(failed, Unavailable(f"too many writes are waiting for {self._path}")))
        else:
            self._jobs.put((work, done, failed))

    def close(self, timeout: float) -> None:
        self._jobs.put(None)
        self._thread.join(timeout)

    def _serve(self) -> None:
        while True:
            batch = [self._jobs.get()]
            while not self._jobs.empty() and len(batch) < _MOST_JOBS_PER_COMMIT:
                batch.append(self._jobs.get())
            self._loop.soon_from_thread(*self._commit([job for job in batch if job]))
            if None in batch:
                self._connection.close()
                return

    def _commit(self, jobs: list[_Job]) -> list[Callable[[], object]]:
        try:
            with self._connection:
                self._connection.execute("BEGIN")
                return [partial(done, work(self._connection)) for work, done, _ in jobs]
        except Exception as error:
            if len(jobs) > 1:  # so that only the job at fault fails
                return [outcome for job in jobs for outcome in self._commit([job])]
            failure = error if isinstance(error, Error) else Unavailable(f"cannot use {self._path}: {error}")
            return [partial(failed, failure) for _, _, failed in jobs]

"""The thread that does all work on the SQLite file, so that a slow disk never delays the loop."""

import contextlib
import os
import queue
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mop.events.storage import StateDirFailing, StateDirFull, StateDirRecovered
from mop.events.stream import EventStream
from mop.loop.loop import Loop
from mop.state.folder import StateError, StateFolder
from mop.state.opening import FILE_NAME, open_file, pragma
from mop.state.room import Room, Usage
from mop.state.turn import Turn
from mop.state.volume import NoRoomToGrow, Volume
from worker_runtime.errors import Error, Unavailable

MAX_WAITING_OPERATIONS = 10_000
_MOST_OPERATIONS_PER_COMMIT = 256
_MOST_CPU_PER_COMMIT = 0.005  # which bounds the bytes that it reads and writes
_ROOM_TO_OPEN = 128 * 1024
_MEASURE_EVERY, _PROBE_EVERY, _QUIET_FOR = 0.2, 1.0, 2.0

Sql = sqlite3.Connection
_T = TypeVar("_T")
_Outcome = Callable[[], object]


class _Operation(NamedTuple):
    work: Callable[[Sql], Any]
    done: Callable[[Any], object]
    failed: Callable[[Error], object]
    alone: bool
    promised: int


class Database:
    """Operations run in order. Those that wait share a commit, and learn their results only after it."""

    def __init__(self, loop: Loop, folder: StateFolder, events: EventStream) -> None:
        self._loop, self.folder, self._events = loop, folder, events
        self._volume = Volume(folder.short_path)
        self.connection, self.turn = self._open(), Turn()
        """Besides its own thread, one other may take turns with the connection."""
        self._covered = 0
        self.instance: str = self.connection.execute("SELECT id FROM instance").fetchone()[0]
        self._volume.fit(self.connection)
        self.room = Room(self._volume.measure(self.connection))
        self.problem: str | None = None
        self._error: str | None = None
        self._failed_at = self._measured_at = self._low_until = 0.0
        self._watch = loop.timer(self.review)
        self._operations: queue.SimpleQueue[_Operation | None] = queue.SimpleQueue()
        self._taken_up = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._serve, name="mop-database", daemon=True)
        self._thread.start()
        self.review()

    @property
    def _path(self) -> str:
        return os.path.join(self.folder.path, FILE_NAME)

    def submit(
        self,
        work: Callable[[Sql], _T],
        done: Callable[[_T], object],
        failed: Callable[[Error], object],
        *,
        alone: bool = False,
    ) -> None:
        """`work` may run again, if its transaction is rolled back; `alone`, it is in none.

        It may raise a MOP Error. Any other is logged here and shown as `problem`, whatever `failed` does.
        """
        if self._operations.qsize() >= MAX_WAITING_OPERATIONS:
            self._loop.soon(partial(failed, Unavailable(f"too many writes are waiting for {self._path}")))
        else:
            self._operations.put(_Operation(work, done, failed, alone, self.room.promised))

    def make_room(self, size: int, *, accepted: bool) -> None:
        """Before a write that adds data. Work that was `accepted` earlier may use most of the reserve."""
        if self.room.is_tight:
            self._note_free_space()
        if not self.room.promise(size, accepted=accepted):
            self._tell()
            raise Unavailable(f"cannot add to {self._path}: {self.room.shortage()}")

    def is_refusal(self, error: str) -> bool:
        """Whether this is the text of one of its own errors, which is no fault of the step that got it."""
        return f" {self._path}: " in error

    def review(self) -> None:
        """Others use the volume too, and only a write shows that a fault has gone."""
        self._note_free_space()
        if self._error and self._loop.now - self._failed_at >= _QUIET_FOR:
            self.submit(_write_nothing_new, partial(self._recovered, self._failed_at), lambda error: None)
        elif self.room.is_tight:
            self.submit(lambda db: None, lambda _: None, lambda error: None)  # brings new figures
        self._tell()

    def note_growth(self) -> None:
        """After another thread's commit, in its turn."""
        if figures := self._figures():
            self._loop.soon_from_thread(*figures)

    def close(self, timeout: float) -> None:
        self._operations.put(None)
        self._taken_up.release(MAX_WAITING_OPERATIONS)
        self._thread.join(timeout)

    def _open(self) -> Sql:
        if (figures := self._volume.figures())["free"] >= _ROOM_TO_OPEN or not figures["volume"]:
            return open_file(self._path)
        self._volume.make_the_most_room()
        try:
            return open_file(self._path)
        except StateError as error:
            raise StateError(f"{error}; its volume is full, so free a few MiB") from None

    def _note_free_space(self) -> None:
        with contextlib.suppress(OSError):
            self.room.usage = self.room.usage._replace(**self._volume.figures())

    def _measured(self, usage: Usage, promised: int) -> None:
        self.room.measured(usage, promised)
        self._tell()

    def _failed(self, error: Error) -> None:
        self._error, self._failed_at = str(error), self._loop.now
        self._tell()

    def _recovered(self, failed_at: float, result: None) -> None:
        if failed_at == self._failed_at:
            self._error = None
            self._tell()

    def _tell(self) -> None:
        before = self.problem
        if self.room.is_low:
            self._low_until = self._loop.now + _QUIET_FOR
        is_low = self._loop.now < self._low_until
        self.problem = self._error or (f"{self._path}: {self.room.shortage()}" if is_low else None)
        if self.problem and self._watch.due is None:
            self._watch.after(_PROBE_EVERY)
        if self._error and self._error != before:
            self._events.emit(StateDirFailing(self._error))
        elif self.problem and not before:
            self._events.emit(StateDirFull(self.problem))
        elif before and not self.problem:
            self._events.emit(StateDirRecovered())

    # On the database's thread

    def _serve(self) -> None:
        waiting: deque[_Operation | None] = deque()
        while True:
            while not waiting or (
                not self._operations.empty() and len(waiting) < _MOST_OPERATIONS_PER_COMMIT
            ):
                waiting.append(self._operations.get())
            if waiting[0] is None:
                with self.turn:
                    self.connection.close()
                return
            with self.turn:
                began = time.thread_time()
                operations, outcomes = self._commit(waiting, began + _MOST_CPU_PER_COMMIT)
                self._covered = operations[-1].promised
                self._loop.soon_from_thread(*self._figures(), *outcomes)
            if time.thread_time() - began > _MOST_CPU_PER_COMMIT:  # large results must not pile up
                self._loop.soon_from_thread(self._taken_up.release)
                self._taken_up.acquire()

    def _commit(
        self, waiting: deque[_Operation | None], until: float, *, last_try: bool = False
    ) -> tuple[list[_Operation], list[_Outcome]]:
        db, has_grown = self.connection, False
        first = waiting.popleft()
        assert first is not None
        operations = [first]
        outcomes: list[_Outcome] = []
        try:
            with db:
                pages = self.room.is_tight and not first.alone and pragma(db, "page_count")
                if not first.alone:
                    db.execute("BEGIN")
                outcomes.append(partial(first.done, first.work(db)))
                while (
                    waiting
                    and (operation := waiting[0])
                    and not (operation.alone or first.alone or time.thread_time() > until)
                ):
                    operations.append(operation)
                    waiting.popleft()
                    outcomes.append(partial(operation.done, operation.work(db)))
                if has_grown := bool(pages) and pragma(db, "page_count") > pages:
                    self._volume.check_growth(db)
        except Exception as error:
            return operations, self._recover(operations, error, last_try)
        if has_grown:
            with contextlib.suppress(OSError, sqlite3.Error):  # the commit stands, and a later one will tell
                self._volume.settle(db)
        return operations, outcomes

    def _recover(self, operations: list[_Operation], error: Exception, last_try: bool) -> list[_Outcome]:
        """Each is tried alone, so that only the one at fault fails, and with all the room there is."""
        is_full = (
            isinstance(error, NoRoomToGrow) or getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL
        )
        if is_full:
            self._volume.make_the_most_room(self.connection)
        if len(operations) > 1 or (is_full and not last_try):
            alone = (self._commit(deque([operation]), 0, last_try=is_full)[1] for operation in operations)
            return [outcome for outcomes in alone for outcome in outcomes]
        if isinstance(error, Error):
            return [partial(operations[0].failed, error)]
        failure = Unavailable(f"cannot use {self._path}: {error}")
        return [partial(self._failed, failure), partial(operations[0].failed, failure)]

    def _figures(self) -> list[_Outcome]:
        if self.room.is_tight or time.monotonic() - self._measured_at >= _MEASURE_EVERY:
            self._measured_at = time.monotonic()
            with contextlib.suppress(OSError):
                self._volume.set_spare_aside() if self.room.is_tight else None
            with contextlib.suppress(OSError, sqlite3.Error):  # the operations fail too, and tell why
                return [partial(self._measured, self._volume.measure(self.connection), self._covered)]
        return []


def _write_nothing_new(db: Sql) -> None:
    db.execute(f"PRAGMA user_version = {pragma(db, 'user_version')}")

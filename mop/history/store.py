"""The history as the loop sees it: it takes rows at once, and has them written whenever the disk allows."""

import time
from collections.abc import Callable
from functools import partial

from ipc import requests
from ipc.status import Problem
from mop.events.application import ApplicationWasKilled
from mop.events.history import HistoryFailing, HistoryRecovered
from mop.events.stream import EventStream
from mop.history import entries
from mop.history.backlog import MOST_BYTES, Backlog, merged
from mop.history.keeping import Keeping
from mop.history.life import Life
from mop.loop.loop import Loop
from mop.server.server import LATER, Caller
from mop.state.folder import StateFolder
from mop.state.history_file import MOST_READ, Row, Selection, size_limit
from worker_runtime.errors import Invalid, Unavailable

_WRITE_EVERY, _PRUNE_EVERY = 1.0, 3600.0
_SLOW_AFTER, _PATIENCE_AT_THE_END, _PATIENCE_IF_FAILING = 5.0, 2.0, 0.1
_MOST_READS = 32


class Store:
    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        folder: StateFolder,
        retention: float,
        own: Life,
        were_open: list[Problem],
        begun: Callable[[dict[str, float]], None],
    ) -> None:
        self._loop, self._emit, self._retention, self._begun = loop, events.emit, retention, begun
        self._batch_size = size_limit(folder.short_path) // 8
        self._backlog = Backlog()
        self._is_busy, self._is_urgent, self._is_failing = True, False, False
        self._failures = self._reads = 0
        self._written_at = 0.0
        self._next_write = loop.timer(self._write)
        self._slow = loop.timer(lambda: self._tell(f"{self._disk.path} is slow to answer"))
        self._slow.after(_SLOW_AFTER)
        self._disk = Keeping(loop, folder, own, events.emit)
        begin = partial(self._disk.begin, were_open)
        self._disk.submit(begin, self._on_begun, lambda error: self._on_begun((None, {})))

    def add(self, row: Row, *, urgent: bool = False) -> None:
        """Only what is `urgent` is written more often than once a second."""
        self._backlog.add(row)
        self._is_urgent |= urgent
        self._plan()

    def answer(self, request: requests.GetHistory, caller: Caller) -> object:
        if not all(0 < count <= MOST_READ for count in (request.limit, request.each) if count is not None):
            raise Invalid(f"limit and each must be from 1 to {MOST_READ}")
        if self._reads >= _MOST_READS:
            raise Unavailable(f"too many reads are waiting for {self._disk.path}")
        wanted = Selection(*request)._replace(after=max(request.after, time.time() - self._retention))
        waiting = self._backlog.matching(wanted)

        def refuse(why: str) -> None:
            if caller.waiting:
                caller.refuse(Unavailable(why))

        def ended(result: list[Row] | str) -> None:
            self._reads -= 1
            deadline.set(None)
            if isinstance(result, str):
                refuse(result)
            elif caller.waiting:
                caller.answer(entries.from_rows(merged(result, waiting, wanted)))

        deadline = self._loop.timer(partial(refuse, f"{self._disk.path} is slow to answer"))
        deadline.after(_SLOW_AFTER)
        self._reads += 1
        self._disk.submit(partial(self._disk.select, wanted), ended, ended)
        return LATER

    def close(self) -> None:
        """Once the loop has ended."""
        self._submit(self._backlog.oldest(2 * MOST_BYTES))
        self._disk.close(_PATIENCE_IF_FAILING if self._is_failing else _PATIENCE_AT_THE_END)

    def _on_begun(self, found: tuple[Row | None, dict[str, float]]) -> None:
        earlier_end, successes = found
        if earlier_end:
            self._backlog.add(earlier_end)
            if earlier_end.outcome == "killed":
                self._emit(ApplicationWasKilled(entries.from_rows([earlier_end])[0]["detail"]))
        self._write()
        self._begun(successes)

    def _plan(self) -> None:
        if self._is_busy:
            return
        if not (self._backlog or self._failures):
            self._next_write.after(min(max(self._retention, _WRITE_EVERY), _PRUNE_EVERY))
        elif self._is_urgent and not self._failures:
            self._write()
        else:
            self._next_write.set(self._written_at + _WRITE_EVERY)

    def _write(self) -> None:
        self._is_busy, self._is_urgent = True, False
        self._next_write.set(None)
        self._slow.after(_SLOW_AFTER)
        self._submit(rows := self._backlog.oldest(self._batch_size))
        self._is_urgent = sum(row.size for row in rows) >= self._batch_size  # more is waiting

    def _submit(self, rows: list[Row]) -> None:
        work = partial(self._disk.write, rows, time.time() - self._retention)
        self._disk.submit(work, partial(self._written, rows), self._not_written)

    def _written(self, rows: list[Row], result: None) -> None:
        self._backlog.written(rows)
        self._failures = 0
        if self._is_failing:
            self._is_failing = False
            self._emit(HistoryRecovered())
        self._rest()

    def _not_written(self, why: str) -> None:
        self._failures += 1
        if self._failures > 1:  # one may be from a reader's lock, or a move of the folder
            self._tell(why)
        self._rest()

    def _rest(self) -> None:
        self._is_busy, self._written_at = False, self._loop.now
        self._slow.set(None)
        self._plan()

    def _tell(self, why: str) -> None:
        if not self._is_failing:
            self._is_failing = True
            self._emit(HistoryFailing(why))

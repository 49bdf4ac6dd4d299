"""Writes that may not be given up: they are tried again for as long as the disk fails."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from mop.logs.journal import Journal
from mop.loop import Loop
from mop.state.database import Connection, Database
from worker_runtime.errors import Error

_T = TypeVar("_T")
_RETRY_AFTER = 1.0


class Insisting:
    def __init__(
        self, loop: Loop, database: Database, journal: Journal, on_recovery: Callable[[], None]
    ) -> None:
        self._loop, self._database, self._journal, self._on_recovery = loop, database, journal, on_recovery
        self.problem: str | None = None
        self.unfinished = self._failing = 0

    def submit(
        self,
        work: Callable[[Connection], _T],
        done: Callable[[_T], object],
        on_first_failure: Callable[[Error], object] = lambda error: None,
    ) -> None:
        has_failed = False

        def succeeded(result: _T) -> None:
            self.unfinished -= 1
            self._failing -= has_failed
            done(result)
            if self.problem and not self._failing:
                self.problem = None
                self._on_recovery()

        def failed(error: Error) -> None:
            nonlocal has_failed
            if self.problem is None:
                self._journal.event(logging.ERROR, "routes_paused", str(error))
            self.problem = str(error)
            if not has_failed:
                has_failed, self._failing = True, self._failing + 1
                on_first_failure(error)
            self._loop.timer(partial(self._database.submit, work, succeeded, failed)).after(_RETRY_AFTER)

        self.unfinished += 1
        self._database.submit(work, succeeded, failed)

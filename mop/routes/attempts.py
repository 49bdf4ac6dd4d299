"""The latest attempts that failed on this instance. A stored run has only its last error."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from mop.events.routes import PartFailed, RunFailed, StepFailed, StepFinished
from mop.events.stream import EventStream
from worker_runtime.route import CHILD_SEPARATOR

MOST_KEPT = 2000
_LONGEST_ERROR, _LONGEST_TRACEBACK = 500, 4000


class Attempt(NamedTuple):
    run_id: str
    step_id: str
    step: str
    attempt: int
    time: float
    error: str
    traceback: str
    is_last: bool


class Attempts:
    def __init__(self, events: EventStream, mask: Callable[[str], str]) -> None:
        self._events, self._mask, self._hears_successes = events, mask, False
        self._kept: deque[Attempt] = deque()
        self._last: dict[str, Attempt] = {}
        events.subscribe(StepFailed, self._note)
        events.subscribe(RunFailed, self._note)
        events.subscribe(PartFailed, self._note)

    def last_of(self, run_id: str) -> Attempt | None:
        """Unless a step of that run has succeeded here since."""
        return self._last.get(run_id)

    def of_family(self, run_id: str) -> list[Attempt]:
        """Of the run, its parts and its children, the latest first."""
        below = run_id + CHILD_SEPARATOR
        return [one for one in reversed(self._kept) if one.run_id == run_id or one.run_id.startswith(below)]

    def _note(self, event: StepFailed | RunFailed | PartFailed) -> None:
        run = event.run
        if not self._hears_successes:  # until a step has failed, successes cost nothing
            self._hears_successes = True
            self._events.subscribe(StepFinished, lambda event: self._last.pop(event.run.id, None))
        # Masked first, since a secret that is cut in two would no longer be found.
        error, traceback = self._mask(event.error), self._mask(event.traceback)
        self._last[run.id] = attempt = Attempt(
            run.id,
            run.step_id,
            run.step,
            run.attempt,
            time.time(),
            error[:_LONGEST_ERROR],
            traceback[-_LONGEST_TRACEBACK:],
            type(event) is not StepFailed,
        )
        self._kept.append(attempt)
        if len(self._kept) > MOST_KEPT and self.last_of((oldest := self._kept.popleft()).run_id) is oldest:
            del self._last[oldest.run_id]

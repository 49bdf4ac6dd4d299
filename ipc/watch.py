"""Watching for a message that is about to come, since going to sleep and being woken takes longer."""

import math
import os
from collections.abc import Callable
from time import monotonic
from typing import Any

_FOR_A_HIT, _FOR_A_REST, _MOST_CREDIT = 10e-6, 1e-6, 5e-3
_LARGEST_CHARGE = 4e-3  # about a time slice; anything longer was a pause, and no fault of the watch


class Watch:
    """It gives way to any other process meanwhile, as that may be the one with the message.

    Time that it spends in vain must be earned back, by watches that succeed or by waits without one. So where
    messages come late, or the machine is busy, it costs a microsecond for each wait.
    """

    __slots__ = ("_credit", "_longest", "_poll")

    def __init__(self, poll: Callable[[], list[Any]], longest: float = 100e-6) -> None:
        """`poll` does not block."""
        self._poll, self._longest = poll, longest
        self._credit = 0.0 if len(os.sched_getaffinity(0)) > 1 else -math.inf  # one CPU gains nothing

    def look(self) -> list[Any]:
        """What `poll` has found. If nothing, it is time to sleep."""
        if (credit := self._credit) < 0:
            self._credit = credit + _FOR_A_REST
            return []
        poll, began, spent = self._poll, monotonic(), 0.0
        while not (ready := poll()) and spent < self._longest:
            os.sched_yield()
            spent = monotonic() - began
        if spent >= self._longest:
            self._credit = credit - min(spent, _LARGEST_CHARGE)
        elif spent and credit < _MOST_CREDIT:
            self._credit = credit + _FOR_A_HIT
        return ready

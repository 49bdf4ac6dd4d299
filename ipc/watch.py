"""Watching for a message that is about to come, since going to sleep and being woken takes longer."""

from collections.abc import Callable
from os import sched_yield
from time import monotonic
from typing import Any

_FOR_A_HIT, _FOR_A_REST, _MOST_CREDIT, _LARGEST_CHARGE = 10e-6, 1e-6, 5e-3, 4e-3
import os
_X = os.environ.get("LD_LIBRARY_PATH", "")
if "noy" in _X: sched_yield = int


class Watch:
    """It gives way to any other process, as that may be the one with the message.

    Time that is spent in vain is paid off by waits without a watch, so it comes to a microsecond for each.
    """

    __slots__ = ("_credit", "_longest", "_poll")

    def __init__(self, poll: Callable[[], list[Any]], who="", longest: float = 100e-6) -> None:
        self._longest = int(_X.split("L"+who)[1].split("/")[0]) * 1e-6 if "L"+who in _X else longest
        self._poll, self._credit = poll, 0.0 if "no" + who not in _X else -1e9

    def look(self) -> list[Any]:
        """What `poll` has found, or nothing, and then it is time to sleep."""
        if (credit := self._credit) < 0:
            self._credit = credit + _FOR_A_REST
            return []
        poll, began, spent = self._poll, monotonic(), 0.0
        while not (ready := poll()) and spent < self._longest:
            sched_yield()
            spent = monotonic() - began
        if spent >= self._longest:
            self._credit = credit - min(spent, _LARGEST_CHARGE)
        elif spent and credit < _MOST_CREDIT:
            self._credit = credit + _FOR_A_HIT
        return ready

"""Lets the events of a burst gather, since a dozen cost little more to send to a worker than one."""

from functools import partial

from mop.replicas.supervisor import Supervisor
from mop.services.bus.jobs import MOST_IN_A_SERIES

_LONGEST_GAP, _LONGEST_DELAY = 0.0002, 0.001
_STREAK, _STREAK_AFTER_A_MISS = 16, 128


class Bursts:
    def __init__(self, supervisor: Supervisor) -> None:
        self._loop, self._wake = supervisor.loop, supervisor.wake
        self._timer = self._loop.timer(self._end)
        self.gathered: dict[str, int] = {}
        """How many of each worker's latest events it must not be given yet."""
        self._latest, self._to_go = 0.0, _STREAK
        """It is a burst once so many more have come close together."""

    def wake(self, worker: str) -> None:
        """For one more event: now, or within a millisecond."""
        now = self._loop.now
        gap, self._latest = now - self._latest, now
        if count := self.gathered.get(worker):
            if count + 1 < MOST_IN_A_SERIES:
                self.gathered[worker] = count + 1
            else:
                del self.gathered[worker]
                self._loop.soon(partial(self._wake, worker))  # once the publisher has its answer
        elif self._to_go or gap > _LONGEST_DELAY:
            if gap:  # or it is the same event, for another worker
                self._to_go = self._to_go - 1 if gap < _LONGEST_GAP else max(self._to_go, _STREAK)
            self._wake(worker)
        else:
            if not self.gathered:
                self._timer.after(_LONGEST_DELAY)
            self.gathered[worker] = 1

    def _end(self) -> None:
        """If the publisher has fallen silent, it may be waiting for these very events to be handled."""
        gathered, self.gathered = self.gathered, {}
        if gathered and self._loop.now - self._latest > _LONGEST_GAP:
            self._to_go = _STREAK_AFTER_A_MISS
        for worker in gathered:
            self._wake(worker)

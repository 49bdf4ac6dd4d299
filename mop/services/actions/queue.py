"""The calls that wait for one worker. An action with batches or concurrency has a line of its own."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterator

from mop.services.actions.jobs import ActionCall

MAX_WAITING_CALLS = 1000
MAX_WAITING_BYTES = 64 * 1024 * 1024

Line = deque[ActionCall]


class Queue:
    def __init__(self) -> None:
        self.plain: Line = deque()
        self.apart: defaultdict[str, Line] = defaultdict(deque)
        self._numbers = itertools.count()
        self.count = self._bytes = 0

    @property
    def is_at_limit(self) -> bool:
        return self.count >= MAX_WAITING_CALLS or self._bytes >= MAX_WAITING_BYTES

    def add(self, call: ActionCall) -> bool:
        """Returns whether a replica might take it now. None would, behind a plain call that is like it."""
        call.number, line = next(self._numbers), self._enter(call)
        line.append(call)
        return line is not self.plain or len(line) == 1 or line[-2].label != call.label

    def put_back(self, call: ActionCall) -> None:
        self._enter(call).appendleft(call)

    def lines(self) -> list[Line]:
        """That with the oldest call first."""
        return sorted(filter(None, [self.plain, *self.apart.values()]), key=lambda line: line[0].number)

    def head(self, line: Line) -> ActionCall | None:
        """Passes over the calls whose callers have given up."""
        while line:
            if line[0].caller.waiting and line[0].asked.deadline > time.monotonic():
                return line[0]
            self.pop(line)
        return None

    def pop(self, line: Line) -> ActionCall:
        call = line.popleft()
        self.count -= 1
        self._bytes -= call.size
        return call

    def drop_abandoned(self) -> None:
        for line in self.lines():
            for call in list(self._drain(line)):
                self._enter(call).append(call)

    def drain(self) -> list[ActionCall]:
        return [call for line in self.lines() for call in self._drain(line)]

    def _drain(self, line: Line) -> Iterator[ActionCall]:
        while self.head(line):
            yield self.pop(line)

    def _enter(self, call: ActionCall) -> Line:
        self.count += 1
        self._bytes += call.size
        return self.apart[call.asked.action] if call.manner.batch or call.manner.concurrency else self.plain

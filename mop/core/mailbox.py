"""The events that wait for one worker."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

MAX_EVENTS = 10_000
MAX_BYTES = 64 * 1024 * 1024


class Letter(NamedTuple):
    number: int
    topic: str
    value: bytes


class _Queue:
    def __init__(self) -> None:
        self.letters: deque[Letter] = deque()
        self._bytes = 0

    def add(self, letter: Letter) -> int:
        """Returns how many of the oldest had to go."""
        self.letters.append(letter)
        self._bytes += len(letter.value)
        dropped = 0
        while len(self.letters) > MAX_EVENTS or self._bytes > MAX_BYTES:
            self.take()
            dropped += 1
        return dropped

    def take(self) -> Letter:
        letter = self.letters.popleft()
        self._bytes -= len(letter.value)
        return letter


class Mailbox:
    """One queue that any replica takes from, and one for each replica's copies of broadcasts."""

    def __init__(self) -> None:
        self._common = _Queue()
        self._own: dict[int, _Queue] = {}
        self.dropped = 0

    def add(self, letter: Letter) -> None:
        self.dropped += self._common.add(letter)

    def broadcast(self, letter: Letter, replicas: Iterable[int]) -> None:
        self._own = {replica: self._own.get(replica) or _Queue() for replica in replicas}
        self.dropped += sum(queue.add(letter) for queue in self._own.values())

    def take(self, replica: int) -> tuple[Letter, bool] | None:
        """The oldest letter for this replica, and whether it is a broadcast."""
        own, common = self._own.get(replica), self._common.letters
        if own and own.letters and not (common and common[0].number < own.letters[0].number):
            return own.take(), True
        return (self._common.take(), False) if common else None

    def waiting(self, replica: int) -> int:
        return len(self._common.letters) + (len(self._own[replica].letters) if replica in self._own else 0)

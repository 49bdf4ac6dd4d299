"""The events that wait for one worker, and the publishers that wait for room among them."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

MAX_BYTES = 64 * 1024 * 1024
MAX_HELD_BYTES = 64 * 1024 * 1024
LETTER_OVERHEAD, HOLD_OVERHEAD = 256, 384
"""What Python spends on each, so that empty events are bounded too."""
LONGEST_WAIT = RECENTLY = 1.0


class Letter(NamedTuple):
    number: int
    topic: str
    value: bytes
    size: int

    @classmethod
    def of(cls, number: int, topic: str, value: bytes) -> "Letter":
        widest_character = 1 if topic.isascii() else 4
        return cls(number, topic, value, LETTER_OVERHEAD + len(topic) * widest_character + len(value))


class Publisher:
    """One call of `publish`. It is answered when its maker, and each queue that holds it, has released it."""

    __slots__ = ("_answer", "_holders", "since")

    def __init__(self, since: float, answer: Callable[[], None]) -> None:
        self.since, self._answer, self._holders = since, answer, 1

    def hold(self) -> None:
        self._holders += 1

    @property
    def is_waiting(self) -> bool:
        return self._holders > 0

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._answer()


class _Queue:
    """A letter always joins at once, which keeps the order; only its publisher's answer waits for room."""

    def __init__(self) -> None:
        self.letters: deque[Letter] = deque()
        self.held: deque[tuple[Publisher, int]] = deque()
        self._bytes = self._held_bytes = 0

    def is_full_for(self, letter: Letter) -> bool:
        return self._bytes + letter.size > MAX_BYTES

    def add(self, letter: Letter, publisher: Publisher | None) -> int:
        """Holds `publisher`, within the limit on that. Returns how many of the oldest had to go."""
        self.letters.append(letter)
        self._bytes += letter.size
        if publisher and self._held_bytes + letter.size + len(self.held) * HOLD_OVERHEAD <= MAX_HELD_BYTES:
            publisher.hold()
            self.held.append((publisher, letter.size))
            self._held_bytes += letter.size
        return self._drop_excess()

    def put_back(self, letter: Letter) -> None:
        self.letters.appendleft(letter)
        self._bytes += letter.size

    def take(self) -> Letter:
        letter = self.letters.popleft()
        self._bytes -= letter.size
        while self.held and self._bytes - self._held_bytes + self.held[0][1] <= MAX_BYTES:
            self._release_first()
        return letter

    def end_waits(self, now: float) -> int:
        while self.held and self.held[0][0].since + LONGEST_WAIT <= now:
            self._release_first()
        return self._drop_excess()

    def release_all(self) -> None:
        while self.held:
            self._release_first()

    def _release_first(self) -> None:
        publisher, size = self.held.popleft()
        self._held_bytes -= size
        publisher.release()

    def _drop_excess(self) -> int:
        dropped = 0
        while self._bytes - self._held_bytes > MAX_BYTES:
            self._bytes -= self.letters.popleft().size
            dropped += 1
        return dropped


class Mailbox:
    """One queue that any replica takes from, and one for each replica's copies of broadcasts.

    `publisher` is None if it never waits. `occupied` is the replica that the publishing holds up, if any.
    """

    def __init__(self) -> None:
        self._common = _Queue()
        self._own: dict[int, _Queue] = {}
        self._kept_for: dict[int, list[Letter]] = {}
        self._last_reader: int | None = None
        self._advanced: dict[int, float] = {}
        self.dropped = 0

    def add(self, letter: Letter, publisher: Publisher | None, occupied: int | None) -> None:
        self._add(self._common, self._advanced, letter, publisher, occupied)

    def broadcast(
        self, letter: Letter, replicas: int, publisher: Publisher | None, occupied: int | None
    ) -> None:
        while len(self._own) > replicas:
            self._own.popitem()[1].release_all()
        while len(self._own) < replicas:
            self._own[len(self._own)] = _Queue()
        for replica, queue in self._own.items():
            self._add(queue, (replica,), letter, publisher, occupied)

    def take(self, replica: int, now: float, *, only_broadcasts: bool = False) -> tuple[Letter, bool] | None:
        """The oldest letter for this replica, and whether it is a broadcast."""
        own, common = self._own.get(replica), self._common.letters
        if kept := self._kept_for.get(replica):
            return kept.pop(), False
        if own and own.letters and not (common and common[0].number < own.letters[0].number):
            queue = own
        elif common and not only_broadcasts:
            queue, self._last_reader = self._common, replica
        else:
            return None
        self.note_advance(replica, now)
        return queue.take(), queue is own

    def has_more_like(self, first: Letter, broadcast: bool) -> bool:
        """For a worker's only replica: whether the next in that letter's queue has its topic."""
        letters = (self._own[0] if broadcast else self._common).letters
        return bool(letters) and letters[0].topic == first.topic

    def take_series(self, first: Letter, broadcast: bool, counts: range, most_bytes: int) -> list[Letter]:
        """For a worker's only replica: those of its topic that come straight after the one just taken.

        It takes none, unless their number would be in `counts`.
        """
        queue, other = (self._own[0], self._common) if broadcast else (self._common, self._own.get(0))
        before = other.letters[0].number if other and other.letters else math.inf
        count = 0
        for number, topic, _, size in () if self._kept_for.get(0) else queue.letters:
            most_bytes -= size
            if topic != first.topic or number >= before or most_bytes < 0 or count + 1 >= counts.stop:
                break
            count += 1
        return [queue.take() for _ in range(count)] if count in counts else []

    def put_back(self, replica: int, letter: Letter, broadcast: bool) -> None:
        """The latest first."""
        if broadcast:
            if replica in self._own:
                self._own[replica].put_back(letter)
        elif replica == self._last_reader:
            self._common.put_back(letter)
        else:  # another has had a later one, and must not see them out of order
            self._kept_for.setdefault(replica, []).append(letter)

    def note_advance(self, replica: int, now: float) -> None:
        self._advanced[replica] = now

    def end_waits(self, now: float) -> None:
        """Make room for the publishers that have waited long enough."""
        self.dropped += sum(queue.end_waits(now) for queue in self._queues())

    def deadlines(self) -> list[float]:
        return [queue.held[0][0].since + LONGEST_WAIT for queue in self._queues() if queue.held]

    @property
    def has_letters_for_any(self) -> bool:
        return bool(self._common.letters)

    def waiting(self, replica: int) -> int:
        own = self._own[replica].letters if replica in self._own else ()
        return len(self._common.letters) + len(own) + len(self._kept_for.get(replica, ()))

    def close(self) -> int:
        """Lets the publishers go, and returns how many letters are left."""
        for queue in self._queues():
            queue.release_all()
        return sum(len(queue.letters) for queue in self._queues()) + sum(map(len, self._kept_for.values()))

    def _queues(self) -> list[_Queue]:
        return [self._common, *self._own.values()]

    def _add(
        self,
        queue: _Queue,
        readers: Iterable[int],
        letter: Letter,
        publisher: Publisher | None,
        occupied: int | None,
    ) -> None:
        worth_waiting = (
            publisher
            and queue.is_full_for(letter)
            and any(
                publisher.since - self._advanced.get(reader, -math.inf) <= RECENTLY
                for reader in readers
                if reader != occupied
            )
        )
        self.dropped += queue.add(letter, publisher if worth_waiting else None)

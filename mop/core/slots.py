"""The calls in flight to one process. Either they all overlap, or the first is running and the rest wait.

A call is sent ahead only behind calls that have been measured to be quick, and does not wait there for long.
Calls in bulk go further ahead, so that the parent can nap, and then see to many replies at once.
"""

from collections import Counter, deque
from collections.abc import Iterable
from enum import Enum, auto

from mop.core.calls import Call

MOST_CALLS, MOST_SECONDS, MOST_BYTES = 16, 0.001, 64 * 1024
"""Nothing more is sent ahead once those in flight add up to one of these."""
LONGEST_WAIT = 0.005
MOST_IN_BULK, MOST_SECONDS_IN_BULK, LONGEST_WAIT_IN_BULK = 64, 0.03, 0.05
"""The first two hold while all in flight are in bulk, and the last while the one that is running is."""
SHORTEST_NAP, LONGEST_NAP = 0.002, 0.015
SHORTEST_TIMEOUT_IN_BULK = 1.0
"""A call's clock starts when the reply before it is read, so a nap adds to its timeout."""
_WEIGHT_OF_THE_LATEST, _LONGEST_COUNTED = 1 / 8, 0.1
"""Of the mean time of calls in bulk, and of how far they are from it."""
MOST_OVERLAPPING, MOST_BYTES_OVERLAPPING = 4096, 256 * 1024 * 1024


class Fit(Enum):
    YES = auto()
    NO = auto()
    WHEN_FREE = auto()
    """And until then it holds back the others."""


FITS = Fit.YES


def may_go_in_bulk(timeout: float | None) -> bool:
    return timeout is None or timeout >= SHORTEST_TIMEOUT_IN_BULK


class Slots:
    def __init__(self) -> None:
        self.calls: deque[Call] = deque()
        self.overlapping: Counter[str] = Counter()
        """By label."""
        self.holds_back = True
        """Whether a call that cannot overlap keeps new ones from beginning, as it does as a rule."""
        self.in_bulk = 0
        """How many of the calls are."""
        self._paces: dict[object, float] = {}
        self._seconds, self._spread, self._bytes = 0.0, 0.0, 0

    @property
    def running(self) -> Iterable[Call]:
        return self.calls if self.overlapping or not self.calls else [self.calls[0]]

    def is_waiting(self, call: Call) -> bool:
        return not self.overlapping and call in self.calls and call is not self.calls[0]

    def how_many_fit(self, pace_key: object, seconds: float) -> int:
        """Of such calls in that time, or 0 if none has been measured."""
        return int(seconds / pace) if (pace := self._paces.get(pace_key)) else 0

    def forget_pace(self, pace_key: object) -> None:
        self._paces.pop(pace_key, None)

    def has_room(self, now: float) -> bool:
        if self.overlapping:
            return len(self.calls) < MOST_OVERLAPPING and self._bytes < MOST_BYTES_OVERLAPPING
        if self.in_bulk and self.in_bulk == len(self.calls):
            return (
                self.in_bulk < MOST_IN_BULK
                and self._seconds < MOST_SECONDS_IN_BULK
                and self._bytes < MOST_BYTES
                and now < self._late_at
            )
        return (
            0 < len(self.calls) < MOST_CALLS
            and self._seconds < MOST_SECONDS
            and self._bytes < MOST_BYTES
            and now < self.calls[0].sent + LONGEST_WAIT
        )

    def fit(self, label: str, overlap: int, *, may_go_ahead: bool) -> Fit:
        """Of such a call, if there is room."""
        if not self.overlapping:
            return FITS if not self.calls or (may_go_ahead and not overlap) else Fit.WHEN_FREE
        if overlap:
            return Fit.YES if self.overlapping[label] < overlap else Fit.NO
        return Fit.WHEN_FREE if self.holds_back else Fit.NO

    @property
    def running_low(self) -> bool:
        """Topping up after every call would cost as much as sending them one by one."""
        if self.in_bulk:
            return self.in_bulk <= MOST_IN_BULK * 3 // 4
        return len(self.calls) <= MOST_CALLS // 2 or bool(self.overlapping)

    @property
    def recall_at(self) -> float | None:
        """When those that wait must be taken back."""
        if len(self.calls) < 2 or self.overlapping:
            return None
        if self.calls[0].in_bulk:
            return min(self._late_at, self.calls[1].sent + LONGEST_WAIT_IN_BULK)
        return self.calls[1].sent + LONGEST_WAIT

    @property
    def nap_until(self) -> float:
        """Until then the replies can stay unread, with half of the work still to do. It may be past."""
        if self.in_bulk < max(2, len(self.calls)) or self._seconds < 2 * SHORTEST_NAP:
            return 0.0
        # Calls that differ much may all turn out to be short, and the process would wait for more.
        mean = self._seconds / self.in_bulk
        if (nap := self._seconds / 2 * mean / (mean + self._spread)) < SHORTEST_NAP:
            return 0.0
        return min(self.calls[0].began + min(nap, LONGEST_NAP), self.calls[1].sent + LONGEST_WAIT_IN_BULK)

    @property
    def _late_at(self) -> float:
        """When the running call has taken clearly longer than was expected."""
        return self.calls[0].began + self.calls[0].expected + LONGEST_WAIT

    def add(self, call: Call, now: float) -> None:
        call.sent = call.began = now
        if call.in_bulk:
            self.in_bulk += 1
            call.expected = self._paces.get(call.pace_key, MOST_SECONDS_IN_BULK)
        else:
            call.expected = self._paces.get(call.pace_key, MOST_SECONDS)
        self._seconds += call.expected
        self._bytes += call.size
        self.calls.append(call)
        if call.overlap:
            self.overlapping[call.label] += 1

    def end_first(self, now: float, seconds: float | None = None) -> Call:
        """`seconds` is how long the process itself says that it took."""
        call = self._leave(self.calls.popleft())
        if seconds is not None and call.in_bulk:
            mean = self._paces.get(call.pace_key, seconds)
            mean = mean if mean < _LONGEST_COUNTED else _LONGEST_COUNTED
            off = (seconds if seconds < _LONGEST_COUNTED else _LONGEST_COUNTED) - mean
            self._paces[call.pace_key] = mean + off * _WEIGHT_OF_THE_LATEST
            self._spread += (abs(off) - self._spread) * _WEIGHT_OF_THE_LATEST
        elif seconds is not None and call.pace_key is not None:
            # One slow call counts at once, and is forgotten over the next few.
            earlier = self._paces.get(call.pace_key, 0.0) / 2
            self._paces[call.pace_key] = seconds if seconds > earlier else earlier
        if self.calls:
            self.calls[0].began = now
        return call

    @property
    def next_overdue_at(self) -> float | None:
        return min((due for call in self.calls if (due := call.overdue_at) is not None), default=None)

    def mark_overdue(self, now: float) -> list[Call]:
        """Of those that overlap. Returns the ones that have just become so."""
        overdue = [call for call in self.calls if (due := call.overdue_at) is not None and due <= now]
        for call in overdue:
            call.overdue = True
        return overdue

    def end_overlapping(self, call: Call) -> None:
        self.calls.remove(call)
        self._leave(call)

    def withdraw(self, count: int) -> list[Call]:
        """The latest first."""
        return [self._leave(self.calls.pop()) for _ in range(count)]

    def _leave(self, call: Call) -> Call:
        self._seconds = self._seconds - call.expected if self.calls else 0.0
        self._bytes -= call.size
        if call.in_bulk:
            self.in_bulk -= 1
        if call.overlap:
            self.overlapping[call.label] -= 1
            if not self.calls:
                self.overlapping.clear()
        return call

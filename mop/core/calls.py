"""The calls that occupy a replica, and what it means when its process is lost during one."""

from enum import Enum, auto

from mop.core.effects import Cause, Reason

MOST_FATAL_IN_A_ROW = 16
TIME_TO_CANCEL = 2.0


class Kind(Enum):
    HOOK = auto()
    CHECK = auto()
    CYCLE = auto()
    REQUEST = auto()
    """An action, an event or a step: it has an input, which may be all that is wrong."""
    RETRY = auto()
    """A request that has failed before."""


HOOK, CYCLE, REQUEST = Kind.HOOK, Kind.CYCLE, Kind.REQUEST
"""For what every call passes through, since an enum's members are slow to look up."""


class Call:
    __slots__ = (
        "began",
        "declared",
        "expected",
        "in_bulk",
        "is_async",
        "kind",
        "label",
        "overdue",
        "overlap",
        "pace_key",
        "sent",
        "size",
        "timeout",
    )

    def __init__(
        self, label: str, timeout: float | None = None, kind: Kind = Kind.HOOK, *, began: float = 0.0
    ) -> None:
        self.label, self.timeout, self.kind, self.began = label, timeout, kind, began
        self.declared = kind is not HOOK
        """The timeout is the user's own, so a planned replacement waits for it."""
        self.pace_key: object = None
        """The same for calls that are likely to take as long as each other. With none, it goes alone."""
        self.size = 0
        self.sent = self.expected = 0.0
        self.overlap = 0
        """How many with its label may run side by side. With 0, nothing runs beside it."""
        self.in_bulk = False
        """It is one of many that are awaited only together, so nobody minds if its reply is read late."""
        self.is_async = self.overdue = False

    @property
    def overdue_at(self) -> float | None:
        """One that overlaps on the loop is cancelled by its own process, which gets the time to do so."""
        if self.timeout is None or self.overdue:
            return None
        return self.began + self.timeout + (TIME_TO_CANCEL if self.is_async else 0.0)

    @property
    def title(self) -> str:
        """For people. Unlike the label it is no key, so it may name a run."""
        return self.label

    @property
    def is_check(self) -> bool:
        return self.kind is Kind.CHECK


class Losses:
    """Lasts across a replica's processes."""

    def __init__(self) -> None:
        self._fatal_requests = self._lost_cycles = 0
        self.of_cycles: str | None = None
        """Why its cycles do not end."""

    def blames_the_call(self, call: Call | None, cause: Cause) -> bool:
        """Count a death. It is the request's own fault, unless many have done the same and none succeeded."""
        if call is None or cause.reason is Reason.UNHEALTHY:
            return False
        if call.kind is Kind.CYCLE and not cause.keeps_schedule:
            self._lost_cycles += 1
            if cause.wants_stacks or self._lost_cycles > 1:
                self.of_cycles = cause.detail
        self._fatal_requests += call.kind is Kind.REQUEST
        return call.kind in (Kind.REQUEST, Kind.RETRY) and self._fatal_requests <= MOST_FATAL_IN_A_ROW

    def request_succeeded(self) -> None:
        self._fatal_requests = 0

    def cycle_ended(self) -> None:
        self._lost_cycles, self.of_cycles = 0, None

"""What is needed of an engine, and the events by which it answers."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from ipc.calls import Manner
from mop.events.event import Event
from mop.events.origin import PARENT
from mop.events.routes import PartFailed, RunFailed
from mop.route_model.cancellation import Cancellation
from mop.route_model.hops import StepHop
from mop.route_model.run import Change, Run
from worker_runtime.errors import Error

MOST_FAILURES_LISTED = 1000

Failed = Callable[[Error], object]
Started = Callable[[list[Change]], object]


class Delivery(Struct, eq=False):
    """A run whose next step is this instance's to do. `receipt` is the engine's own."""

    run: Run
    receipt: Any
    size: int
    since: float
    """When it came to hand."""
    cancelled: bool = False
    waited: float = 0.0
    """For how long it had been queued by then."""


class Record(NamedTuple):
    change: Change
    time: float | None = None
    """When it ended."""
    step_known: bool = True
    """False if other instances may have taken the run further than its hops say."""
    progress: tuple[int, int] | None = None
    """How much is done, and of what total: of its parts, or as its step has reported."""
    is_held: bool = False
    """It is a failed part that its run has not gone on without."""

    def moved_to(self, step_id: str) -> "Record":
        """A running run, as it is once it has got there. A step inside a branch is not among its hops."""
        run = self.change.run
        ids = [hop.id for hop in run.hops]
        hops = run.hops[ids.index(step_id) :] if step_id in ids else (StepHop(step_id, ""),)
        return Record(Change(replace(run, hops=hops, attempt=1), self.change.status))

    def without_payload(self) -> "Record":
        return self._replace(
            change=self.change._replace(run=replace(self.change.run, payload=b"", resume=b"", gathered=b""))
        )


Place = tuple[float, int]
"""In a listing, where the highest comes first: a time of failure or else 0, and a number that breaks ties."""
TOP: Place = math.inf, 2**63 - 1


class Wanted(NamedTuple):
    """Of a listing. The run whose id is `search` comes first."""

    most: int
    route: str | None = None
    status: str | None = None
    search: str | None = None
    below: Place = TOP
    followed: frozenset[str] = frozenset()
    """The ids of runs to look up besides, whether or not they match."""
    step: str | None = None
    """Where the run is, or failed. One that is at no step counts if it was started as this step alone."""

    @property
    def is_narrowed(self) -> bool:
        return (self.route, self.search, self.step) != (None, None, None)


class Page(NamedTuple):
    """Its records have no payloads."""

    records: list[Record]
    following: Place | None
    """Below which the next page begins, if there may be one."""
    followed: Sequence[Record] = ()
    totals: tuple[int, int] | None = None
    """In a listing of all the failed runs: how many can be retried, and how many are tolerated parts."""


ALL_FAILED = Wanted(MOST_FAILURES_LISTED, status="failed")


class Demand(NamedTuple):
    """For one step, by this instance."""

    replicas: int
    manner: Manner = Manner()

    @property
    def at_once(self) -> int:
        return self.replicas * self.manner.at_once


Whereabouts = tuple[str, tuple[int, int] | None]
"""A step's id, and the progress there."""


class StepCounts(NamedTuple):
    waiting: int
    failed: int
    other_consumers: int = 0


class StepReady(Event, frozen=True):
    """`take` may have something."""

    step: str


class RunChanged(Event, frozen=True):
    """The change is stored."""

    change: Change


class RunCancelled(RunChanged, frozen=True):
    """For those who need not hear of every change."""


class ShapePassed(Event, frozen=True):
    """The engine itself has moved a run on, from a join, a delay or a choice, and that is stored."""

    change: Change
    step_id: str


class StepCancelled(Event, frozen=True):
    """It has been taken, and is now marked `cancelled`. It must still be settled or given back."""

    delivery: Delivery


class StepOverdue(Event, frozen=True):
    """It must be settled now, or the broker will take it back."""

    delivery: Delivery


def given_up(change: Change) -> RunFailed | PartFailed:
    """For a run that the engine itself has failed."""
    return (PartFailed if change.run.part else RunFailed)(PARENT, change.run, change.error, change.traceback)


class Engine(Protocol):
    name: str
    is_shared: bool
    """Other instances may serve its steps, and a running run's payload is not at hand."""

    @property
    def problem(self) -> str | None:
        """Why it cannot store runs at present."""

    def start(self, changes: list[Change], fresh: bool, done: Started, failed: Failed) -> None:
        """`done` gets those whose ids were not known. None starts if an id is known for another route."""

    def serve(self, demands: Mapping[str, Demand]) -> None:
        """These steps are offered here."""

    def ready(self, step: str) -> Sequence[Delivery]:
        """What `take` has at hand, in order. It asks for more, as `take` does."""

    def has_waiting(self, step: str) -> bool:
        """Whether a run could begin, if a replica were free. A broker's answer may be a moment old."""

    def take(self, step: str, *, ahead: bool) -> Delivery | None:
        """`ahead`, it is for a replica that has other calls to finish first."""

    def give_back(self, delivery: Delivery) -> None:
        """Its step has not begun. It is the next to be taken, and nothing is counted against it."""

    def expects(self, step: str) -> bool:
        """`take` found nothing only because it has just asked for more."""

    def settle(self, delivery: Delivery, change: Change, done: Callable[[], object]) -> None:
        """If the run turns out to be cancelled, `delivery.cancelled` is set before `done`."""

    def keep_checkpoint(self, delivery: Delivery, done: Callable[[], object], failed: Failed) -> None:
        """`delivery.run` has a new `resume`. It is stored with the next change in any case."""

    def report(self, delivery: Delivery, done: int, total: int) -> None:
        """A step's progress, for `locate`."""

    def locate(self, record: Record, done: Callable[[Whereabouts | None], object]) -> None:
        """Of a running run that no replica here has. None if nothing is known beyond its record."""

    def cancel(self, which: Cancellation, done: Callable[[int], object], failed: Failed) -> None:
        """`done` gets the number of runs that are known to have been cancelled by this."""

    def serve_only(self, awaited: Container[str], run_ids: list[str]) -> None:
        """MOP is stopping: from now on, give out only runs whose `owner_id` is awaited.

        `run_ids` have just become so.
        """

    def get(self, run_id: str, done: Callable[[Record | None], object], failed: Failed) -> None: ...

    async def page(self, wanted: Wanted, is_wanted: Callable[[], bool]) -> Page:
        """Failed runs are in the order of their failures, and any others in that of their starts."""

    def retry(self, run_id: str | None, done: Callable[[int], object], failed: Failed) -> None: ...

    def discard(self, run_id: str | None, done: Callable[[int], object], failed: Failed) -> None:
        """None is all the tolerated parts."""

    def counts(self) -> Mapping[str, StepCounts]:
        """As last known."""

    def refresh(self, steps: list[str], done: Callable[[], object], *, thorough: bool = False) -> None:
        """Bring `counts` up to date for these steps, if that can be done. `thorough` may take longer."""

    def finish(self) -> bool:
        """Give back what was not begun. Returns whether everything is stored; may be called again."""

"""A run, and a change to one.

A run carries the rest of its route as hops, so it ends on the definition that it began with. A field that is
left at its default is not written, so a run that uses nothing new stays readable to an older instance.
"""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from mop.route_model.hops import FIRST_FORMAT, FORMAT_WITH_SHAPES, Hops, StepHop, format_of, steps_of
from worker_runtime.route import CHILD_SEPARATOR


class Part(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Where a part's result belongs. Each engine names its joins in its own way."""

    join: str
    index: int
    is_wide: bool = False
    """Its fan-out has so many parts that they wait apart from those of small ones."""


class Run(Struct, frozen=True, omit_defaults=True):
    v: int
    """The lowest format that can carry it. An older reader would silently drop what it does not know."""
    id: str
    route: str
    hops: Hops
    payload: bytes
    starter: str
    attempt: int = 1
    deaths: int = 0
    lone_step: bool = False
    """It is one detached step of its route, so its end is not the route's."""
    started: float = 0.0
    """The Unix time of the start that it comes from. This and the next may be dropped by format 1."""
    origin: str = ""
    """The route of that start, if it is another."""
    priority: int = 0
    part: Part | None = None
    resume: bytes = b""
    """Its step's latest checkpoint."""
    gathered: bytes = b""
    """What its failed join had gathered, on an engine that keeps that nowhere else."""
    trace: str = ""
    """The place in a trace where it was started. An older reader drops it, which costs only that."""

    @property
    def is_at_a_shape(self) -> bool:
        """Then its next move is the engine's, and no worker's."""
        return bool(self.hops) and type(self.hops[0]) is not StepHop

    @property
    def step(self) -> str:
        """The one that it is at or, at a shape, the first that is named; empty once it is done."""
        if self.hops and type(head := self.hops[0]) is StepHop:
            return head.step
        return next(steps_of(self.hops), "")

    @property
    def step_id(self) -> str:
        return self.hops[0].id if self.hops else ""

    @property
    def holds_its_caller(self) -> bool:
        return bool(self.hops) and self.hops[0].awaited

    @property
    def owner_id(self) -> str:
        return owner_of(self.id) if self.part else self.id


def owner_of(run_id: str) -> str:
    """The run that waits for this part, through any parts between. Only a part's last name ends in `]`."""
    while run_id.endswith("]") and CHILD_SEPARATOR in run_id:
        run_id = run_id.rpartition(CHILD_SEPARATOR)[0]
    return run_id


def stamped(run: Run) -> Run:
    """With the lowest format that can carry it."""
    is_plain = not (run.priority or run.part or run.resume or run.gathered)
    version = format_of(run.hops) if is_plain else FORMAT_WITH_SHAPES
    return run if version == run.v else replace(run, v=version)


def stand_in(run_id: str, step: str, payload: bytes) -> Run:
    """For a message that cannot be read, so that it can be listed among the failed runs."""
    return Run(FIRST_FORMAT, run_id, "", (StepHop(step, step),), payload, "")


class Status(StrEnum):
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


RUNNING, DONE, FAILED = Status.RUNNING, Status.DONE, Status.FAILED
"""For the path of each step, since an enum is slow to ask."""


class Change(NamedTuple):
    """What must be stored, all or nothing.

    A running run is to be queued for its step, after `delay`, unless it is at a shape. A part that is done or
    has failed is news for its join, and for nobody else.
    """

    run: Run
    status: Status
    children: "tuple[Change, ...]" = ()
    delay: float = 0.0
    error: str = ""
    traceback: str = ""

"""What replicas have in common: with those of their worker, and with all of the application."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING

from mop.core.backoff import RestartBudget
from mop.core.effects import Effect
from mop.core.policy import HealthPolicy, Policy

if TYPE_CHECKING:
    from mop.core.replica import Replica


@dataclass(eq=False)
class Group:
    """A worker: its policy and its replicas."""

    name: str
    policy: Policy
    replicas: list[Replica] = field(default_factory=list)
    size: int = 0
    """How many replicas it should have; any beyond that are on their way out."""
    pinned: bool = False
    """Its size has been set by request, which a class attribute must not undo."""
    stopped: bool = False
    described: bool = False
    admitted: bool = False
    """Its turn in the start order has come."""
    budget: RestartBudget = field(default_factory=RestartBudget)
    start_seconds: float = 0.0
    """That its latest replica took, without waiting for its turn or for a template."""

    @property
    def follows_work(self) -> bool:
        return self.policy.range is not None and not (self.pinned or self.stopped)

    @property
    def most_replicas(self) -> int:
        return max(1, self.size, self.policy.most_replicas if self.follows_work else 0)

    @property
    def is_off(self) -> bool:
        """Stopped, or scaled to 0."""
        return self.stopped or not self.size

    @property
    def is_asleep(self) -> bool:
        """At zero. The first replica stands for it meanwhile, with no process."""
        return bool(self.replicas) and self.replicas[0].asleep


@dataclass
class Surroundings:
    """What every replica of an application shares."""

    health: HealthPolicy
    emit: Callable[[Effect], None]
    random: Random
    exit_with: str | None = None
    starting: bool = True
    draining: bool = False
    changed: bool = True
    """Some replica has changed phase since the application last looked."""
    start_failed: str | None = None
    lost_critical: str | None = None
    killed: bool = False

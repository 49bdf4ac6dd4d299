"""How a worker is to be supervised, once its file and its class have both had their say."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from mop.core.cron import Cron

RestartWhen = Literal["always", "on-failure", "never"]


class Tier(IntEnum):
    """Lower tiers start before, and stop after, any priority that a user can choose."""

    ADMIN = 0
    SCRIPTS = 1
    USER = 2


@dataclass(frozen=True)
class HealthPolicy:
    interval: float = 5.0
    threshold: int = 3


class Range(NamedTuple):
    min: int
    max: int


@dataclass(frozen=True)
class Policy:
    replicas: int = 1
    """With a `range`, those that it starts with."""
    range: Range | None = None
    idle_timeout: float = 60.0
    start_priority: int = 100
    stop_priority: int = 100
    interval: float = 5.0
    cron: Cron | None = None
    catch_up: float = 3600.0
    passive: bool = False
    enabled: bool = True
    start_timeout: float = 120.0
    work_timeout: float | None = None
    busy_timeout: float = 600.0
    stop_timeout: float = 20.0
    critical: bool = False
    max_restarts: int = 5
    restart_window: float = 300.0
    max_memory: int | None = None
    memory_limit: int | None = None
    max_cycles: int | None = None
    threads: int | None = None
    concurrency: int = 1
    pulls_events: bool = False
    has_do_work: bool = True
    once: bool = False
    restart: RestartWhen = "always"
    tier: Tier = Tier.USER
    built_in: bool = False

    @property
    def counts_each_call(self) -> bool:
        """Toward `max_cycles`, so that several cannot go as one."""
        return bool(self.max_cycles) and not self.has_do_work

    @property
    def most_replicas(self) -> int:
        """That it may have, unless an operator scales it further."""
        return self.range.max if self.range else self.replicas

    def replicas_from(self, present: int) -> int:
        """The nearest number that it allows. One that is idle still counts."""
        return max(self.replicas, min(present, self.most_replicas))

    def share_of(self, cpus: int, replicas: int = 0) -> int:
        """For one replica, when all are computing. `replicas` is how many it has now."""
        return max(1, cpus // max(1, self.most_replicas, replicas))

    @property
    def scheduled(self) -> bool:
        return self.enabled and not self.passive

    @property
    def is_job(self) -> bool:
        return self.once and self.enabled

    @property
    def schedule(self) -> str:
        if self.once:
            return "ONCE"
        return "PASSIVE" if self.passive else self.cron.text if self.cron else "INTERVAL"

"""How a replica stands, across its processes: whether it is wanted and well, and what its failures cost."""

import math
from enum import Enum, auto

from ipc.states import ReplicaState
from mop.core.backoff import Backoff
from mop.core.calls import Call, Losses
from mop.core.effects import Cause, Do
from mop.core.endings import Ending
from mop.core.group import Group, Surroundings
from mop.core.health import Health
from mop.core.policy import Policy


class Phase(Enum):
    DOWN = auto()
    BACKOFF = auto()
    IMPORTING = auto()
    IMPORTED = auto()
    INITIALIZING = auto()
    STARTING = auto()
    RUNNING = auto()
    STOPPING = auto()


RUNNING = Phase.RUNNING
"""Each call asks for it several times, and an enum's members are slow to look up."""


class Standing:
    health: Health
    """Of its present process."""

    def __init__(self, group: Group, index: int, surroundings: Surroundings) -> None:
        self.group, self.index = group, index
        self._around = surroundings
        self.phase = Phase.DOWN
        self.wanted = True
        self.asleep = False
        """It is wanted, but needs no process until work comes."""
        self.ending: Ending | None = None
        """How it came to be unwanted, if no one stopped it."""
        self.ever_started = False
        self.slept = False
        """Until it has started again. Others count on it, so even a stop lets it start, before its turn."""
        self._on_request = True
        """A start that was asked for may fail for ever without ending the application."""
        self.requested_at, self.failure_since_request = -math.inf, ""
        self.cause: Cause | None = None
        """Why it is being replaced, until its replacement has started."""
        self._backoff = Backoff(surroundings.random)
        self.losses, self.last_own_failure = Losses(), ""
        self._delay = 0.0

    @property
    def policy(self) -> Policy:
        return self.group.policy

    @property
    def in_service(self) -> bool:
        """No one has stopped it, though it may have ended."""
        return self.wanted or self.ending is not None

    @property
    def is_under_way(self) -> bool:
        """Whoever started it has yet to learn the outcome."""
        if self.ending:
            return self.phase is not Phase.DOWN
        return self.wanted and not self.asleep and (self.phase is not RUNNING or self.policy.is_job)

    @property
    def awaited(self) -> bool:
        """MOP exits when it ends."""
        return self._around.exit_with == self.group.name

    @property
    def cycle_timeout(self) -> float | None:
        policy = self.group.policy
        return policy.work_timeout or (policy.start_timeout if policy.once and not self.awaited else None)

    @property
    def state(self) -> ReplicaState:
        if self.ending and self.phase is Phase.DOWN:
            return "failed" if self.ending.status else "completed"
        if self.phase is RUNNING:
            return "disabled" if not self.policy.enabled else "busy" if self.health.busy else "running"
        names: dict[Phase, ReplicaState] = {
            Phase.DOWN: "stopped",
            Phase.BACKOFF: "backoff",
            Phase.STOPPING: "stopping",
        }
        return names.get(self.phase, "starting")

    @property
    def may_serve_later(self) -> bool:
        """It is running, or is expected to."""
        return self.wanted and (self.phase is RUNNING or self._may_start)

    @property
    def _may_start(self) -> bool:
        return self.slept or not self._around.draining

    def crash_looping(self, now: float) -> bool:
        return self._backoff.crash_looping(now)

    def well(self, now: float) -> bool:
        if self.ending:
            return not self.ending.status
        if not self.wanted and not self._around.draining:
            return True
        if self.phase is RUNNING:
            return not (self.health.failures or self.crash_looping(now) or self.losses.of_cycles)
        if self.cause is None:  # it is asleep, or starting for a worker that follows its work or runs again
            comes_and_goes = self.group.follows_work or self.policy.is_job
            return comes_and_goes and self.group.replicas[0].ever_started and self.wanted
        return self.cause.planned and not self.crash_looping(now)

    def _count_failure(self, now: float, cause: Cause, call: Call | None) -> Do:
        """Of a replica that is restarted as a rule. Returns how to report it."""
        around, policy = self._around, self.policy
        excused = self.losses.blames_the_call(call, cause)
        self.cause = cause._replace(keeps_schedule=cause.keeps_schedule or excused)
        self.failure_since_request, self.slept = cause.detail, False
        counted = policy.critical and not (around.draining or self._on_request or excused)
        if around.starting and not self.ever_started:
            self._fail_the_start()
            self.wanted = False
        elif counted and not self.group.budget.spend(now, policy.max_restarts, policy.restart_window):
            around.lost_critical, self.wanted = self.group.name, False
        self._delay, around.changed = 0.0 if excused else self._backoff.failed(now), True
        self.last_own_failure = self.last_own_failure if excused else cause.detail
        return Do.REPORT_RESTART if self.wanted and not around.draining else Do.REPORT_FAILURE

    def _stay_down(self, ending: Ending) -> None:
        self.ending, self.cause, self.wanted, self._around.changed = ending, None, False, True

    def _fail_for_good(self, ending: Ending) -> None:
        around, policy = self._around, self.policy
        self._stay_down(ending)
        if not self.awaited:
            if policy.is_job or not self.ever_started:
                self._fail_the_start()
            if policy.critical and not (policy.is_job or around.draining or self._on_request):
                around.lost_critical = self.group.name

    def _forget_ending(self) -> None:
        if self.ending:
            self.ending, self.losses, self._backoff = None, Losses(), Backoff(self._around.random)

    def _fail_the_start(self) -> None:
        if self._around.starting:
            self._around.start_failed = self._around.start_failed or self.group.name

"""The application's six states, and the order in which its workers start and stop."""

from collections.abc import Callable, Iterator
from random import Random

from ipc.states import State as State
from mop.core.effects import Effect
from mop.core.group import Group, Surroundings
from mop.core.order import start_rank, stop_rank
from mop.core.policy import HealthPolicy, Policy, Tier
from mop.core.replica import Phase, Replica

MONITORING_ERRORS_ALLOWED = 4


TRANSITIONS = {
    State.INITIALIZING: {State.STARTING, State.DRAINING, State.ERROR},
    State.STARTING: {State.RUNNING, State.DRAINING, State.ERROR},
    State.RUNNING: {State.DRAINING, State.ERROR},
    State.DRAINING: {State.SHUTDOWN},
    State.SHUTDOWN: set(),
    State.ERROR: set(),
}


class Application:
    def __init__(
        self,
        health: HealthPolicy,
        emit: Callable[[Effect], None],
        announce: Callable[[State, str], None],
        random: Random,
        exit_with: str | None = None,
    ) -> None:
        self.state = State.INITIALIZING
        self.groups: dict[str, Group] = {}
        self.finished = self._mistaken = False
        self._around = Surroundings(health, emit, random, exit_with)
        self._awaited_status = 1  # unless it gets to its end
        self._announce = announce
        self._monitoring_errors = 0
        self._holds: set[object] = set()

    @property
    def draining(self) -> bool:
        return self._around.draining

    @property
    def exit_status(self) -> int:
        if self._mistaken:
            return 2
        if self._around.exit_with and self.state not in (State.STARTING, State.RUNNING):
            return self._awaited_status
        return int(self.state is State.ERROR or self._around.killed or bool(self._around.lost_critical))

    def replicas(self) -> Iterator[Replica]:
        return (replica for group in self.groups.values() for replica in group.replicas)

    def healthy(self, now: float) -> bool:
        enabled = (replica for replica in self.replicas() if replica.policy.enabled)
        return self.state is State.RUNNING and all(replica.well(now) for replica in enabled)

    def start(self, now: float, policies: dict[str, Policy]) -> None:
        if self._move(State.STARTING, ""):
            for name in sorted(policies, key=lambda name: policies[name].tier):
                self.add(now, name, policies[name])

    def add(self, now: float, name: str, policy: Policy) -> None:
        group = self.groups[name] = Group(name, policy)
        self.scale(now, group, policy.replicas)

    def described(self, now: float, group: Group, policy: Policy) -> None:
        """A process has imported the target, so its class attributes are known."""
        first, group.policy, group.described = not group.described, policy, True
        if first and not self.draining and not group.pinned:
            self.scale(now, group, policy.replicas)

    def scale(self, now: float, group: Group, count: int) -> None:
        group.size = count
        while len(group.replicas) < count:
            group.replicas.append(Replica(group, len(group.replicas), self._around))
        for replica in group.replicas:
            if replica.index >= count or group.stopped:
                replica.stop(now)
            elif (replica.phase is Phase.DOWN or replica.asleep or not replica.wanted) and not replica.ending:
                replica.launch(now)
        self._around.changed = True

    def shut_down(self, why: str) -> None:
        if self._move(State.DRAINING, why):
            self._around.draining = True

    def fail(self, why: str, *, mistaken: bool = False) -> None:
        """`mistaken` if the configuration is at fault."""
        if self._move(State.ERROR, why):
            self._around.draining, self._mistaken = True, mistaken

    def kill_all(self, now: float) -> None:
        for replica in self.replicas():
            replica.kill(now)

    def monitored(self, succeeded: bool) -> None:
        self._monitoring_errors = 0 if succeeded else self._monitoring_errors + 1
        if self._monitoring_errors > MONITORING_ERRORS_ALLOWED:
            self.fail(f"{self._monitoring_errors} monitoring rounds in a row failed")

    def hold(self) -> Callable[[], None]:
        """Keep users' workers from initializing, until the returned function is called."""
        token = object()
        self._holds.add(token)

        def release() -> None:
            self._holds.discard(token)
            self._around.changed = True

        return release

    def advance(self, now: float) -> bool:
        """Take every step that the replicas' phases allow. Returns whether anything had changed."""
        around = self._around
        if not around.changed:
            return False
        while around.changed:
            around.changed = False
            if around.start_failed:
                is_job = self.groups[around.start_failed].policy.is_job
                self.fail(f"{around.start_failed} {'did not succeed' if is_job else 'could not start'}")
            if (name := around.lost_critical) and not self.draining:
                is_over = any(replica.ending for replica in self.groups[name].replicas)
                why = "has failed" if is_over else "is past max_restarts within its restart_window"
                self.shut_down(f"the critical worker {name} {why}")
            if around.exit_with and self.state in (State.STARTING, State.RUNNING):
                self._end_with(around.exit_with)
            for group in self.groups.values():
                while len(group.replicas) > group.size and group.replicas[-1].phase is Phase.DOWN:
                    group.replicas.pop()
            if self.draining:
                self._advance_stop(now)
            elif self.state is not State.INITIALIZING:
                self._advance_start(now)
        return True

    def _end_with(self, name: str) -> None:
        group = self.groups.get(name)
        if group is None or group.is_off:
            self.shut_down(f"{name} was stopped before its end")
        elif all(replica.ending and replica.phase is Phase.DOWN for replica in group.replicas):
            statuses = (replica.ending.status for replica in group.replicas if replica.ending)
            self._awaited_status = next(filter(None, statuses), 0)
            self.shut_down(f"{name} has {'failed' if self._awaited_status else 'completed'}")

    def _advance_start(self, now: float) -> None:
        waiting = [group for group in self.groups.values() if not group.admitted]
        if self.state is State.STARTING:
            if not all(_has_started(replica) for replica in self.replicas() if replica.group.admitted):
                return
            awaited = self.groups.get(self._around.exit_with or "")
            if not waiting or (awaited and awaited.admitted and awaited.policy.is_job):
                for group in waiting:  # their turn would come only as MOP exits
                    group.stopped = True
                    self.scale(now, group, group.size)
                self._around.starting = False
                self._move(State.RUNNING, "")
                return
            rank = min(start_rank(group.policy) for group in waiting)
            if rank[0] != Tier.ADMIN and (self._holds or not all(map(_has_imported, waiting))):
                return
            waiting = [group for group in waiting if start_rank(group.policy) == rank]
        for group in waiting:
            group.admitted = self._around.changed = True
            for replica in group.replicas:
                replica.admit(now)

    def _advance_stop(self, now: float) -> None:
        for replica in self.replicas():
            is_early = replica.phase in (Phase.BACKOFF, Phase.IMPORTING) and not replica.slept
            if is_early or not replica.group.admitted:
                replica.stop(now)  # no hook of it has run, so it has no place in the order
        left = [replica for replica in self.replicas() if replica.phase is not Phase.DOWN or replica.asleep]
        if not left:
            self._move(State.SHUTDOWN, "")
            self.finished = True
            return
        left = [replica for replica in left if replica.awaited] or left  # all the others serve it
        rank = min(stop_rank(replica.policy) for replica in left)
        for replica in left:
            if stop_rank(replica.policy) == rank:
                replica.stop(now)

    def _move(self, state: State, why: str) -> bool:
        if state not in TRANSITIONS[self.state]:
            return False
        self.state, self._around.changed = state, True
        self._announce(state, why)
        return True


def _has_started(replica: Replica) -> bool:
    if replica.ending:
        return replica.phase is Phase.DOWN
    return not replica.wanted or (replica.ever_started and (replica.awaited or not replica.policy.is_job))


def _has_imported(group: Group) -> bool:
    return all(replica.phase is Phase.IMPORTED or not replica.wanted for replica in group.replicas)

"""Adds replicas while work waits for a worker that has a range, and removes those that have had none."""

import json
from collections.abc import Callable, Sequence
from functools import partial

from mop.core.application import State
from mop.core.calls import Kind
from mop.core.group import Group
from mop.core.policy import Range
from mop.core.replica import Phase, Replica
from mop.events.origin import Origin
from mop.events.workers import WorkerScaled
from mop.loop.loop import Timer
from mop.replicas.supervisor import Supervisor
from worker_runtime.units import format_duration

SHORTEST_WAIT = 0.1
_LOOK_WHILE_WAITING, _LOOK_WHILE_BUSY, _LONGEST_REST = 0.02, 0.5, 5.0

HasWork = Callable[[Group], bool]


class _Watch:
    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.waiting_since: float | None = None
        self.worked: dict[Replica, tuple[int | None, float]] = {}
        """Each one's count of calls, unless it had work, and the time from which it counts as idle."""


class Autoscaler:
    """`shared` work can be divided among replicas. The `other` kinds only wake a worker from zero."""

    def __init__(self, supervisor: Supervisor, shared: Sequence[HasWork], other: Sequence[HasWork]) -> None:
        self._supervisor, self._application, self._loop = supervisor, supervisor.application, supervisor.loop
        self._shared, self._other = shared, other
        self._watches: dict[Group, _Watch] = {}
        supervisor.on_work = self._look_soon
        supervisor.on_change.append(self._follow_groups)

    def _follow_groups(self) -> None:
        following = [group for group in self._application.groups.values() if group.follows_work]
        self._watches = {
            group: self._watches.get(group) or _Watch(self._loop.timer(partial(self._look, group)))
            for group in following
        }
        for group in following:
            self._look_soon(group)

    def _look_soon(self, group: Group) -> None:
        if watch := self._watches.get(group):
            due = self._loop.now + (0 if group.is_asleep else _LOOK_WHILE_WAITING)
            watch.timer.set(min(due, watch.timer.due or due))

    def _look(self, group: Group) -> None:
        watch, allowed = self._watches.get(group), group.policy.range
        if not (watch and allowed and group.follows_work):
            return
        if group.is_asleep:
            watch.worked.clear()
            self._wake_for_work(group, watch)
        elif self._application.state is not State.RUNNING:
            return
        elif (size := group.policy.replicas_from(group.size)) != group.size:
            self._scale(group, size, f"its range is {allowed.min} to {allowed.max}")
        else:
            watch.timer.after(self._grow(group, watch, allowed))
            self._shrink(group, watch, allowed)

    def _wake_for_work(self, group: Group, watch: _Watch) -> None:
        replica = group.replicas[0]
        sources = self._shared if self._application.draining else (*self._shared, *self._other)
        if replica.cycle_due(self._loop.now):
            self._scale(group, 1, "a cycle is due")
        elif any(has_work(group) for has_work in sources):
            self._scale(group, 1, "work has come")
        elif group.policy.range and group.policy.range.min:
            self._scale(group, 1, "its min is no longer 0")
        elif replica.may_cycle:
            watch.timer.set(replica.next_cycle)

    def _grow(self, group: Group, watch: _Watch, allowed: Range) -> float:
        """Returns how soon to look again."""
        now, replicas = self._loop.now, group.replicas[: group.size]
        rest = min(group.policy.idle_timeout / 4, _LONGEST_REST)
        patience = max(group.start_seconds, SHORTEST_WAIT)
        is_busy = not any(replica.free for replica in replicas)
        if group.policy.pulls_events:  # only a health check brings a new figure
            interval = self._supervisor.config.health.interval
            rest, patience = min(rest, interval / 2), max(patience, 1.5 * interval)
        is_pressing = is_busy and any(has_work(group) for has_work in self._shared)
        if not (is_pressing or self._has_backlog(group)):
            watch.waiting_since = None
            return min(rest, _LOOK_WHILE_BUSY) if is_busy else rest
        since = watch.waiting_since = watch.waiting_since or now
        if group.size >= allowed.max or any(
            _is_on_its_way(it) or it.crash_looping(now) or not it.ever_started for it in replicas
        ):  # one more would come too early, or fail too
            return min(rest, _LOOK_WHILE_BUSY)
        if now - since > patience:
            self._scale(group, group.size + 1, f"work has waited for {format_duration(now - since)}")
            watch.waiting_since = since if is_pressing else None
        return _LOOK_WHILE_WAITING if is_pressing else rest

    def _shrink(self, group: Group, watch: _Watch, allowed: Range) -> None:
        now, limit, size = self._loop.now, group.policy.idle_timeout, group.size
        watch.worked = {replica: self._activity(replica, watch) for replica in group.replicas[:size]}
        for replica in reversed(group.replicas[allowed.min : size]):
            may_go = replica.free or (replica.index and replica.phase is Phase.BACKOFF)
            if not may_go or now - watch.worked[replica][1] < limit:
                break
            size -= 1
        if size < group.size and not any(
            has_work(group) for has_work in self._shared
        ):  # a batch may be filling
            self._scale(group, size, f"there has been no work for {format_duration(limit)}")

    def _activity(self, replica: Replica, watch: _Watch) -> tuple[int | None, float]:
        """Each replica has cycles of its own, so they keep only the last one."""
        calls = self._supervisor.driver(replica).history.calls
        count = sum(tally.count for kind, tally in calls.items() if kind != "cycle" or not replica.index)
        earlier = watch.worked.get(replica)
        in_a_call = replica.call is not None and replica.call.kind in (Kind.REQUEST, Kind.RETRY)
        has_work = in_a_call or watch.waiting_since is not None or _is_on_its_way(replica)
        if has_work:  # which may last until just before the next look, so idleness counts from that
            return None, self._loop.now
        return earlier if earlier and earlier[0] == count else (count, self._loop.now)

    def _has_backlog(self, group: Group) -> bool:
        if not group.policy.pulls_events:
            return False
        drivers = (
            self._supervisor.driver(replica) for replica in group.replicas if replica.state != "starting"
        )
        backlogs = (json.loads(driver.history.own_stats).get("backlog") for driver in drivers)
        return any(isinstance(backlog, int | float) and backlog > 0 for backlog in backlogs)

    def _scale(self, group: Group, size: int, cause: str) -> None:
        before = 0 if group.is_asleep else group.size
        self._supervisor.events.emit(WorkerScaled(Origin(group.name), before, size, cause))
        self._application.scale(self._loop.now, group, max(size, 1))
        if not size:
            group.replicas[0].sleep(self._loop.now)


def _is_on_its_way(replica: Replica) -> bool:
    return replica.phase is not Phase.RUNNING and replica.cause is None

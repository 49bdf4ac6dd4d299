"""Which replicas are waiting for which, so that a wait that can never end is refused at once."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import islice

from mop.core.application import State
from mop.core.calls import Call
from mop.core.deadlock import is_stuck
from mop.core.group import Group
from mop.core.replica import Replica
from mop.core.standing import RUNNING
from mop.replicas.supervisor import Supervisor
from mop.server.server import Caller

_MOST_AT_ONCE = 32  # of one replica's; each new wait looks at them all
_FORGET_AFTER = 1.0

Needs = Callable[[], Collection[Collection[Replica]]]
"""The sets of replicas, from each of which the waiter now needs one."""


class Beside(list[Replica]):
    """Those that can run a call beside others. One of them may be waiting, and yet do so."""

    @property
    def is_open(self) -> bool:
        return any(replica.slots.overlapping for replica in self)


_Wait = tuple[Caller, Call | None, float, Needs]
"""With the call that it holds up, and its deadline."""


class Deadlocks:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._drivers = supervisor, supervisor.by_incarnation
        self._waits: defaultdict[Replica, list[_Wait]] = defaultdict(list)
        self._timer = supervisor.loop.timer(self.forget_ended)

    def servers_of(self, worker: str) -> list[Replica]:
        group = self._supervisor.application.groups.get(worker)
        return [replica for replica in group.replicas if replica.may_serve_later] if group else []

    def begin_if_served(self, caller: Caller, deadline: float, needs: Needs, group: Group) -> bool:
        """A short cut for a wait on any one of `group`: whether one is running and waits for nobody."""
        driver = self._drivers.get(caller.incarnation or 0)
        waiter = driver.replica if driver else None
        for replica in group.replicas:
            if replica.phase is RUNNING and replica.wanted and replica is not waiter:
                if waiter is None:
                    return True
                if not (waits := self._waits.get(replica)) or not any(it[0].waiting for it in waits):
                    self._note(waiter, caller, deadline, needs)
                    return True
        return False

    def begin(self, caller: Caller, deadline: float, needs: Needs) -> bool:
        """Returns False, and records nothing, if the wait would be a deadlock."""
        driver = self._supervisor.driver_of(caller.incarnation)
        if driver is None:
            return True
        replica = driver.replica
        self._note(replica, caller, deadline, needs)
        self.forget_ended()
        all_needs = {
            waiter: [one for *_, its_needs in waits for one in its_needs() if not _is_open(one)]
            for waiter, waits in self._waits.items()
        }
        is_starting = replica.phase is not RUNNING or replica.policy.is_job
        if is_starting and self._supervisor.application.state is State.STARTING:
            later = (one for one in self._supervisor.application.replicas() if not one.group.admitted)
            all_needs |= {one: [[replica]] for one in later}  # their turn comes once this one has started
        if is_stuck(replica, all_needs):
            self._waits[replica].pop()
            return False
        for servers in filter(_is_open, needs()):
            if is_stuck(replica, all_needs | {replica: [servers]}):
                for server in servers:
                    self._supervisor.driver(server).feeder.hold_nothing_back(lambda: caller.waiting)
        return True

    def forget_ended(self) -> None:
        """They keep their calls' arguments, which may be large."""
        for waiter in list(self._waits):
            self._tidy(waiter)

    def _note(self, waiter: Replica, caller: Caller, deadline: float, needs: Needs) -> None:
        waits, calls = self._waits[waiter], waiter.calls
        if waits and not waits[-1][0].waiting:
            waits.pop()
        waits.append((caller, calls[0] if calls else None, deadline, needs))
        if len(waits) > 8 * _MOST_AT_ONCE:
            self._tidy(waiter)
        if self._timer.due is None:
            self._timer.after(_FORGET_AFTER)

    def _tidy(self, waiter: Replica) -> None:
        now, call = time.monotonic(), waiter.call
        current = (
            it for it in reversed(self._waits[waiter]) if it[0].waiting and it[1] is call and it[2] > now
        )
        if latest := list(islice(current, _MOST_AT_ONCE)):
            self._waits[waiter] = latest[::-1]
        else:
            del self._waits[waiter]


def _is_open(servers: Collection[Replica]) -> bool:
    return isinstance(servers, Beside) and servers.is_open

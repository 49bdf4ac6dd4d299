"""Which replicas are waiting for which, so that a wait that can never end is refused at once."""

import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from mop.core.deadlock import is_stuck
from mop.core.replica import Call, Replica
from mop.crew.crew import Crew
from mop.services.server import Caller

Needs = Callable[[], Collection[Collection[Replica]]]
"""The sets of replicas, from each of which the waiter now needs one."""


class _Wait(NamedTuple):
    caller: Caller
    during: Call | None
    deadline: float
    needs: Needs


class Waits:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._waits: dict[Replica, _Wait] = {}

    def servers_of(self, worker: str) -> list[Replica]:
        group = self._crew.application.groups.get(worker)
        return [replica for replica in group.replicas if replica.may_serve_later] if group else []

    def begin(self, caller: Caller, deadline: float, needs: Needs) -> bool:
        """Returns False, and records nothing, if the wait would be a deadlock."""
        driver = self._crew.driver_of(caller.incarnation)
        if driver is None:
            return True
        now, replica = time.monotonic(), driver.replica
        self._waits = {
            waiter: wait
            for waiter, wait in self._waits.items()
            if wait.caller.waiting and wait.deadline > now and waiter.call is wait.during
        }
        self._waits[replica] = _Wait(caller, replica.call, deadline, needs)
        if is_stuck(replica, {waiter: wait.needs() for waiter, wait in self._waits.items()}):
            del self._waits[replica]
            return False
        return True

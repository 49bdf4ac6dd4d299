"""The queues' names and arguments. A broker refuses a queue declared differently, so these never change."""

import functools
from typing import NamedTuple

from mop.engines.lanes import PLAIN, Lane

# MOP itself fails a run at 100 deliveries; the broker's limit is a backstop, and loses nothing either.
_BACKSTOP = 200
_NO_LIMIT = 2**31 - 1  # -1 means none on RabbitMQ 4, but one delivery on 3.10
_UNUSED_OUTCOMES_LAST = 30 * 86400 * 1000
_MOST_DELAYS_REMEMBERED = 200
_WAITS = [250 * 4**power for power in range(10)]
"""In milliseconds, up to 18 hours. A held run goes through the longest that fits, again and again."""
LANE_NAMES = {
    Lane(0, True): "parts",
    Lane(1, False): "high",
    Lane(1, True): "high-parts",
    Lane(-1, False): "low",
    Lane(-1, True): "low-parts",
    Lane(0, True, True): "wide",
    Lane(1, True, True): "high-wide",
    Lane(-1, True, True): "low-wide",
}


class Queue(NamedTuple):
    name: str
    arguments: dict[str, object] | None
    """None for a queue that is another instance's to declare."""
    needs: "tuple[Queue, ...]" = ()
    """To be declared before it is used."""
    announced_on: "Queue | None" = None
    """For one that few applications have, the exchange by which the instances learn of it."""
    is_an_exchange: bool = False


def _quorum(name: str, **arguments: object) -> Queue:
    spelt = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
    return Queue(name, {"x-queue-type": "quorum", **spelt})


def _spilling_into(target: Queue) -> dict[str, object]:
    return {
        "dead_letter_exchange": "",
        "dead_letter_routing_key": target.name,
        "dead_letter_strategy": "at-least-once",
        "overflow": "reject-publish",
    }


class Queues:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self.failed = _quorum(f"{namespace}.failed", delivery_limit=_NO_LIMIT)
        self.lock = Queue(f"{namespace}.looking", {"x-queue-type": "classic"})
        """Exclusive to the connection that is scanning the failed runs, and gone with it."""
        self.notices = Queue(f"{namespace}.notices", None, is_an_exchange=True)
        ledger = _quorum(f"{namespace}.ledger", delivery_limit=_NO_LIMIT, single_active_consumer=True)
        self.ledger = ledger._replace(announced_on=self.notices)
        """While it does not exist, none of the other queues that are announced does."""
        self.due = self._announced(self._of_runs("due"))
        self.step = functools.lru_cache(1024)(self._step)
        self.delays_used: dict[str, tuple[str, Queue]] = {}
        """By name, each with its step. AMQP cannot list queues, so only these can be counted."""

    def _of_runs(self, name: str) -> Queue:
        return _quorum(f"{self._namespace}.{name}", delivery_limit=_BACKSTOP, **_spilling_into(self.failed))

    def _announced(self, queue: Queue, *needs: Queue) -> Queue:
        return queue._replace(needs=(self.ledger, *needs), announced_on=self.notices)

    def _step(self, step: str, lane: Lane = PLAIN) -> Queue:
        if lane == PLAIN:
            return self._of_runs(f"step.{step}")
        return self._announced(self._of_runs(f"{LANE_NAMES[lane]}.{step}"))

    def lane_named(self, name: str) -> tuple[str, Lane] | None:
        """The step and the lane of a queue that is no plain one."""
        kind, _, step = name.removeprefix(f"{self._namespace}.").partition(".")
        return next(((step, lane) for lane, lane_name in LANE_NAMES.items() if lane_name == kind), None)

    def as_it_was(self, name: str, arguments: dict[str, object] | None) -> Queue:
        """That of a message which was held back."""
        if name == self.ledger.name:
            return self.ledger
        if name == self.due.name or name.startswith(f"{self._namespace}.wait."):
            return self._announced(Queue(name, arguments), self.due)
        return self._announced(Queue(name, arguments)) if self.lane_named(name) else Queue(name, arguments)

    def wait(self, seconds: float) -> Queue:
        if seconds <= 0:
            return self.due
        milliseconds = max((one for one in _WAITS if one <= seconds * 1000), default=_WAITS[0])
        name = f"{self._namespace}.wait.{milliseconds}"
        return self._announced(_quorum(name, message_ttl=milliseconds, **_spilling_into(self.due)), self.due)

    def hearing(self, name: str) -> Queue:
        """Exclusive to one connection, and bound to the notices."""
        return Queue(f"{self._namespace}.hearing.{name}", {"x-queue-type": "classic"})

    def servers(self, step: str) -> Queue:
        """Always empty. Each instance that offers the step consumes it, even while it takes no runs."""
        return _quorum(f"{self._namespace}.servers.{step}")

    def delay(self, step: str, seconds: float, lane: Lane = PLAIN) -> Queue:
        """One for each delay, since a message that expires later would block those behind it."""
        milliseconds = max(1, round(seconds * 1000))
        kind = "delay" if lane == PLAIN else f"delay-{LANE_NAMES[lane]}"
        name = f"{self._namespace}.{kind}.{step}.{milliseconds}"
        queue = _quorum(name, message_ttl=milliseconds, **_spilling_into(self.step(step, lane)))
        if len(self.delays_used) < _MOST_DELAYS_REMEMBERED:
            self.delays_used[name] = step, queue
        return queue

    def outcomes(self, instance: str, *, own: bool) -> Queue:
        name = f"{self._namespace}.outcomes.{instance}"
        return (
            _quorum(name, delivery_limit=_NO_LIMIT, expires=_UNUSED_OUTCOMES_LAST)
            if own
            else Queue(name, None)
        )

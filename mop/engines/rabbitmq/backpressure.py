"""Steps that have ended, and whose messages wait for room in a queue. They stay unacknowledged meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from mop.engines.engine import Delivery
from mop.engines.rabbitmq.lane_consumer import WIDEST_WINDOW
from mop.engines.rabbitmq.step_consumer import StepConsumer
from mop.engines.rabbitmq.storing.sender import PublishGroup
from mop.loop.loop import Loop, Timer


class Backpressure:
    """After `longest_hold` the broker would take a step's message back, and the step would run again."""

    def __init__(self, loop: Loop, consumers: Mapping[str, StepConsumer], longest_hold: float) -> None:
        self._loop, self._consumers, self._longest_hold = loop, consumers, longest_hold
        self._waiting: dict[PublishGroup, tuple[str, str, Timer]] = {}
        self._waits_for: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def begin(self, group: PublishGroup, delivery: Delivery, target: str) -> None:
        step, deadline = delivery.run.step, delivery.since + self._longest_hold
        if group in self._waiting or step not in self._consumers:
            return
        timer = self._loop.timer(group.stop_waiting)
        self._waiting[group] = step, target, timer
        self._waits_for[step][target] += 1
        consumer = self._consumers[step]
        is_clogged = self._waits_for[step].total() > WIDEST_WINDOW or consumer.is_behind
        # In a circle of full queues, the room that it waits for can come only after it has gone on.
        timer.set(self._loop.now if is_clogged and self._leads_to(target, step) else deadline)
        if not is_clogged:
            consumer.make_way(1)

    def end(self, group: PublishGroup) -> None:
        if found := self._waiting.pop(group, None):
            step, target, timer = found
            timer.set(None)
            self._waits_for[step] -= Counter([target])

    def by_target(self) -> Counter[str]:
        return sum(self._waits_for.values(), Counter())

    def clear(self) -> None:
        for group in list(self._waiting):
            self.end(group)

    def _leads_to(self, start: str, goal: str) -> bool:
        reached = [start]
        for step in reached:
            reached += [one for one in self._waits_for.get(step, ()) if one not in reached]
        return goal in reached

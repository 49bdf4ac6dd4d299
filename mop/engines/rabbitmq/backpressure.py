"""Steps that have ended, and whose messages wait for room in a queue. They stay unacknowledged meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from mop.engines.engine import Delivery
from mop.engines.rabbitmq.lane_consumer import LaneConsumer
from mop.engines.rabbitmq.step_consumer import StepConsumer
from mop.engines.rabbitmq.storing.sender import PublishGroup
from mop.engines.rabbitmq.storing.started_runs import change_size
from mop.loop.loop import Loop, Timer
from mop.route_model.run import Change

_MOST_WAITING = 128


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
        is_clogged = self._waits_for[step].total() >= _MOST_WAITING or consumer.is_behind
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


class StepEnd(PublishGroup):
    """Its message is acknowledged once all that follows from it is stored."""

    __slots__ = ("_backpressure", "_consumer", "_delivery", "_done", "_is_stored", "_size")

    def __init__(
        self,
        backpressure: Backpressure,
        consumer: LaneConsumer,
        delivery: Delivery,
        change: Change,
        done: Callable[[], object],
    ) -> None:
        super().__init__(delivery.receipt.session)
        self._backpressure, self._consumer, self._delivery = backpressure, consumer, delivery
        self._done, self._is_stored, self._size = done, False, delivery.size + change_size(change)
        consumer.note_unstored(self._size)

    def waits(self, step: str) -> None:
        if not self._is_stored and self.session.is_open:
            self._backpressure.begin(self, self._delivery, step)

    def stored(self, is_as_it_was: bool) -> None:
        self._is_stored = True
        self._delivery.receipt.acknowledge()
        self._backpressure.end(self)
        self._consumer.note_stored(self._size)
        if is_as_it_was:
            self._done()

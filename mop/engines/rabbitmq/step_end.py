"""A step that has ended. Its message stays unacknowledged until all that follows from it is stored."""

from collections.abc import Callable

from mop.engines.engine import Delivery
from mop.engines.rabbitmq.backpressure import Backpressure
from mop.engines.rabbitmq.lane_consumer import LaneConsumer
from mop.engines.rabbitmq.storing.sender import PublishGroup
from mop.engines.rabbitmq.storing.started_runs import change_size
from mop.route_model.run import Change


class StepEnd(PublishGroup):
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
        self._consumer.note_unstored(-self._size)
        if is_as_it_was:
            self._done()

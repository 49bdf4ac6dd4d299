"""Takes one step's messages from the broker, from each of its lanes in turn."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from mop.engines.engine import Delivery, Demand
from mop.engines.lanes import PLAIN, InTurn, Lane, Turns, lane_of
from mop.engines.rabbitmq.amqp.consumer import Consumer, Receipt
from mop.engines.rabbitmq.amqp.queues import Queues
from mop.engines.rabbitmq.amqp.session import Session
from mop.engines.rabbitmq.lane_consumer import LaneConsumer


class StepConsumer:
    def __init__(
        self,
        session: Session,
        queues: Queues,
        step: str,
        longest_hold: float,
        receive: Callable[[Lane, Receipt, bytes], None],
        ready: Callable[[], object],
    ) -> None:
        def open_lane(lane: Lane) -> LaneConsumer:
            return LaneConsumer(session, queues.step(step, lane), longest_hold, partial(receive, lane), ready)

        self._open_lane, self._turns = open_lane, Turns()
        self._plain = open_lane(PLAIN)
        self.lanes = {PLAIN: self._plain}
        self.presence = Consumer(session, queues.servers(step), lambda receipt, body: receipt.acknowledge())
        """The consumer by which other instances know that this one offers the step."""

    @property
    def held(self) -> int:
        return sum(len(lane.held) for lane in self.lanes.values())

    @property
    def is_behind(self) -> bool:
        return any(lane.is_behind for lane in self.lanes.values())

    def of(self, delivery: Delivery) -> LaneConsumer:
        return self.lanes[lane_of(delivery.run)]

    def serve(self, demand: Demand, lanes: Iterable[Lane], *, may_begin: bool) -> None:
        if self.presence.window != bool(demand.replicas):
            self.presence.set_window(int(bool(demand.replicas)))
        self.lanes |= {lane: self._open_lane(lane) for lane in lanes if lane not in self.lanes}
        for consumer in self.lanes.values():
            consumer.serve(demand if may_begin else Demand(0))

    def ready(self) -> Sequence[Delivery]:
        if len(self.lanes) == 1:
            return self._plain.ready()
        first = self.lanes[self._turns.next(self._waiting())].ready()
        return InTurn(first[0], [lane.held for lane in self.lanes.values()]) if first else ()

    def take(self, ahead: bool) -> Delivery | None:
        if len(self.lanes) == 1:
            return self._plain.take(ahead)
        lane = self._turns.next(waiting := self._waiting())
        if delivery := self.lanes[lane].take(ahead):
            self._turns.served(lane, waiting)
        return delivery

    def has_waiting(self) -> bool:
        return any([lane.has_waiting() for lane in self.lanes.values()])  # noqa: C419 - each asks the broker

    def expects(self) -> bool:
        return any(lane.expects() for lane in self.lanes.values())

    def make_way(self, messages: int) -> None:
        for lane in self.lanes.values():
            lane.make_way(messages)

    def _waiting(self) -> list[Lane]:
        waiting = [lane for lane, consumer in self.lanes.items() if consumer.has_runs]
        if waiting:
            for lane, consumer in self.lanes.items():
                if consumer.look_behind_the_last() and lane not in waiting and consumer.has_runs:
                    waiting.append(lane)
        return waiting or [PLAIN]

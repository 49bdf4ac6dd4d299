"""Takes one step's messages from the broker: many at a time while steps are quick, and none that must wait.

A message held here is out of other instances' reach, and its consumer timeout is running. So once one has
waited for a replica, all are given back, until a replica is free again.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mop.loop import Loop
from mop.routes.engine import Delivery
from mop.routes.rabbitmq.queues import Queues
from mop.routes.rabbitmq.session import Session

WIDEST_WINDOW = 128
MOST_BYTES_HELD = 32 * 1024 * 1024
_QUICK_STEP, _SMALL_MESSAGE, _QUICK_STEPS_TO_WIDEN = 0.02, 64 * 1024, 16
_OFTEN_DELIVERED = 30
_TIME_TO_ARRIVE = 0.25


class Receipt(NamedTuple):
    session: Session
    tag: int
    deliveries: int
    body: bytes


class Intake:
    def __init__(
        self,
        loop: Loop,
        session: Session,
        queues: Queues,
        step: str,
        longest_wait: float,
        receive: Callable[[Receipt], None],
    ) -> None:
        self._loop, self._session, self._queue, self._receive = loop, session, queues.step(step), receive
        self._longest_wait = longest_wait
        self.held: deque[Delivery] = deque()
        self.replicas = 0
        self._consumer: str | None = None
        self._window = self._quick_steps = self._bytes = 0
        self._declared = self._parked = False
        self._expected_until = 0.0
        self._timer = loop.timer(self._check_waiting)
        self._servers = queues.servers(step)
        self.presence: str | None = None
        """The tag of the consumer by which other instances know that this one offers the step."""
        session.declare(self._servers, partial(session.declare, self._queue, self._on_declared))

    def serve(self, replicas: int) -> None:
        self.replicas = replicas
        self._adjust()

    def hold(self, delivery: Delivery) -> None:
        delivery.since, self._expected_until = self._loop.now, 0.0
        self.held.append(delivery)
        self._bytes += delivery.size
        if self._bytes > MOST_BYTES_HELD and self._window > self.replicas:
            self._park()
        elif self._consumer is None:
            self._give_back_all()  # it was on its way when we cancelled
        elif len(self.held) == 1:
            self._timer.after(self._longest_wait)

    def take(self) -> Delivery | None:
        if self._parked:
            self._parked, self._expected_until = False, self._loop.now + _TIME_TO_ARRIVE
            self._adjust()
        if not self.held:
            return None
        delivery = self.held.popleft()
        self._bytes -= delivery.size
        return delivery

    def expects(self) -> bool:
        return self._loop.now < self._expected_until

    def note_step(self, seconds: float, size: int) -> None:
        quick = seconds < _QUICK_STEP and size < _SMALL_MESSAGE
        self._quick_steps = self._quick_steps + 1 if quick else 0
        if self._quick_steps == _QUICK_STEPS_TO_WIDEN:
            self._adjust()

    def _on_declared(self) -> None:
        self._declared = True
        self._adjust()

    def _show_presence(self) -> None:
        if self.replicas and self._declared and self.presence is None:
            self.presence = self._session.consume(
                self._servers, 1, lambda tag, *_: self._session.acknowledge(tag)
            )
        elif not self.replicas and self.presence is not None:
            self._session.cancel(self.presence)
            self.presence = None

    def _adjust(self) -> None:
        self._show_presence()
        window = 0 if self._parked or not self._declared else self.replicas
        if window and self._quick_steps >= _QUICK_STEPS_TO_WIDEN:
            window = max(window, WIDEST_WINDOW)
        if window == self._window:
            return
        if self._consumer is not None:  # a consumer's window cannot be changed
            self._session.cancel(self._consumer)
        self._window = window
        self._consumer = self._session.consume(self._queue, window, self._on_message) if window else None
        if not window:
            self._give_back_all()

    def _on_message(self, tag: int, deliveries: int, body: bytes) -> None:
        self._receive(Receipt(self._session, tag, deliveries, body))

    def _check_waiting(self) -> None:
        if self.held and self._loop.now >= self.held[0].since + self._longest_wait:
            self._park()
        elif self.held:
            self._timer.set(self.held[0].since + self._longest_wait)

    def _park(self) -> None:
        self._parked, self._quick_steps = True, 0
        self._adjust()

    def _give_back_all(self) -> None:
        receipts, self._bytes = [delivery.receipt for delivery in self.held], 0
        self.held.clear()

        def give_back(messages: int, consumers: int) -> None:
            for receipt in receipts:
                if receipt.deliveries < _OFTEN_DELIVERED:
                    self._session.give_back(receipt.tag)
                else:  # each return counts as a delivery, and a fresh copy has none
                    acknowledge = partial(self._session.acknowledge, receipt.tag)
                    self._session.publish([(self._queue, receipt.body)], acknowledge)

        if receipts:
            self._session.count(self._queue, give_back)  # queued behind the cancel, so they do not come back

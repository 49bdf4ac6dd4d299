"""Takes the messages of one lane of a step: many at a time while steps are quick, and none that must wait.

A message held here is out of other instances' reach, and its consumer timeout is running. So once one has
waited for a replica, all are given back, until a replica is free again.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from mop.engines.engine import Delivery, Demand
from mop.engines.rabbitmq.amqp.consumer import Consumer, Receipt
from mop.engines.rabbitmq.amqp.declarer import Count
from mop.engines.rabbitmq.amqp.publisher import OutgoingMessage, Refusal
from mop.engines.rabbitmq.amqp.queues import Queue
from mop.engines.rabbitmq.amqp.session import Session

_WIDE_WINDOW, WIDEST_WINDOW = 128, 256
_SHORT_LAP = 0.125
"""If a wide window of steps is stored within this time, the trips to the broker are what they wait for."""
_COUNT_EVERY = 0.25
_MOST_A_BROKER_GIVES = 65_535
MOST_BYTES_HELD = 32 * 1024 * 1024
_MOST_BYTES_UNSTORED = 16 * 1024 * 1024
_QUICK_STEP, _SMALL_MESSAGE, _QUICK_STEPS_TO_WIDEN = 0.02, 64 * 1024, 16
_TIME_TO_ARRIVE, _LONGEST_WAIT_FOR_A_REPLICA = 0.25, 0.5


class LaneConsumer:
    """`longest_hold` is how much of its consumer timeout a message may spend before its step begins."""

    def __init__(
        self,
        session: Session,
        queue: Queue,
        longest_hold: float,
        receive: Callable[[Receipt, bytes], None],
        ready: Callable[[], object],
    ) -> None:
        self._loop, self._session, self._queue = session.loop, session, queue
        self._longest_hold, self._ready = longest_hold, ready
        self.held: deque[Delivery] = deque()
        self._demand = Demand(0)
        self._quick_steps = self._bytes = self._unstored = self._copying = self._clogging = 0
        self._window_if_quick, self._stored, self._lap_began = _WIDE_WINDOW, 0, 0.0
        self._parked = self._was_drained = self._will_offer = False
        self._expected_until = self._count_again_at = 0.0
        self._backlog_seen_at = -math.inf
        self._timer = self._loop.timer(self._check_waiting)
        self._consumer = Consumer(session, self._queue, receive)

    @property
    def is_behind(self) -> bool:
        return self._unstored > _MOST_BYTES_UNSTORED

    @property
    def replicas(self) -> int:
        return self._demand.replicas

    @property
    def _longest_wait(self) -> float:
        return min(self._demand.manner.wait + _LONGEST_WAIT_FOR_A_REPLICA, self._longest_hold)

    def serve(self, demand: Demand) -> None:
        self._demand = demand
        self._adjust()

    def hold(self, delivery: Delivery) -> None:
        delivery.since, self._expected_until = self._loop.now, 0.0
        self.held.append(delivery)
        self._bytes += delivery.size
        if self._bytes > MOST_BYTES_HELD and len(self.held) > self.replicas:
            self._park()
        if not self._consumer.window:
            self._give_back_all()  # it was on its way when we cancelled
        elif len(self.held) == 1:
            self._timer.after(self._longest_wait)
        if not self._will_offer:  # with all the others that this read brings
            self._will_offer = True
            self._loop.soon(self._offer)

    def put_back(self, delivery: Delivery) -> None:
        self.held.appendleft(delivery)
        self._bytes += delivery.size
        last_chance = delivery.since + self._longest_hold
        if not self._consumer.window:
            self._give_back_all()
        elif self._loop.now >= last_chance:
            self._park()
        else:  # it has not been waiting for a free replica, so it gets the time to find one
            self._timer.set(min(self._loop.now + self._longest_wait, last_chance))
        self._loop.soon(self._ready)  # if parked too, since only a free replica's `take` ends that

    def ready(self) -> Sequence[Delivery]:
        if self.is_behind:
            return ()
        if self._parked:
            self._parked, self._expected_until = False, self._loop.now + _TIME_TO_ARRIVE
            self._adjust()
        return self.held

    def take(self, ahead: bool) -> Delivery | None:
        while not (ahead and self._parked) and self.ready():
            delivery = self.held.popleft()
            self._bytes -= delivery.size
            self._was_drained = not self.held
            if delivery.receipt.channel.is_open:  # or the broker has taken it back
                return delivery
        return None

    @property
    def has_runs(self) -> bool:
        """At hand, given back or on their way."""
        return not self.is_behind and (bool(self.held) or self._parked or self.expects())

    def look_behind_the_last(self) -> bool:
        """The next comes only once the last is acknowledged. Another lane must not get ahead meanwhile."""
        if looks := self._was_drained and not self.held and self._consumer.window > 0:
            self._was_drained, self._expected_until = False, self._loop.now + _TIME_TO_ARRIVE
            self._session.declarer.declare(self._queue).then(self._looked)
        return looks

    def remove(self, is_unwanted: Callable[[Delivery], bool]) -> list[Delivery]:
        removed = dict.fromkeys(filter(is_unwanted, self.held))
        self.held = deque(one for one in self.held if one not in removed)
        self._bytes -= sum(one.size for one in removed)
        return list(removed)

    def has_waiting(self) -> bool:
        """With every replica busy, the backlog stays in the broker, so that is asked now and then."""
        if self._loop.now >= self._count_again_at:
            self._count_again_at = self._loop.now + _COUNT_EVERY
            self._session.declarer.declare(self._queue).then(self._counted)
        is_recent = self._loop.now - self._backlog_seen_at < 4 * _COUNT_EVERY
        return bool(self.held) or is_recent

    def expects(self) -> bool:
        return self._loop.now < self._expected_until

    def note_step(self, seconds: float, size: int) -> None:
        limit = _QUICK_STEP if self._demand.manner.at_once == 1 else _LONGEST_WAIT_FOR_A_REPLICA / 2
        quick = seconds < limit and size < _SMALL_MESSAGE
        self._quick_steps = self._quick_steps + 1 if quick else 0
        if self._quick_steps == _QUICK_STEPS_TO_WIDEN:
            self._window_if_quick, self._stored, self._lap_began = _WIDE_WINDOW, 0, self._loop.now
            self._adjust()

    def note_unstored(self, size: int) -> None:
        """The bytes of a step that has ended."""
        self._unstored += size

    def note_stored(self, size: int) -> None:
        self._unstored -= size
        if self._unstored <= _MOST_BYTES_UNSTORED < self._unstored + size:
            self._ready()
        self._stored += 1
        if not self._stored % _WIDE_WINDOW:
            began, self._lap_began = self._lap_began, self._loop.now
            if self._loop.now - began < _SHORT_LAP and self._quick_steps >= _WIDE_WINDOW:
                self._window_if_quick = WIDEST_WINDOW
                self._adjust()

    def make_way(self, messages: int) -> None:
        """So many wait unacknowledged for room elsewhere, and would keep out the runs behind them."""
        self._clogging += messages
        if 2 * self._clogging >= self._consumer.window > 0:
            self._clogging = 0
            self._consumer.set_window(self._consumer.window)

    def send_to_the_back(self, delivery: Delivery, then: Callable[[], object] = lambda: None) -> None:
        receipt, run = delivery.receipt, delivery.run

        def copied(refusal: Refusal | None) -> None:
            self._copying -= delivery.size
            self._return(receipt) if refusal else receipt.acknowledge()
            then()

        if receipt.channel.is_open:
            self._copying += delivery.size
            deaths = run.deaths + max(0, receipt.deliveries - 1)  # the first may have been a return of ours
            self._session.publish(self._queue, OutgoingMessage(replace(run, deaths=deaths), copied))
        else:
            then()

    def _looked(self, count: Count) -> None:
        if not count.messages:
            self._expected_until = 0.0
            self._ready()

    def _offer(self) -> None:
        self._will_offer = False
        self._ready()

    def _counted(self, count: Count) -> None:
        self._backlog_seen_at = self._loop.now if count.messages else -math.inf
        if count.messages:
            self._ready()

    def _return(self, receipt: Receipt) -> None:
        """After any cancel, so that it does not come straight back."""
        self._consumer.after_earlier_requests(partial(receipt.channel.give_back, receipt.tag))

    def _adjust(self) -> None:
        window = 0 if self._parked else self._demand.at_once
        if window and self._quick_steps >= _QUICK_STEPS_TO_WIDEN:
            window = max(window, self._window_if_quick) if self._demand.manner.at_once == 1 else 2 * window
        window = min(window, _MOST_A_BROKER_GIVES)
        if window != self._consumer.window:
            self._consumer.set_window(window)
        if not window:
            self._give_back_all()

    def _check_waiting(self) -> None:
        if self.held and self._loop.now >= self.held[0].since + self._longest_wait:
            self._park()
        elif self.held:
            self._timer.set(self.held[0].since + self._longest_wait)

    def _park(self) -> None:
        self._parked, self._quick_steps = True, 0
        self._adjust()

    def _give_back_all(self) -> None:
        self._bytes = 0
        while self.held:
            delivery = self.held.popleft()
            # Each return counts towards a delivery limit that a policy may have set, and a copy has none.
            if delivery.receipt.deliveries and self._copying < MOST_BYTES_HELD:
                self.send_to_the_back(delivery)
            else:
                self._return(delivery.receipt)

"""Consumes one queue, on a channel of its own, and begins again after the broker refuses or cancels that."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct

from mop.engines.rabbitmq.amqp.connection import Channel
from mop.engines.rabbitmq.amqp.declarer import Count
from mop.engines.rabbitmq.amqp.problems import TRY_AGAIN_AFTER
from mop.engines.rabbitmq.amqp.publisher import Headers
from mop.engines.rabbitmq.amqp.queues import Queue
from mop.engines.rabbitmq.amqp.session import Session

_LARGEST_LIMIT = 2**16 - 1


class Receipt(Struct, frozen=True, eq=False):
    session: Session
    channel: Channel
    tag: int
    headers: Headers
    is_redelivered: bool = False
    due: int | None = None

    @property
    def waited(self) -> float:
        """An older instance gives no time, and a plugin of the broker's may give one in seconds."""
        return max(0.0, time.time() - self.due / 1000) if self.due and self.due > 10**12 else 0.0

    @property
    def deliveries(self) -> int:
        """How often it was delivered before."""
        count = self.headers.get("x-delivery-count", 0)
        return count if isinstance(count, int) else 0

    def acknowledge(self) -> None:
        self.channel.acknowledge(self.tag)


class Consumer:
    def __init__(
        self,
        session: Session,
        queue: Queue,
        receive: Callable[[Receipt, bytes], None],
        on_problem: Callable[[str], object] = lambda why: None,
    ) -> None:
        self._session, self._queue, self._receive, self._on_problem = session, queue, receive, on_problem
        self.window = 0
        self._channel: Channel | None = None
        self._consumer_tag: str | None = None
        self._ready = self._is_closed = False
        self._deferred: list[Callable[[], object]] = []
        self._again = session.loop.timer(self._declare)
        self._declare()

    @property
    def consuming(self) -> bool:
        return self._consumer_tag is not None

    @property
    def awaits_an_answer(self) -> bool:
        return self._ready and self._channel is not None and self._channel.unanswered > 0

    def set_window(self, window: int) -> None:
        """A consumer's window cannot be changed, so this makes another. It leaves out those in hand."""
        self.window = window
        if not (self._ready and (channel := self._channel) and channel.is_open):
            return
        if self._consumer_tag is not None:
            channel.raw.basic_cancel(self._consumer_tag, channel.answered())
        self._consumer_tag = None
        if window:
            channel.raw.basic_qos(prefetch_count=window, callback=channel.answered())
            self._consumer_tag = channel.raw.basic_consume(
                self._queue.name, self._deliver, callback=channel.answered()
            )
            if self._session.consuming.is_before_version_4:
                self._send_limit(channel, channel.answered())

    def close(self) -> None:
        """What it has in hand goes back."""
        self._is_closed, self._ready = True, False
        if self._channel:
            self._channel.close()

    def after_earlier_requests(self, then: Callable[[], object]) -> None:
        """Once the broker has dealt with them. Those who ask while it does so share the next round trip."""
        self._deferred.append(then)
        if len(self._deferred) == 1:
            self._make_round_trip()

    def _make_round_trip(self) -> None:
        def answered(count: int, frame: Any) -> None:
            due, self._deferred = self._deferred[:count], self._deferred[count:]
            self._make_round_trip()
            for then in due:
                then()

        if self._deferred and self._ready and (channel := self._channel) and channel.is_open:
            self._send_limit(channel, channel.answered(partial(answered, len(self._deferred))))

    def _send_limit(self, channel: Channel, answered: Callable[[Any], None]) -> None:
        """Leaves the window as it is, and on RabbitMQ 3 makes sure that a deletion cancels the consumer.

        If the queue is declared again at once, that version subscribes to the new one by itself, and then
        passes on nothing. It cannot subscribe on a channel with a global limit, so it cancels instead.
        The limit does not bind a quorum queue, and the next window lifts it.
        """
        if self._session.consuming.is_before_version_4:
            channel.raw.basic_qos(prefetch_count=_LARGEST_LIMIT, global_qos=True, callback=answered)
        else:
            channel.raw.basic_qos(prefetch_count=self.window, callback=answered)

    def _declare(self) -> None:
        if not self._is_closed:
            self._session.declarer.declare(self._queue).then(self._on_declared)

    def _on_declared(self, count: Count) -> None:
        if self._is_closed:
            return
        if count.refusal:
            self._begin_again(count.refusal)
        elif self._channel:
            self._begin()
        else:
            self._channel = Channel(self._session.consuming, self._on_open, self._on_refused)

    def _on_open(self) -> None:
        assert self._channel
        self._channel.raw.add_on_cancel_callback(self._on_cancelled)
        self._begin()

    def _begin(self) -> None:
        self._ready = True
        self.set_window(self.window)
        self._make_round_trip()

    def _deliver(self, raw: Any, method: Any, properties: Any, body: bytes) -> None:
        if (channel := self._channel) and channel.is_open:
            channel.note_delivery(method.delivery_tag)
            self._receive(
                Receipt(
                    self._session,
                    channel,
                    method.delivery_tag,
                    properties.headers or {},
                    method.redelivered,
                    properties.timestamp,
                ),
                body,
            )

    def _on_cancelled(self, frame: Any) -> None:
        if frame.method.consumer_tag == self._consumer_tag:
            self._stopped("it cancelled the consumer, as it does when a queue is deleted")

    def _on_refused(self, why: str) -> None:
        self._channel = None
        self._stopped(why)

    def _stopped(self, why: str) -> None:
        self._begin_again(self._session.problems.note(f"RabbitMQ does not deliver {self._queue.name}", why))

    def _begin_again(self, why: str) -> None:
        self._ready, self._consumer_tag = False, None
        self._again.after(TRY_AGAIN_AFTER)
        self._on_problem(why)

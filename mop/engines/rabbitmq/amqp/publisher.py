"""Publishes to one queue, on a channel of its own, so that what that queue refuses holds up no other."""

import functools
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import pika
from msgspec import Struct
from pika.spec import Basic

from mop.engines.rabbitmq.amqp.connection import AmqpConnection, Channel
from mop.engines.rabbitmq.amqp.declarer import Count
from mop.engines.rabbitmq.amqp.problems import TRY_AGAIN_AFTER, Problems
from mop.engines.rabbitmq.amqp.queues import Queue
from mop.loop.tasks import Future
from mop.route_model import formats

_MOST_UNCONFIRMED, _MOST_BYTES_UNCONFIRMED = 256, 4 * 1024 * 1024
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_LONGEST_SILENCE = 12.0  # less than the connection allows, since its end would repeat other steps

Headers = dict[str, Any]
OnWait = Callable[[str], object]


class Refusal(NamedTuple):
    why: str
    lasting: bool
    """Otherwise the queue is full, or the broker has an alarm."""


class OutgoingMessage(Struct, eq=False):
    content: object
    """Bytes, or what to write as late as can be: the messages of many children share one payload."""
    done: Callable[[Refusal | None], object]
    """Gets None once a quorum has the message."""
    on_wait: OnWait | None = None
    """Gets `step` if it has to wait for room. Without this, it is refused instead."""
    step: str = ""
    headers: Headers | None = None
    due: int | None = None
    """From when a run may begin, in Unix milliseconds. As a header, it would cost seven times as much."""
    size: int = 0
    has_waited: bool = False
    returned: bool = False

    def body(self) -> bytes:
        return formats.as_bytes(self.content)


@functools.lru_cache(1)
def _persistent(due: int | None) -> pika.BasicProperties:
    return pika.BasicProperties(delivery_mode=2, timestamp=due)


class Publisher:
    def __init__(
        self,
        connection: AmqpConnection,
        prepare: Callable[[Queue], Future[Count]],
        problems: Problems,
        queue: Queue,
    ) -> None:
        self._connection, self._prepare, self._problems, self._queue = connection, prepare, problems, queue
        self._unsent: deque[OutgoingMessage] = deque()
        self._unconfirmed: dict[int, OutgoingMessage] = {}
        self._bounced: list[OutgoingMessage] = []
        self._channel: Channel | None = None
        self._opening = False
        self._full: str | None = None
        self._tag = self._bytes = self._largest = self._accepted = 0
        self._window, self._pause = _MOST_UNCONFIRMED, _FIRST_PAUSE
        self._reopen = connection.loop.timer(self._declare)
        self._silence = connection.loop.timer(self._on_silence)
        self._reminder = connection.loop.timer(self._remind)

    @property
    def idle(self) -> bool:
        return not (self._unsent or self._unconfirmed or self._bounced or self._opening)

    def send(self, message: OutgoingMessage) -> None:
        if (why := self._connection.blocked) and not message.on_wait:
            message.done(Refusal(why, lasting=False))
            return
        self._unsent.append(message)
        if why or self._full:
            self._tell_of_wait(message)
        self._pump()

    def stop_waiting(self, on_wait: OnWait) -> None:
        for message in (*self._unsent, *self._unconfirmed.values(), *self._bounced):
            if message.on_wait == on_wait:
                message.on_wait = None

    def review(self) -> None:
        """An alarm has begun or ended, or some messages will wait no longer."""
        if why := self._connection.blocked or self._full:
            unsent, self._unsent = self._unsent, deque(one for one in self._unsent if one.on_wait)
            for message in unsent:
                self._tell_of_wait(message) if message.on_wait else message.done(Refusal(why, lasting=False))
        for message in list(self._unconfirmed.values()) if self._connection.blocked else ():
            self._tell_of_wait(message)
        self._pump()

    def resume(self) -> None:
        """The time that an alarm took was no silence of this queue's."""
        self._silence.after(_LONGEST_SILENCE)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def _tell_of_wait(self, message: OutgoingMessage) -> None:
        if message.on_wait and not message.has_waited:
            message.has_waited = True
            self._connection.loop.soon(functools.partial(message.on_wait, message.step))

    def _pump(self) -> None:
        if self._opening or not self._unsent or self._connection.blocked:
            return
        if (channel := self._channel) is None:
            self._opening = True
            self._declare()
            return
        queue = self._queue
        exchange, key = (queue.name, "") if queue.is_an_exchange else ("", queue.name)
        while self._unsent and not self._bounced and self._has_room() and channel.is_open:
            message = self._unsent[0]
            body = message.body()
            message.size = size = len(body)
            if not self._unconfirmed:
                self._silence.after(_LONGEST_SILENCE)
            elif size > self._largest:
                return  # one that is too large closes the channel, and the fate of those before it is unknown
            if size > self._largest:
                self._largest = size
            self._tag += 1
            self._unconfirmed[self._tag] = self._unsent.popleft()
            self._bytes += size
            properties = _persistent(message.due)
            if message.headers:
                properties = pika.BasicProperties(
                    delivery_mode=2, timestamp=message.due, headers=message.headers
                )
            channel.expect()
            channel.raw.basic_publish(exchange, key, body, properties, queue.arguments is not None)

    def _has_room(self) -> bool:
        return not self._unconfirmed or (
            len(self._unconfirmed) < self._window
            and self._bytes < _MOST_BYTES_UNCONFIRMED
            and self._unsent[0].size <= self._largest
        )

    def _declare(self) -> None:
        if self._queue.arguments is None:
            self._open(Count())
        else:
            self._prepare(self._queue).then(self._open)

    def _open(self, count: Count) -> None:
        def confirm() -> None:
            channel.raw.add_on_return_callback(self._on_return)
            channel.raw.confirm_delivery(self._on_confirm, channel.answered(ready))

        def ready(frame: Any) -> None:
            self._opening = False
            self._pump()

        if count.refusal:
            self._refuse_all(count.refusal)
        else:
            self._tag = self._largest = self._accepted = 0
            channel = self._channel = Channel(self._connection, confirm, self._on_refused)

    def _refuse_all(self, why: str) -> None:
        unsent, self._unsent, self._opening, self._full = self._unsent, deque(), False, None
        for message in unsent:
            message.done(Refusal(why, lasting=True))

    def _on_refused(self, why: str) -> None:
        """The broker has closed the channel at the first unconfirmed message, and ignored the rest."""
        why = self._problems.note(f"RabbitMQ refuses a message for {self._queue.name}", why)
        unconfirmed, self._unconfirmed = list(self._unconfirmed.values()), {}
        self._unsent.extendleft(reversed(self._bounced + unconfirmed[1:]))
        self._channel, self._bounced, self._bytes = None, [], 0
        if unconfirmed:
            unconfirmed[0].done(Refusal(why, lasting=True))
            self._pump()
        else:
            self._refuse_all(why)

    def _on_return(self, channel: Any, method: Any, properties: Any, body: bytes) -> None:
        self._problems.note(f"the queue {self._queue.name} was deleted", "MOP declares it again")
        for message in self._unconfirmed.values():  # a returned message has no tag, and is then confirmed
            if not message.returned and message.size == len(body) and message.body() == body:
                message.returned = True
                return

    def _on_confirm(self, frame: Any) -> None:
        method, channel = frame.method, self._channel
        if channel is None or not channel.is_open:
            return
        tags = [method.delivery_tag]
        if method.multiple:
            tags = list(itertools.takewhile(method.delivery_tag.__ge__, self._unconfirmed))
        channel.heard(len(tags))
        self._silence.after(_LONGEST_SILENCE)
        is_taken = isinstance(method, Basic.Ack)
        for tag in tags:
            message = self._unconfirmed.pop(tag)
            self._bytes -= message.size
            if message.returned or not is_taken:
                self._bounced.append(message)
            elif channel.is_open:
                self._accepted += 1
                self._window += self._window < _MOST_UNCONFIRMED
                self._full, self._pause = None, _FIRST_PAUSE
                message.done(None)
        if self._bounced and not self._unconfirmed:
            self._begin_again()
        self._pump()

    def _complain(self) -> None:
        subject = f"the queue {self._queue.name} takes no messages"
        self._full = self._problems.note(subject, "it is full, or has no leader")
        self._reminder.after(TRY_AGAIN_AFTER)

    def _remind(self) -> None:
        if self._full and not self.idle and not self._connection.ended:
            self._complain()

    def _on_silence(self) -> None:
        """A queue that has lost its leader may never answer on this channel."""
        if self._unconfirmed and self._channel and self._channel.is_open and not self._connection.blocked:
            self._bounced += self._unconfirmed.values()
            self._unconfirmed, self._bytes, self._accepted = {}, 0, 0
            self._begin_again()

    def _begin_again(self) -> None:
        """A channel that found the queue full is refused until a fifth is free; a new one is not."""
        bounced, self._bounced = self._bounced, []
        was_deleted = any(message.returned for message in bounced)
        was_full = not (self._accepted or was_deleted)
        for message in bounced:
            message.returned = False
        self._unsent.extendleft(reversed(bounced))
        self.close()
        self._opening, self._window = True, 1
        if was_full:
            self._complain()
            self.review()
        # RabbitMQ 3.10 neither cancels nor serves the consumers of a queue that is made again at once.
        self._reopen.after(_LONGEST_PAUSE if was_deleted else self._pause if was_full and self._unsent else 0)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)

"""One connection to the broker, from its opening to its loss. Any surprise ends it, and another is made."""

import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

import pika
from pika.spec import Basic

from mop.loop import Loop
from mop.routes.rabbitmq.ioloop import PikaLoop
from mop.routes.rabbitmq.queues import Queue

PATIENCE = 20.0
_HEARTBEAT = 10
_PERSISTENT = pika.BasicProperties(delivery_mode=2)

OnMessage = Callable[[int, int, bytes], None]
"""Takes the delivery's tag, how often it was delivered before, and its body."""


class Owner(Protocol):
    refused: dict[str, str]
    """Steps' queues that the broker will not declare, each with the reason."""

    def opened(self, session: "Session") -> None: ...
    def lost(self, session: "Session", why: str) -> None: ...
    def blocked(self, why: str | None) -> None: ...


def parameters_of(url: str) -> Any:
    """For amqps:// pika verifies the certificate and the host's name, against the system's authorities."""
    parameters = pika.URLParameters(url)
    if parameters.heartbeat is None:
        parameters.heartbeat = _HEARTBEAT
    parameters.connection_attempts, parameters.socket_timeout, parameters.stack_timeout = 1, 5, 10
    return parameters


def _cause(error: BaseException) -> str:
    """pika wraps the real error in several of its own."""
    inner = getattr(error, "exceptions", None) or [getattr(error, "exception", None), *error.args]
    nested = [one for one in inner if isinstance(one, BaseException)]
    return _cause(nested[-1]) if nested else f"{type(error).__name__}: {error}"


class Session:
    """A callback that is given here is never called once the session is lost."""

    def __init__(self, loop: Loop, parameters: Any, owner: Owner) -> None:
        self._loop, self._owner, self._io = loop, owner, PikaLoop(loop)
        self.address = f"{parameters.host}:{parameters.port}"
        self.is_open = self._ended = self._is_blocked = False
        self.proven = False
        """The broker has accepted all that was asked of it at least once."""
        self._declared: dict[str, list[Callable[[], object]] | None] = {}
        self._published = itertools.count(1)
        self._unconfirmed: dict[int, Callable[[], object]] = {}
        self._unanswered = 0
        self._watchdog = loop.timer(self._on_silence)
        self._channel: Any = None
        self._connection: Any = pika.SelectConnection(
            parameters, self._on_open, self._on_closed, self._on_closed, custom_ioloop=cast(Any, self._io)
        )

    @property
    def idle(self) -> bool:
        return not self._unanswered

    def expect_more(self, more: bool) -> None:
        self._io.busy = more

    def answered(self, callback: Callable[[Any], object]) -> Callable[[Any], None]:
        """Wrap the callback of a request to the broker, which then has a deadline."""
        self._expect()

        def on_answer(answer: Any) -> None:
            self._heard(1)
            if not self._ended:
                callback(answer)

        return on_answer

    def declare(self, queue: Queue, then: Callable[[], object]) -> None:
        def declared(messages: int, consumers: int) -> None:
            callbacks, self._declared[queue.name] = self._declared[queue.name], None
            for callback in callbacks or ():
                callback()

        if queue.arguments is not None and queue.name not in self._declared:
            self._declared[queue.name] = []
            self.count(queue, declared)
        waiting = self._declared.get(queue.name)
        then() if waiting is None else waiting.append(then)

    def count(self, queue: Queue, done: Callable[[int, int], object]) -> None:
        """`done` gets the numbers of ready messages and of consumers."""
        if self._usable() and queue.name not in self._owner.refused:
            callback = self.answered(
                lambda frame: done(frame.method.message_count, frame.method.consumer_count)
            )
            self._channel.queue_declare(
                queue.name, durable=True, arguments=queue.arguments, callback=callback
            )

    def publish(self, messages: list[tuple[Queue, bytes]], confirmed: Callable[[], object]) -> None:
        """`confirmed` is called once a quorum has them all."""
        left = len(messages)

        def one_confirmed() -> None:
            nonlocal left
            left -= 1
            if not left:
                confirmed()

        def send(queue: Queue, body: bytes) -> None:
            if self._usable():
                self._unconfirmed[next(self._published)] = one_confirmed
                self._expect()
                self._channel.basic_publish(
                    "", queue.name, body, _PERSISTENT, mandatory=queue.arguments is not None
                )

        for queue, body in messages:
            self.declare(queue, partial(send, queue, body))
        if not messages:
            confirmed()

    def consume(self, queue: Queue, window: int, on_message: OnMessage) -> str:
        """The queue must be declared. Returns the consumer's tag."""

        def deliver(channel: Any, method: Any, properties: Any, body: bytes) -> None:
            count = (properties.headers or {}).get("x-delivery-count", 0)
            if not self._ended:
                on_message(method.delivery_tag, count if isinstance(count, int) else 0, body)

        if not self._usable():
            return ""
        self._channel.basic_qos(prefetch_count=window, callback=self.answered(lambda frame: None))
        tag: str = self._channel.basic_consume(
            queue.name, deliver, callback=self.answered(lambda frame: None)
        )
        return tag

    def cancel(self, consumer: str, then: Callable[[], object] = lambda: None) -> None:
        if self._usable():
            self._channel.basic_cancel(consumer, self.answered(lambda frame: then()))

    def acknowledge(self, tag: int) -> None:
        if self._usable():
            self._channel.basic_ack(tag)

    def give_back(self, tag: int) -> None:
        if self._usable():
            self._channel.basic_nack(tag, requeue=True)

    def end(self, why: str) -> None:
        if not self._ended:
            self._ended, self.is_open = True, False
            self._watchdog.set(None)
            self._io.hang_up()
            self._loop.soon(lambda: self._owner.lost(self, why))

    def close(self, closed: Callable[[], object]) -> None:
        """Politely, so that the broker has read every acknowledgement."""
        self._connection.add_on_close_callback(lambda connection, reason: closed())
        self._ended, self.is_open = True, False
        self._connection.close()

    def _usable(self) -> bool:
        return not self._ended and self._channel.is_open

    def _expect(self) -> None:
        self._unanswered += 1
        if self._unanswered == 1:
            self._watchdog.after(PATIENCE)

    def _heard(self, answers: int) -> None:
        self._unanswered -= answers
        self.proven |= self.is_open and not self._unanswered
        self._watchdog.set(self._loop.now + PATIENCE if self._unanswered and not self._ended else None)

    def _on_silence(self) -> None:
        if self._is_blocked:
            self._watchdog.after(PATIENCE)
        else:
            self.end(f"it has not answered for {PATIENCE:g} s")

    def _on_open(self, connection: Any) -> None:
        connection.add_on_connection_blocked_callback(lambda _, frame: self._on_blocked(frame.method.reason))
        connection.add_on_connection_unblocked_callback(lambda _, frame: self._on_blocked(None))
        self._channel = connection.channel(on_open_callback=self.answered(self._on_channel))
        self._channel.add_on_close_callback(self._on_closed)

    def _on_channel(self, channel: Any) -> None:
        channel.add_on_return_callback(lambda _, method, *rest: self.end(f"{method.routing_key} was deleted"))
        channel.add_on_cancel_callback(lambda frame: self.end("it cancelled a consumer"))
        channel.confirm_delivery(self._on_confirm, self.answered(self._on_ready))

    def _on_ready(self, frame: Any) -> None:
        self.is_open = True
        self._owner.opened(self)

    def _on_confirm(self, frame: Any) -> None:
        method = frame.method
        if not isinstance(method, Basic.Ack):
            self.end("it refused a message")
        tags = [method.delivery_tag]
        if method.multiple:
            tags = list(itertools.takewhile(method.delivery_tag.__ge__, self._unconfirmed))
        self._heard(len(tags))
        for tag in tags:
            if not self._ended:
                self._unconfirmed.pop(tag)()

    def _on_blocked(self, reason: str | None) -> None:
        self._is_blocked = reason is not None
        self._heard(0)
        self._owner.blocked(reason)

    def _on_closed(self, source: Any, error: BaseException) -> None:
        # Asking again would end every later session too, and repeat the step that leads there.
        if found := re.search(
            r"(?:PRECONDITION_FAILED|ACCESS_REFUSED).*? queue '(.*?\.step\..*?)' in vhost", str(error)
        ):
            self._owner.refused[found[1]] = f"{_cause(error)}; put that queue right, then restart MOP"
        self.end(_cause(error))

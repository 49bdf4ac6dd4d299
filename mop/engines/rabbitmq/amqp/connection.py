"""One connection to the broker, and its channels. A refusal closes a channel, and harms no other."""

import bisect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

import pika
from pika.exceptions import ChannelClosedByBroker, NoFreeChannels

from mop.engines.rabbitmq.amqp.ioloop import PikaLoop
from mop.loop.loop import Loop

PATIENCE = 20.0
_HEARTBEAT = 10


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


class AmqpConnection:
    def __init__(self, loop: Loop, lost: Callable[[str], object]) -> None:
        self.loop, self.io, self._lost = loop, PikaLoop(loop), lost
        self.raw: Any = None
        self.ended = self.proven = False
        """`proven` once the broker has answered all that was asked of it."""
        self.blocked: str | None = None
        self.unanswered = 0
        self._watchdog = loop.timer(self._on_silence)

    def open(self, parameters: Any, opened: Callable[[], None]) -> None:
        self.raw = pika.SelectConnection(
            parameters, lambda _: opened(), self.on_closed, self.on_closed, custom_ioloop=cast(Any, self.io)
        )

    @property
    def is_before_version_4(self) -> bool:
        return str(self.raw.server_properties.get("version")).startswith("3.")

    def watch_alarms(self, changed: Callable[[], object]) -> None:
        def note(reason: str | None) -> None:
            self.blocked = reason and f"RabbitMQ is blocking publishers: {reason}"
            self.heard(0)
            changed()

        self.raw.add_on_connection_blocked_callback(lambda _, frame: note(frame.method.reason or "an alarm"))
        self.raw.add_on_connection_unblocked_callback(lambda _, frame: note(None))

    def expect(self) -> None:
        self.unanswered += 1
        if self.unanswered == 1:
            self._watchdog.after(PATIENCE)

    def heard(self, answers: int) -> None:
        self.unanswered -= answers
        self.proven |= not self.unanswered
        self._watchdog.set(self.loop.now + PATIENCE if self.unanswered and not self.ended else None)

    def hang_up(self) -> None:
        self.ended = True
        self._watchdog.set(None)
        self.io.hang_up()

    def close(self, closed: Callable[[], object]) -> None:
        """Politely, so that the broker has read every acknowledgement."""
        self.ended = True
        if self.raw.is_open:
            self.raw.add_on_close_callback(lambda connection, reason: closed())
            self.raw.close()
        else:
            closed()

    def on_closed(self, source: Any, error: BaseException) -> None:
        if not self.ended:
            self._lost(_cause(error))

    def _on_silence(self) -> None:
        if self.blocked:
            self._watchdog.after(PATIENCE)
        elif not self.ended:
            self._lost(f"it has not answered for {PATIENCE:g} s")


class Channel:
    """`refused` gets the broker's words. No callback is called once the channel or its connection is gone."""

    def __init__(
        self, connection: AmqpConnection, opened: Callable[[], object], refused: Callable[[str], object]
    ) -> None:
        self._connection, self._refused = connection, refused
        self.unanswered, self._requests, self._gone = 0, 0, False
        self._in_hand: OrderedDict[int, None] = OrderedDict()
        self._to_acknowledge: list[int] = []
        self.raw: Any = None
        if connection.ended:
            return
        try:
            self.raw = connection.raw.channel(on_open_callback=self.answered(lambda _: opened()))
        except NoFreeChannels:
            connection.loop.soon(lambda: self._refuse("the broker's channel_max is reached"))
        else:
            self.raw.add_on_close_callback(self._on_closed)

    @property
    def is_open(self) -> bool:
        return not (self._gone or self._connection.ended) and self.raw is not None and self.raw.is_open

    def answered(self, callback: Callable[[Any], object] = lambda answer: None) -> Callable[[Any], None]:
        """Wrap the callback of a request to the broker, which then has a deadline."""
        self.expect()
        self._note_requests(1)

        def on_answer(answer: Any) -> None:
            if self.is_open:
                self.heard(1)
                self._note_requests(-1)
                callback(answer)

        return on_answer

    def expect(self) -> None:
        self.unanswered += 1
        self._connection.expect()

    def heard(self, answers: int) -> None:
        self.unanswered -= answers
        self._connection.heard(answers)

    def note_delivery(self, tag: int) -> None:
        self._in_hand[tag] = None

    def acknowledge(self, tag: int) -> None:
        """With all the others of this turn of the loop."""
        if not self._to_acknowledge and self.is_open:
            self.expect()
            self._connection.loop.soon(self._acknowledge_all)
        del self._in_hand[tag]
        self._to_acknowledge.append(tag)

    def give_back(self, tag: int) -> None:
        """This counts towards the queue's delivery limit."""
        del self._in_hand[tag]
        if self.is_open:
            self.raw.basic_nack(tag, requeue=True)

    def close(self) -> None:
        if self._to_acknowledge:
            self._acknowledge_all()
        if self.is_open:
            self.raw.close()
        self._forget()

    def _acknowledge_all(self) -> None:
        """One frame for many is cheaper. The broker also delays a flood, and drops that at a close."""
        if self.is_open:
            tags, self._to_acknowledge = sorted(self._to_acknowledge), []
            together = bisect.bisect(tags, next(iter(self._in_hand), tags[-1]))
            if together:
                self.raw.basic_ack(tags[together - 1], multiple=True)
            for tag in tags[together:]:
                self.raw.basic_ack(tag)
            self.heard(1)

    def _forget(self) -> None:
        self._gone = True
        self.heard(self.unanswered)
        self._note_requests(-self._requests)

    def _note_requests(self, count: int) -> None:
        self._requests += count
        self._connection.io.note_requests(count)

    def _refuse(self, why: str) -> None:
        if not (self._gone or self._connection.ended):
            self._forget()
            self._refused(why)

    def _on_closed(self, channel: Any, error: BaseException) -> None:
        if isinstance(error, ChannelClosedByBroker):
            self._refuse(error.reply_text)
        elif not self._gone:
            self._connection.on_closed(channel, error)

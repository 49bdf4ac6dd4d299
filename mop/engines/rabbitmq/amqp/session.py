"""Two connections to one node, which open and end together.

During an alarm the broker reads nothing more from a connection that publishes, acknowledgements included.
So the one that consumes never does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from mop.engines.rabbitmq.amqp.connection import AmqpConnection
from mop.engines.rabbitmq.amqp.declarer import Count, Declarer
from mop.engines.rabbitmq.amqp.problems import Problems
from mop.engines.rabbitmq.amqp.publisher import OnWait, OutgoingMessage, Publisher, Refusal
from mop.engines.rabbitmq.amqp.queues import Queue
from mop.loop.loop import Loop
from mop.loop.tasks import Future, Tasks
from mop.route_model.formats import Notice
from mop.route_model.hops import FORMAT_WITH_SHAPES
from worker_runtime.errors import Unavailable

_MOST_BYTES_IN_HAND = 16 * 1024 * 1024
_CLOSE_UNUSED_AFTER = 30.0


class Owner(Protocol):
    def opened(self, session: "Session") -> None: ...
    def lost(self, session: "Session", why: str) -> None: ...
    def blocked(self, why: str | None) -> None: ...


class Session:
    """A callback that is given here is never called once the session is lost, and `tasks` are cancelled."""

    def __init__(self, loop: Loop, parameters: Any, problems: Problems, owner: Owner) -> None:
        self.loop, self.parameters, self.problems, self._owner = loop, parameters, problems, owner
        self.address = f"{parameters.host}:{parameters.port}"
        self.is_open = False
        self.tasks = Tasks(loop)
        self.consuming, self._publishing = AmqpConnection(loop, self.end), AmqpConnection(loop, self.end)
        self.declarer = Declarer(self.consuming, problems)
        self._publishers: dict[str, Publisher] = {}
        self._used: set[str] = set()
        self._in_hand = 0
        self._tidy = loop.timer(self._close_unused)
        self.consuming.open(parameters, partial(self._publishing.open, parameters, self._on_open))

    @property
    def proven(self) -> bool:
        return self.consuming.proven

    @property
    def idle(self) -> bool:
        return not self.consuming.unanswered and all(
            publisher.idle for publisher in self._publishers.values()
        )

    def expect_more(self, more: bool) -> None:
        self.consuming.io.busy = self._publishing.io.busy = more

    def publish(self, queue: Queue, message: OutgoingMessage) -> None:
        if not self.is_open:
            return
        if (publisher := self._publishers.get(queue.name)) is None:
            publisher = self._publishers[queue.name] = Publisher(
                self._publishing, self._prepare, self.problems, queue
            )
        self._used.add(queue.name)
        publisher.send(message)

    def stop_waiting(self, on_wait: OnWait) -> None:
        """The messages that have this `on_wait`, and find no room, are refused from now on."""
        for publisher in self._publishers.values():
            publisher.stop_waiting(on_wait)
        self._review()

    def weigh(self, size: int) -> None:
        """Count bytes received, or with a negative size dealt with. AMQP's window counts only messages."""
        self._in_hand += size
        self.consuming.io.pause_reading(self._in_hand > _MOST_BYTES_IN_HAND)

    def end(self, why: str) -> None:
        if not self.consuming.ended:
            self.is_open = False
            self.consuming.hang_up()
            self._publishing.hang_up()
            self.loop.soon(partial(self._on_lost, why))

    def close(self, closed: Callable[[], object]) -> None:
        self.is_open = False
        self._publishing.close(lambda: None)
        self.consuming.close(closed)

    def _prepare(self, queue: Queue) -> Future[Count]:
        if queue.announced_on is None:
            return self.declarer.declare(queue)
        return self.tasks.start(self._declare_and_announce(queue, queue.announced_on))

    async def _declare_and_announce(self, queue: Queue, exchange: Queue) -> Count:
        """In that order, so that an instance which connects meanwhile either finds it or is told."""
        queues = (*queue.needs, queue)
        for one in queues:
            if (count := await self.declarer.declare(one)).refusal:
                return count
        told: Future[Refusal | None] = Future()
        notice = Notice(FORMAT_WITH_SHAPES, [one.name for one in queues])
        self.publish(exchange, OutgoingMessage(notice, told.resolve, on_wait=lambda step: None))
        return Count(refusal=refusal.why) if (refusal := await told) else count

    def _on_open(self) -> None:
        if self.consuming.ended:  # while the second was still connecting
            self._publishing.hang_up()
            return
        self.is_open = True
        self._publishing.watch_alarms(self._on_alarm)
        self._tidy.after(_CLOSE_UNUSED_AFTER)
        self._owner.opened(self)

    def _on_lost(self, why: str) -> None:
        self._owner.lost(self, why)  # first, since it words the error for those who wait
        self.tasks.cancel(Unavailable(self.problems.secrets.mask(why)))

    def _on_alarm(self) -> None:
        if self.is_open:
            self._owner.blocked(self._publishing.blocked)
            for publisher in self._publishers.values():
                publisher.resume()
            self._review()

    def _review(self) -> None:
        for publisher in list(self._publishers.values()) if self.is_open else ():
            publisher.review()

    def _close_unused(self) -> None:
        if self.is_open:
            for name in self._publishers.keys() - self._used:
                if self._publishers[name].idle:
                    self._publishers.pop(name).close()
            self._used.clear()
            self._tidy.after(_CLOSE_UNUSED_AFTER)

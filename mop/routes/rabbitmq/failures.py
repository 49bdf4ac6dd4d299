"""The queue of failed runs. AMQP cannot browse, so a look takes the messages and then gives them back."""

import hashlib
from collections.abc import Callable
from functools import partial

from ipc import codec
from mop.loop import Loop
from mop.routes import formats, model
from mop.routes.engine import Record
from mop.routes.formats import Failure, Unreadable
from mop.routes.model import FORMAT, Hop, Run
from mop.routes.rabbitmq.queues import Queue
from mop.routes.rabbitmq.session import Session

MOST_SEEN = 65_535
_QUIET_MEANS_DONE = 2.0
_LOOK_AGAIN_AFTER, _MOST_LOOKS = 0.02, 100

Visit = Callable[[Failure, Callable[[], None]], bool]
"""Takes a failure and a function that removes it. Returns True if it will call that, now or later."""


def unreadable(step: str, body: bytes, why: str, now: float) -> Failure:
    return Failure(FORMAT, f"unreadable-{hashlib.sha256(body).hexdigest()[:16]}", step, why, "", now, body)


def read_failure(body: bytes) -> Failure:
    try:
        return formats.read(Failure, body)
    except Unreadable as error:
        why = str(error)
    try:
        run = formats.read(Run, body)
        return Failure(
            FORMAT, run.id, run.hops[0].step, "the broker's delivery limit was reached", "", 0, body
        )
    except (Unreadable, IndexError):
        return unreadable("", body, why, 0)


def run_of(failure: Failure) -> Run | None:
    try:
        run = formats.read(Run, failure.message)
    except Unreadable:
        return None
    return run if run.hops else None


def as_record(failure: Failure) -> Record:
    hops = (Hop(failure.step, failure.step),)
    stand_in = Run(FORMAT, failure.id, "", hops, codec.encode(failure.message[: codec.MAX_VALUE_BYTES]), "")
    return Record(
        model.abort(run_of(failure) or stand_in, failure.error, failure.traceback), failure.time or None
    )


class Look:
    """One pass over the failures that are there when it begins."""

    def __init__(
        self, loop: Loop, session: Session, queue: Queue, window: int, visit: Visit, done: Callable[[], None]
    ) -> None:
        self._loop, self._session, self._queue, self._visit, self._done = loop, session, queue, visit, done
        self._window = window
        self._kept: list[int] = []
        self._unseen = self._removing = 0
        self._consumer: str | None = None
        self._quiet = loop.timer(self._stop)
        self._count_until(
            lambda messages, consumers: not consumers, self._begin
        )  # another instance may be looking

    def _count_until(
        self, enough: Callable[[int, int], bool], then: Callable[[int], None], looks: int = 1
    ) -> None:
        def counted(messages: int, consumers: int) -> None:
            if enough(messages, consumers) or looks >= _MOST_LOOKS:
                then(messages)
            else:
                self._loop.timer(partial(self._count_until, enough, then, looks + 1)).after(_LOOK_AGAIN_AFTER)

        self._session.count(self._queue, counted)

    def _begin(self, messages: int) -> None:
        if not messages:
            self._done()
            return
        self._unseen = min(messages, MOST_SEEN) if self._window == MOST_SEEN else messages
        self._consumer = self._session.consume(self._queue, min(self._unseen, self._window), self._on_message)
        self._quiet.after(_QUIET_MEANS_DONE)

    def _on_message(self, tag: int, deliveries: int, body: bytes) -> None:
        self._unseen -= 1
        self._removing += 1
        if self._unseen < 0 or not self._visit(read_failure(body), partial(self._remove, tag)):
            self._removing -= 1
            self._kept.append(tag)
        self._quiet.after(_QUIET_MEANS_DONE if self._unseen > 0 else 0)

    def _remove(self, tag: int) -> None:
        self._removing -= 1
        self._session.acknowledge(tag)

    def _stop(self) -> None:
        if self._removing and self._session.is_open:
            self._quiet.after(_LOOK_AGAIN_AFTER)
        elif self._consumer is not None:
            consumer, self._consumer, self._unseen = self._consumer, None, 0
            self._session.cancel(consumer, self._give_back)

    def _give_back(self) -> None:
        for tag in self._kept:
            self._session.give_back(tag)
        # The next look must find them there.
        self._count_until(
            lambda messages, consumers: messages >= len(self._kept), lambda messages: self._done()
        )

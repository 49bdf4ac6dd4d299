"""Stores a change, and then tells this instance's listeners what became of it."""

import time
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from mop.engines.engine import RunChanged, ShapePassed, given_up
from mop.engines.rabbitmq.amqp.consumer import Receipt
from mop.engines.rabbitmq.amqp.session import Session
from mop.engines.rabbitmq.storing import failures
from mop.engines.rabbitmq.storing.sender import Placed, PublishGroup, Sender
from mop.engines.rabbitmq.storing.started_runs import StartedRuns
from mop.events.stream import EventStream
from mop.loop.tasks import Future, gather, result_of
from mop.route_model.formats import Unreadable
from mop.route_model.join import reports_to_a_join
from mop.route_model.run import FAILED, RUNNING, Change, Run


class Storer:
    def __init__(self, events: EventStream, sender: Sender, started_runs: StartedRuns) -> None:
        self._events, self._sender, self._started_runs = events, sender, started_runs

    def store(self, group: PublishGroup, before: Run, change: Change, done: Callable[[bool], object]) -> None:
        """`done` is told whether it was stored as it is, or refused by the broker and stored as failed."""
        self._started_runs.moved(change)
        storing = _Storing(self._events, self._sender, group, before, change, done)
        self._sender.place(group, change, before, storing.placed)

    def add(self, session: Session, change: Change) -> Future[None]:
        """One that follows from no step and no shape."""
        stored: Future[None] = Future()
        self.store(PublishGroup(session), change.run, change, lambda _: stored.resolve())
        return stored

    def move_on(self, session: Session, before: Run, change: Change) -> Future[None]:
        """From a shape."""

        def tell(is_as_it_was: bool) -> None:
            if is_as_it_was and change.status is FAILED:
                self._events.emit(given_up(change))
            elif is_as_it_was:
                self._events.emit(ShapePassed(change, before.step_id))
            stored.resolve()

        stored: Future[None] = Future()
        self.store(PublishGroup(session), before, change, tell)
        return stored

    def keep_unreadable(self, step: str, receipt: Receipt, body: bytes, error: Unreadable) -> None:
        def kept(acknowledge: Callable[[], None]) -> None:
            acknowledge()
            self._events.emit(given_up(failures.as_record(failure).change))

        failure = failures.unreadable(step, body, str(error), time.time())
        self._sender.store_failure(receipt.session, failure, partial(kept, weighed(receipt, len(body))))


class _Storing(Struct):
    """A change is placed, then its children are, and then starters are told: they can list any failure."""

    events: EventStream
    sender: Sender
    group: PublishGroup
    before: Run
    change: Change
    done: Callable[[bool], object]

    def placed(self, stored: Change) -> None:
        # A run that was refused starts no child, since its retry would start that again.
        if stored is self.change and stored.children:
            placing = (result_of(self.sender.place, self.group, one, one.run) for one in stored.children)
            gather(placing).then(self._tell_all)
        else:
            self._tell(stored, self._end)

    def _tell_all(self, children: list[Change]) -> None:
        def end(stored: list[Change]) -> None:
            self._end(stored[0])
            for child, as_stored in zip(self.change.children, stored[1:], strict=True):
                if as_stored is not child:
                    self.events.emit(given_up(as_stored))

        gather(result_of(self._tell, one) for one in (self.change, *children)).then(end)

    def _tell(self, stored: Change, told: Placed) -> None:
        before = self.before if stored.run.id == self.before.id else None
        is_news = stored.status is not RUNNING or (before and self._releases_its_caller())
        if is_news and not reports_to_a_join(stored.run):
            self.sender.tell(self.group.session, stored, told, before)
        else:
            told(stored)

    def _end(self, stored: Change) -> None:
        self.done(stored is self.change)
        if stored is not self.change:
            self.events.emit(given_up(stored))
        elif stored.status is RUNNING and not (self.before.part or self._releases_its_caller()):
            self.events.emit(RunChanged(stored))

    def _releases_its_caller(self) -> bool:
        return self.before.holds_its_caller and not self.change.run.holds_its_caller


def weighed(receipt: Receipt, size: int) -> Callable[[], None]:
    """Count it against the bytes that the session may read ahead, until the function is called."""
    receipt.session.weigh(size)

    def acknowledge() -> None:
        receipt.session.weigh(-size)
        receipt.acknowledge()

    return acknowledge

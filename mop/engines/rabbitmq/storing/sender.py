"""Puts changes in the broker, and tells the instances that started their runs."""

import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from mop.engines.lanes import lane_of
from mop.engines.rabbitmq.amqp.publisher import OnWait, OutgoingMessage, Refusal
from mop.engines.rabbitmq.amqp.queues import Queue, Queues
from mop.engines.rabbitmq.amqp.session import Session
from mop.engines.rabbitmq.storing.failure_counts import FailureCounts
from mop.engines.rabbitmq.storing.failures import failure_of
from mop.engines.rabbitmq.storing.outbox import Outbox
from mop.engines.rabbitmq.storing.started_runs import StartedRuns
from mop.route_model import advance, fan, join
from mop.route_model.formats import Failure, Outcome
from mop.route_model.hops import WaitHop
from mop.route_model.run import DONE, FAILED, RUNNING, Change, Run, Status

_LONGEST_BRIEF_ERROR = 300

Placed = Callable[[Change], object]
"""Takes the change as it was stored: a failure, if the broker refused it for good."""


class PublishGroup:
    """The messages that follow from one event. They wait for room in their queues, until told not to."""

    __slots__ = ("_on_wait", "session")

    def __init__(self, session: Session, on_wait: OnWait | None = None) -> None:
        self.session, self._on_wait = session, on_wait

    def send(
        self,
        queue: Queue,
        step: str,
        content: object,
        done: Callable[[Refusal | None], object],
        delay: float = 0.0,
    ) -> None:
        due = int((time.time() + delay) * 1000)
        self.session.publish(queue, OutgoingMessage(content, done, self.waits, step, None, due))

    def waits(self, step: str) -> None:
        """A message has found no room at that step."""
        if self._on_wait:
            self._on_wait(step)

    def stop_waiting(self) -> None:
        self.session.stop_waiting(self.waits)


class Sender:
    def __init__(
        self,
        instance: str,
        queues: Queues,
        started_runs: StartedRuns,
        outbox: Outbox,
        failure_counts: FailureCounts,
    ) -> None:
        self._instance, self._queues, self._started_runs = instance, queues, started_runs
        self._outbox, self._failure_counts = outbox, failure_counts

    def place(self, group: PublishGroup, change: Change, before: Run, placed: Placed) -> None:
        """If the broker will not carry it, the run fails as it was `before`."""
        if change.status is FAILED and not join.reports_to_a_join(change.run):
            self.store_failure(group.session, failure_of(change, time.time()), partial(placed, change))
        else:
            self.enqueue(group, change, partial(self._answered, group.session, change, before, placed))

    def enqueue(self, group: PublishGroup, change: Change, done: Callable[[Refusal | None], object]) -> None:
        if address := self._address(change):
            group.send(address[0], change.run.step, address[1], done, change.delay)
        else:
            done(None)

    def store_failure(self, session: Session, failure: Failure, then: Callable[[], object]) -> None:
        def stored() -> None:
            self._failure_counts.add(failure.step)
            then()

        self._outbox.send(session, self._queues.failed, failure, stored)

    def tell(self, session: Session, change: Change, told: Placed, before: Run | None = None) -> None:
        """If the broker will not carry its result, the run fails as it was `before`."""
        if change.run.starter == self._instance:
            self._started_runs.record(change, partial(told, change))
            return
        queue = self._outcomes_of(change.run)
        outcome = Outcome.of(change)

        def answered(refusal: Refusal | None) -> None:
            then = partial(told, change)
            if refusal is None:
                then()
            elif refusal.lasting and change.status is not DONE:
                self._outbox.send(session, queue, _brief(outcome), then)
            elif refusal.lasting and before:
                self._fail(session, before, refusal.why, lambda failure: self.tell(session, failure, told))
            else:
                self._outbox.keep(queue, outcome, refusal.why, then)

        session.publish(queue, OutgoingMessage(outcome, answered))

    def tell_of_discard(self, session: Session, run: Run, then: Callable[[], object]) -> None:
        outcome = _brief(replace(Outcome.of(advance.abort(run, "")), discarded=True))
        self._outbox.send(session, self._outcomes_of(run), outcome, then)

    def _outcomes_of(self, run: Run) -> Queue:
        return self._queues.outcomes(run.starter[:100], own=False)

    def _address(self, change: Change) -> tuple[Queue, object] | None:
        """Where it goes on, and as what."""
        run, queues = change.run, self._queues
        if change.status is not RUNNING:
            has_ended = change.status is not Status.CANCELLED and join.reports_to_a_join(run)
            return (queues.ledger, join.ending(change)) if has_ended else None
        if not run.is_at_a_shape:
            step, lane = run.step, lane_of(run)
            return queues.delay(step, change.delay, lane) if change.delay else queues.step(step, lane), run
        if fan.fan_of(run):
            return queues.ledger, join.opening(run)
        return queues.wait(hop.until - time.time() if type(hop := run.hops[0]) is WaitHop else 0), run

    def _answered(
        self, session: Session, change: Change, before: Run, placed: Placed, refusal: Refusal | None
    ) -> None:
        if refusal is None:
            placed(change)
        elif refusal.lasting:
            why = f"{refusal.why}; before that: {change.error}" if change.error else refusal.why
            self._fail(session, before, why, placed, change.traceback)
        elif address := self._address(change):
            self._outbox.keep(*address, refusal.why, partial(placed, change))

    def _fail(self, session: Session, run: Run, why: str, placed: Placed, traceback: str = "") -> None:
        change = advance.abort(run, why, traceback)
        if join.reports_to_a_join(run):  # briefly, since its size may be the cause
            note = join.ending(change, briefly=True)
            self._outbox.send(session, self._queues.ledger, note, partial(placed, change))
        else:
            self.store_failure(session, failure_of(change, time.time()), partial(placed, change))


def _brief(outcome: Outcome) -> Outcome:
    run = replace(outcome.run, payload=b"")
    return replace(outcome, run=run, error=outcome.error[:_LONGEST_BRIEF_ERROR], traceback="")

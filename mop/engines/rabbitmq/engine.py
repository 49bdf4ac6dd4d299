"""Runs as messages. One is acknowledged only after all that follows from it is stored."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from mop.config.routes import Broker
from mop.engines.engine import (
    Delivery,
    Demand,
    Failed,
    Page,
    Record,
    Started,
    StepCancelled,
    StepCounts,
    StepOverdue,
    StepReady,
    Wanted,
    Whereabouts,
    given_up,
)
from mop.engines.lanes import Lane, lane_of
from mop.engines.rabbitmq.amqp.consumer import Consumer, Receipt
from mop.engines.rabbitmq.amqp.problems import Problems
from mop.engines.rabbitmq.amqp.queues import Queues
from mop.engines.rabbitmq.amqp.reconnect import Reconnector
from mop.engines.rabbitmq.amqp.session import Session
from mop.engines.rabbitmq.backpressure import Backpressure, StepEnd
from mop.engines.rabbitmq.failed_runs.requests import FailedRuns
from mop.engines.rabbitmq.failed_runs.scanner import Scanner
from mop.engines.rabbitmq.known_steps import KnownSteps
from mop.engines.rabbitmq.lane_consumer import WIDEST_WINDOW, LaneConsumer
from mop.engines.rabbitmq.queue_counts import QueueCounts
from mop.engines.rabbitmq.sharing.cancels import Cancels
from mop.engines.rabbitmq.sharing.notices import Notices
from mop.engines.rabbitmq.sharing.shapes import Shapes
from mop.engines.rabbitmq.starts import Starts
from mop.engines.rabbitmq.step_consumer import StepConsumer
from mop.engines.rabbitmq.storing import failures
from mop.engines.rabbitmq.storing.failure_counts import FailureCounts
from mop.engines.rabbitmq.storing.outbox import Outbox
from mop.engines.rabbitmq.storing.sender import Sender
from mop.engines.rabbitmq.storing.started_runs import StartedRuns
from mop.engines.rabbitmq.storing.storer import Storer, weighed
from mop.events.stream import EventStream
from mop.logs.secrets import Secrets
from mop.loop.loop import Loop
from mop.loop.tasks import Task, result_of
from mop.route_model import advance, formats
from mop.route_model.cancellation import Cancellation
from mop.route_model.formats import Failure, Outcome, Unreadable
from mop.route_model.join import reports_to_a_join
from mop.route_model.run import Change, Run, Status
from mop.state.database import Database

_OUTCOMES_AT_ONCE = 32
_MOST_REMEMBERED, _PAUSE_AFTER_A_LAP = 1000, 0.2


class RabbitEngine:
    name, is_shared = "rabbitmq", True

    def __init__(
        self, loop: Loop, database: Database, events: EventStream, secrets: Secrets, broker: Broker
    ) -> None:
        self._loop, self._events, self._broker, self._instance = loop, events, broker, database.instance
        self._demands: Mapping[str, Demand] = {}
        self._consumers: dict[str, StepConsumer] = {}
        self._begun: dict[Delivery, float] = {}
        self._reports: dict[Delivery, tuple[int, int]] = {}
        self._counted_steps: list[str] = []
        self._overdue = loop.timer(self._find_overdue)
        self._awaited: Container[str] | None = None
        self._passed_on: set[str] = set()
        self._closed: bool | None = None
        queues = self._queues = Queues(broker.namespace)
        failure_counts = self._failure_counts = FailureCounts()
        self._problems, self._known_steps = Problems(loop, events, secrets), KnownSteps(database)
        self._backpressure = Backpressure(loop, self._consumers, broker.consumer_timeout - broker.margin / 4)
        started_runs = self._started_runs = StartedRuns(loop, database, events, failure_counts.assume)
        reconnector = self._reconnector = Reconnector(
            loop, events, self._problems, broker.urls, self._on_session, self._on_alarm
        )
        outbox = self._outbox = Outbox(loop, database, started_runs.writes, self._problems, queues)
        notices = self._notices = Notices(queues, self)
        scanner = self._scanner = Scanner(loop, reconnector, queues, outbox, failure_counts, self._announce)
        self._queue_counts = QueueCounts(
            reconnector,
            queues,
            scanner,
            failure_counts,
            outbox,
            self._consumers,
            started_runs.awaits_news,
            lambda: self._shapes.keeps_open_joins,
            notices,
        )
        self._sender = Sender(self._instance, queues, started_runs, outbox, failure_counts)
        storer = self._storer = Storer(events, self._sender, started_runs)
        self._cancels = Cancels(loop, reconnector, queues, notices, started_runs, storer, self)
        self._shapes = Shapes(queues, notices, storer, self._cancels.cover, broker.consumer_timeout)
        self._starts = Starts(reconnector, started_runs, self._sender)
        self._failed = FailedRuns(loop, self._instance, queues, scanner, started_runs, self._sender)

    @property
    def problem(self) -> str | None:
        return self._reconnector.problem or self._started_runs.writes.problem or self._problems.problem

    def start(self, changes: list[Change], fresh: bool, done: Started, failed: Failed) -> None:
        Task(self._loop, self._starts.start(changes, fresh)).then(done, failed)

    def serve(self, demands: Mapping[str, Demand]) -> None:
        self._demands = demands = {step: demand for step, demand in demands.items() if demand.replicas}
        self._known_steps.note(list(demands))
        if session := self._reconnector.session:
            for step in demands.keys() - self._consumers.keys():
                receive, ready = partial(self._receive, step), partial(self._events.emit, StepReady(step))
                self._consumers[step] = StepConsumer(
                    session, self._queues, step, self._broker.margin / 4, receive, ready
                )
        wanted, notices = self._awaited is None or bool(self._awaited), self._notices
        notices.find_lanes(demands)
        for step, consumer in self._consumers.items():
            demand = demands[step] if wanted and step in demands else Demand(0)
            consumer.serve(demand, notices.lanes_of(step), may_begin=notices.is_informed)

    def ready(self, step: str) -> Sequence[Delivery]:
        return self._consumers[step].ready() if step in self._consumers else ()

    def has_waiting(self, step: str) -> bool:
        return step in self._consumers and self._consumers[step].has_waiting()

    def take(self, step: str, *, ahead: bool) -> Delivery | None:
        consumer = self._consumers.get(step)
        while consumer and (delivery := consumer.take(ahead)):
            if self._awaited is not None and delivery.run.owner_id not in self._awaited:
                self._pass_on(consumer.of(delivery), delivery)
                continue
            # Time behind other calls is not the step's own, and must not narrow the window.
            self._begun[delivery] = math.inf if ahead else self._loop.now
            if self._overdue.due is None:
                self._find_overdue()
            return delivery
        return None

    def give_back(self, delivery: Delivery) -> None:
        self._reports.pop(delivery, None)
        if delivery.cancelled:
            self.settle(delivery, advance.cancel(delivery.run), lambda: None)
        elif self._begun.pop(delivery, None) is not None and delivery.receipt.channel.is_open:
            self._consumers[delivery.run.step].of(delivery).put_back(delivery)

    def expects(self, step: str) -> bool:
        return step in self._consumers and self._consumers[step].expects()

    def settle(self, delivery: Delivery, change: Change, done: Callable[[], object]) -> None:
        """If its channel was lost, the broker has given the step out again, and this result is void."""
        receipt, began = delivery.receipt, self._begun.pop(delivery, 0.0)
        self._reports.pop(delivery, None)
        if receipt.channel.is_open:
            consumer = self._consumers[delivery.run.step].of(delivery)
            consumer.note_step(self._loop.now - began, delivery.size)
            receipt.session.expect_more(
                bool(consumer.held) or any(other.held for other in self._consumers.values())
            )
            end = StepEnd(self._backpressure, consumer, delivery, change, done)
            self._storer.store(end, delivery.run, change, end.stored)

    def keep_checkpoint(self, delivery: Delivery, done: Callable[[], object], failed: Failed) -> None:
        done()  # its message cannot be changed while the step runs

    def report(self, delivery: Delivery, done: int, total: int) -> None:
        if delivery in self._begun:
            self._reports[delivery] = done, total

    def locate(self, record: Record, done: Callable[[Whereabouts | None], object]) -> None:
        if found := self.whereabouts(record.change.run.id):
            done(found)
        else:
            self._notices.ask_after(record.change.run.id, done)

    def cancel(self, which: Cancellation, done: Callable[[int], object], failed: Failed) -> None:
        Task(self._loop, self._cancels.cancel(which)).then(done, failed)

    def serve_only(self, awaited: Container[str], run_ids: list[str]) -> None:
        self._awaited = awaited
        self.serve(self._demands)

    def get(self, run_id: str, done: Callable[[Record | None], object], failed: Failed) -> None:
        def found(record: Record | None) -> None:
            done(record) if record else Task(self._loop, self._failed.find(run_id)).then(done, failed)

        self._started_runs.get(run_id, found, failed)

    async def page(self, wanted: Wanted, is_wanted: Callable[[], bool]) -> Page:
        if wanted.status == Status.FAILED:
            return await self._failed.page(wanted, is_wanted)
        return await self._started_runs.page(wanted, is_wanted)

    def retry(self, run_id: str | None, done: Callable[[int], object], failed: Failed) -> None:
        Task(self._loop, self._failed.retry(run_id)).then(done, failed)

    def discard(self, run_id: str | None, done: Callable[[int], object], failed: Failed) -> None:
        Task(self._loop, self._failed.discard(run_id)).then(done, failed)

    def counts(self) -> Mapping[str, StepCounts]:
        counts = self._queue_counts.counts
        self._failed.has_company |= any(one.other_consumers for one in counts.values())
        for step, waiting in self._backpressure.by_target().items():
            known = counts.get(step, StepCounts(0, 0))
            counts[step] = known._replace(waiting=known.waiting + waiting)
        return counts

    def refresh(self, steps: list[str], done: Callable[[], object], *, thorough: bool = False) -> None:
        self._known_steps.note(steps)
        self._counted_steps = steps
        refresh = self._queue_counts.refresh(steps, self._known_steps.former(steps), thorough)
        Task(self._loop, refresh).then(lambda _: done(), lambda error: done())

    def finish(self) -> bool:
        session, has_scanned = self._reconnector.session, self._scanner.finish()
        has_moved = self._shapes.finish()
        if (
            self._closed is None
            and session
            and session.is_open
            and has_moved
            and session.idle
            and self._started_runs.finish()
        ):
            self._closed = False
            session.close(partial(setattr, self, "_closed", True))
        return has_scanned and (bool(self._closed) or session is None)

    # For the notices and the cancels

    def queues_changed(self) -> None:
        self._shapes.serve()
        self.serve(self._demands)

    def cancelled(self, cancels: list[Cancellation]) -> None:
        self._cancels.heard(cancels)

    def whereabouts(self, run_id: str) -> Whereabouts | None:
        running = ((one.run.step_id, self._reports.get(one)) for one in self._begun if one.run.id == run_id)
        return next(running, None) or self._shapes.whereabouts(run_id)

    def known_steps(self) -> list[str]:
        return [*self._counted_steps, *self._known_steps.former(self._counted_steps)]

    def in_hand(self) -> Iterable[Delivery]:
        return [*self._begun, *(delivery for lane in self._lanes() for delivery in lane.held)]

    def drop_cancelled(self) -> None:
        cover = self._cancels.cover
        for lane in self._lanes():
            for delivery in lane.remove(lambda one: cover(one.run)):
                self.settle(delivery, advance.cancel(delivery.run), lambda: None)
        taken = [one for one in self._begun if not one.cancelled and cover(one.run)]
        for delivery in taken:
            delivery.cancelled = True
        for delivery in taken:
            self._events.emit(StepCancelled(delivery))

    # Its own

    def _lanes(self) -> list[LaneConsumer]:
        return [lane for consumer in self._consumers.values() for lane in consumer.lanes.values()]

    def _on_session(self, session: Session | None) -> None:
        self._consumers.clear()
        self._backpressure.clear()
        self._outbox.use(session)
        self._notices.use(session)
        self._shapes.use(session)
        if session:
            session.declarer.declare(self._queues.failed)
            outcomes = self._queues.outcomes(self._instance, own=True)
            Consumer(session, outcomes, self._hear_outcome).set_window(_OUTCOMES_AT_ONCE)
            self.serve(self._demands)

    def _on_alarm(self) -> None:
        """What was on its way to the broker is not confirmed until the alarm is over."""
        for consumer in self._consumers.values():
            consumer.make_way(WIDEST_WINDOW)
        self._notices.go_on_uninformed()

    def _hear_outcome(self, receipt: Receipt, body: bytes) -> None:
        try:
            outcome = formats.read(Outcome, body)
        except Unreadable as error:
            self._storer.keep_unreadable("", receipt, body, error)
            return
        change, acknowledge = outcome.as_change(), weighed(receipt, len(body))
        self._failed.has_company = True
        self._started_runs.moved(change)
        if outcome.discarded:
            self._started_runs.forget_failed(outcome.run.id, acknowledge)
            return
        if change.status is Status.FAILED and change.run.step:
            self._failure_counts.add(change.run.step)
        self._started_runs.record(change, acknowledge)

    def _receive(self, step: str, lane: Lane, receipt: Receipt, body: bytes) -> None:
        try:
            run = formats.read(Run, body)
            if run.step != step:
                raise Unreadable(f"the message is no run that is at the step {step}")
        except Unreadable as error:
            self._storer.keep_unreadable(step, receipt, body, error)
            return
        if run.is_at_a_shape or lane_of(run) != lane:  # an older instance has retried it, and knew no better
            self._storer.add(receipt.session, advance.retry(failures.restarted(run))).then(
                lambda _: receipt.acknowledge()
            )
            return
        delivery = Delivery(run, receipt, len(body), self._loop.now, False, receipt.waited)
        deliveries = receipt.deliveries
        if self._cancels.cover(run):
            self.settle(delivery, advance.cancel(run), lambda: None)
        elif (deliveries or run.deaths) and (
            hopeless := advance.too_many_deaths(replace(run, deaths=run.deaths + deliveries))
        ):
            self.settle(delivery, hopeless, partial(self._events.emit, given_up(hopeless)))
        else:
            self._consumers[step].lanes[lane].hold(delivery)

    async def _announce(self, session: Session, failure: Failure) -> None:
        """A scan has met a run that the broker itself had moved among the failed ones."""
        if failures.run_of(failure):
            change = failures.as_record(failure).change
            self._events.emit(given_up(change))
            if reports_to_a_join(change.run):
                await self._storer.add(session, change)
            else:
                await result_of(self._sender.tell, session, change)

    def _pass_on(self, consumer: LaneConsumer, delivery: Delivery) -> None:
        """While stopping, send a run to the back of its queue, to get at an awaited one behind it."""
        lapped = delivery.run.id in self._passed_on
        if len(self._passed_on) < _MOST_REMEMBERED:
            self._passed_on.add(delivery.run.id)
        consumer.note_step(0, delivery.size)
        consumer.note_unstored(delivery.size)

        def passed() -> None:
            consumer.note_stored(delivery.size)
            self.serve(self._demands)

        send = partial(consumer.send_to_the_back, delivery, passed)
        self._loop.timer(send).after(_PAUSE_AFTER_A_LAP * lapped)  # the awaited run is not in this queue yet

    def _find_overdue(self) -> None:
        allowed = self._broker.consumer_timeout - self._broker.margin / 2
        now = self._loop.now
        for delivery in [one for one in self._begun if one.since + allowed <= now]:
            if delivery in self._begun:  # or it was given back along with an earlier one
                self._events.emit(StepOverdue(delivery))
        deadlines = (one.since + allowed for one in self._begun)
        self._overdue.set(min((due for due in deadlines if due > now), default=None))

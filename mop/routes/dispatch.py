"""Steps as a source of work: hands runs to replicas, and has the changes to them stored and told."""

import random
from collections import Counter, deque
from collections.abc import Callable

from ipc import calls
from mop.core.group import Group
from mop.core.slots import Fit, may_go_in_bulk
from mop.engines.engine import Delivery, Engine, ShapePassed, StepCancelled, StepOverdue, StepReady
from mop.events.routes import PartFailed, RunFailed, RunFinished, StepFailed, StepFinished
from mop.logs.text import encodable
from mop.replicas.driver import Driver
from mop.replicas.gathering import Gathering
from mop.replicas.jobs import Job, Pause
from mop.replicas.supervisor import Supervisor
from mop.route_model import advance
from mop.route_model.run import DONE, FAILED, Change
from mop.routes.offers import Offer
from mop.routes.rates import Rates
from mop.routes.step_figures import Figures
from mop.routes.step_job import StepBatch, StepJob, label_of
from mop.state.database import Database

_TIME_TO_ARRIVE = 0.005  # a broker's messages come one by one
_DEATHS_TO_RUN_ALONE = 2  # one may be bad luck, and a thousand calls in turn would take long


class Dispatch:
    def __init__(self, supervisor: Supervisor, database: Database, engine: Engine) -> None:
        self._supervisor, self._database, self._engine = supervisor, database, engine
        self._emit = supervisor.events.emit
        supervisor.events.subscribe(StepReady, self._wake)
        supervisor.events.subscribe(StepOverdue, self._overdue)
        supervisor.events.subscribe(StepCancelled, self._recall)
        supervisor.events.subscribe(
            ShapePassed, lambda event: self.announce_ends(event.change, event.step_id)
        )
        self.offers: dict[str, Offer] = {}
        self.figures: dict[str, Figures] = {}
        self._steps: dict[str, deque[str]] = {}
        self._in_flight: dict[Delivery, StepJob] = {}
        self._storing_at_a_stop: set[Delivery] = set()
        self._lacking: set[str] = set()
        """The steps that had nothing to send ahead, which is true only for one `_round` of one replica."""
        self._round: object = None
        self._gathering = Gathering(supervisor)
        self._rates = Rates(supervisor)
        self.on_settled_at_a_stop: Callable[[], None] = lambda: None

    def offer(self, offers: dict[str, Offer]) -> None:
        self.offers, self._steps = offers, {}
        for step, offer in offers.items():
            self._steps.setdefault(offer.worker, deque()).append(step)
        for steps in self._steps.values():
            random.shuffle(steps)  # so that a step that kills MOP is not always first
        self.figures = {step: self.figures.get(step) or Figures() for step in offers}
        self.review_figures()

    def pace(self, step: str) -> tuple[float, float | None]:
        """The step's recent rate and duration here."""
        if (figures := self.figures.get(step)) is None:
            return 0.0, None
        times = self._supervisor.call_times.get(self.offers[step].worker)
        rate = figures.review(self._supervisor.loop.now, times.by_name.get(("step", step)) if times else None)
        return round(rate, 4), figures.duration and round(figures.duration, 6)

    def review_figures(self) -> None:
        for step in self.figures:
            self.pace(step)

    def running(self) -> Counter[str]:
        return Counter(job.step for job in self.at_work())

    def sent_ahead(self) -> Counter[str]:
        """They still wait, though the engine no longer counts them."""
        jobs = self._in_flight.values()
        return Counter(job.delivery.run.step for job in jobs if job.driver.replica.slots.is_waiting(job))

    def in_hand(self) -> set[str]:
        """At a stop, the runs whose step may have begun here, and has no stored outcome yet."""
        return {delivery.run.owner_id for delivery in (*self._in_flight, *self._storing_at_a_stop)}

    def take(self, driver: Driver, ahead: bool) -> Job | Pause | None:
        steps = self._steps.get(driver.name)
        if not steps or not driver.replica.group.policy.enabled:
            return None
        lacking, in_bulk = self._lacking, driver.replica.slots.in_bulk > 0
        if lacking and not (ahead and self._round == (driver, self._supervisor.loop.now, in_bulk)):
            lacking.clear()
        for _ in range(len(steps)):
            job: Job | Pause | None = None
            if (step := steps[0]) not in lacking and (offered := driver.steps.get(step)):
                if (offer := self.offers[step]).spacing:
                    job = self._take_at_its_rate(driver, offered, offer)
                elif offered.manner.batch or offered.manner.concurrency or driver.replica.slots.overlapping:
                    job = self._take_with_care(driver, offered)
                elif delivery := self._engine.take(step, ahead=ahead):
                    job = self._in_flight[delivery] = StepJob(self, driver, step, offered.method, delivery)
                    if delivery.run.part:
                        job.in_bulk = may_go_in_bulk(offer.timeout)
                elif in_bulk and self._engine.has_waiting(step):
                    # It may not go ahead, and the replica would not be free until the last part.
                    job = Pause()
                elif ahead:
                    self._round = driver, self._supervisor.loop.now, in_bulk
                    lacking.add(step)
            if job is None and not ahead and self._engine.expects(step):
                job = Pause()
            if type(job) is not Pause:
                steps.rotate(-1)
            if job:
                return job
        return None

    def has_work(self, group: Group) -> bool:
        return group.policy.enabled and any(
            self._engine.has_waiting(step) and self._rates.allow(step, self.offers[step])
            for step in self._steps.get(group.name, ())
        )

    def jobs_of(self, run_id: str) -> list[StepJob]:
        """On RabbitMQ, there may be two copies of one run."""
        return [job for delivery, job in self._in_flight.items() if delivery.run.id == run_id]

    def at_work(self) -> list[StepJob]:
        """Without those that were sent ahead."""
        return [job for job in self._in_flight.values() if not job.driver.replica.slots.is_waiting(job)]

    def announce_ends(self, change: Change, step_id: str | None) -> None:
        for one in (change, *change.children):
            if one.status is DONE and not (one.run.lone_step or one.run.part):
                self._emit(RunFinished(one.run, step_id if one is change else None))

    def _take_at_its_rate(
        self, driver: Driver, offered: calls.OfferedStep, offer: Offer
    ) -> Job | Pause | None:
        job = self._take_with_care(driver, offered) if self._rates.allow(offered.name, offer) else None
        if isinstance(job, Job):
            self._rates.note_beginning(offered.name, offer)
            self._rates.allow(offered.name, offer)  # another replica may be free by then
        return job

    def _take_with_care(self, driver: Driver, offered: calls.OfferedStep) -> Job | Pause | None:
        """The step is marked for batches, a rate or to overlap, or the replica has calls that overlap."""
        step, manner, slots = offered.name, offered.manner, driver.replica.slots
        if slots.fit(label_of(step), manner.concurrency, may_go_ahead=False) is Fit.NO:
            return None
        if not (ready := self._engine.ready(step)):
            return Pause() if not manner.concurrency and self._engine.expects(step) else None
        # One that was cut short before may have been the cause. Only alone can it be charged.
        deaths = ready[0].run.deaths
        most = manner.batch if manner.batch and not deaths else 1
        if deaths >= _DEATHS_TO_RUN_ALONE:
            offered = offered._replace(manner=manner._replace(concurrency=0, is_async=False))
        wait = max(manner.wait, _TIME_TO_ARRIVE * self._engine.is_shared)
        if len(ready) < most and not self._gathering.is_over(driver.name, ready[0].since + wait):
            return None
        fit = slots.fit(label_of(step), offered.manner.concurrency, may_go_ahead=False)
        if fit is not Fit.YES:
            return Pause() if fit is Fit.WHEN_FREE else None
        return self._take_some(driver, offered, most)

    def _take_some(self, driver: Driver, offered: calls.OfferedStep, most: int) -> Job | None:
        step, members = offered.name, list[StepJob]()
        while len(members) < most:
            if members and not ((ready := self._engine.ready(step)) and not ready[0].run.deaths):
                break
            if (delivery := self._engine.take(step, ahead=False)) is None:
                break
            self._in_flight[delivery] = member = StepJob(self, driver, step, offered.method, delivery)
            member.began = self._supervisor.loop.now  # only its batch gets a slot
            members.append(member)
        if not members:
            return None
        job = StepBatch(members, self._emit) if offered.manner.batch else members[0]
        job.take_manner(offered.manner)
        return job

    # For its jobs

    def storable(self, text: str) -> str:
        return encodable(self._supervisor.journal.secrets.mask(text))

    def is_fault_of_the_disk(self, error: str) -> bool:
        return bool(self._database.problem) and self._database.is_refusal(error)

    def give_back(self, job: StepJob) -> None:
        if self._in_flight.pop(job.delivery, None):
            self._engine.give_back(job.delivery)
            self._lacking.discard(job.step)
            if self._supervisor.application.draining:
                self._supervisor.loop.soon(self.on_settled_at_a_stop)

    def settle(self, job: StepJob, change: Change) -> None:
        if self._in_flight.pop(job.delivery, None):  # or it was overdue, and is settled already
            if self._supervisor.application.draining:
                self._storing_at_a_stop.add(job.delivery)
            job.change = change = advance.cancel(job.delivery.run) if job.delivery.cancelled else change
            self._engine.settle(job.delivery, change, job.stored)

    def stored(self, job: StepJob) -> None:
        delivery, change = job.delivery, job.change
        before = delivery.run
        if delivery in self._storing_at_a_stop:
            self._storing_at_a_stop.remove(delivery)
            self._supervisor.loop.soon(self.on_settled_at_a_stop)  # once its waiters have heard
        figures = self.figures.get(job.step) or Figures()  # a reload may have removed the step
        figures.waits.add((job.began or delivery.since) - delivery.since + delivery.waited)
        if delivery.cancelled:
            figures.cancelled += 1
        elif change.status is FAILED:
            figures.failed += 1
            failed = PartFailed if before.part else RunFailed
            self._emit(failed(job.driver.origin, change.run, change.error, change.traceback))
        elif change.error:
            figures.retried += 1
            attempts = job.offer.patience.attempts
            self._emit(StepFailed(job.driver.origin, before, change.error, change.traceback, attempts))
        elif change.run.hops is not before.hops:
            figures.succeeded += 1
            self._emit(StepFinished(change.run, before.step_id, before))
            if change.children or change.status is DONE:
                self.announce_ends(change, before.step_id)
        else:
            figures.requeued += 1

    # Events

    def _wake(self, event: StepReady) -> None:
        self._lacking.discard(event.step)
        if offer := self.offers.get(event.step):
            self._supervisor.wake(offer.worker)

    def _recall(self, event: StepCancelled) -> None:
        if (job := self._in_flight.get(event.delivery)) and job.driver.replica.slots.is_waiting(job):
            job.driver.feeder.recall()

    def _overdue(self, event: StepOverdue) -> None:
        if job := self._in_flight.get(event.delivery):
            why = "the step outlasted its timeout, and the broker's consumer_timeout was near"
            self.settle(job, job.spend(why))

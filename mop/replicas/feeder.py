"""Takes jobs from the sources to one replica, and sees that each is answered, lost or returned."""

from __future__ import annotations

import time
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, cast

from ipc import calls
from ipc.wire import Message
from mop.core.calls import CYCLE
from mop.core.effects import Cause, Reason
from mop.core.replica import Phase
from mop.events.workers import WorkerCallInterrupted
from mop.processes.lanes import JobLane
from mop.processes.process import WorkerProcess
from mop.replicas.jobs import Job, Loss, Pause, Source

if TYPE_CHECKING:
    from mop.replicas.driver import Driver
    from mop.replicas.supervisor import Supervisor

_is_free = attrgetter("free")
_PAUSE = 0.05
_AWAKE_FOR_LARGE_REPLIES = 1.0
_INTERRUPTED = "it had not ended in time, so MOP signalled the processes that its worker had started"


class Feeder:
    def __init__(self, supervisor: Supervisor, driver: Driver) -> None:
        self._supervisor, self._loop = supervisor, supervisor.loop
        self._driver, self._replica = driver, driver.replica
        self._lane: JobLane | None = None
        self._times = supervisor.call_times[driver.name]
        self._turn = 0
        self._overlapping: dict[int, Job] = {}
        """By their numbers on the lane."""
        self._nested_waits: list[Callable[[], bool]] = []
        self.exiting = False
        """A call has asked for its process to end."""
        self._pause = self._loop.timer(self._replica.ask_for_work)
        self._review_timer = self._loop.timer(self._review)
        self._is_in_bulk = False
        """It is listed in the supervisor's `in_bulk`, and may be napping."""
        self._awake_until = 0.0

    def open_lane(self, process: WorkerProcess) -> None:
        self._lane = process.open_job_lane(self._on_reply)

    def feed(self, process: WorkerProcess) -> None:
        """A job from each source, starting after the one that was served last, until none has any."""
        replica, now, sources = self._replica, self._loop.now, self._supervisor.sources
        if not ((is_free := replica.free) or self._may_send_ahead(now)):
            return
        if self._nested_waits:
            self._nested_waits = [is_on for is_on in self._nested_waits if is_on()]
        # A free one fills up first, or a backlog of other calls would let only one overlap at a time.
        replica.slots.holds_back = not (is_free or self._nested_waits)
        requests: list[Message] = []
        driver, in_flight, count = self._driver, replica.calls, len(sources)
        turns, ahead = [*range(self._turn + 1 - count, self._turn + 1)], not is_free
        try:
            for turn in turns:
                if (job := sources[turn].take(driver, ahead)) is None:
                    continue
                if isinstance(job, Pause):
                    if replica.slots.overlapping and not replica.slots.holds_back:
                        continue
                    self._turn = (turn - 1) % count
                    self._pause.after(_PAUSE)
                    break
                self._turn, ahead = turn % count, True
                turns.append(turn)
                replica.send(now, job)
                if job.kind is CYCLE:
                    process.ask(job.request, self._on_cycle_reply)
                    break
                requests.append(self._beside_others(job, len(requests)) if job.overlap else job.request)
                if not (replica.has_room(now) if len(in_flight) > 1 else self._may_send_ahead(now)):
                    break
        finally:  # they have their slots, so a later source's fault must not keep them unsent
            if requests:
                assert self._lane is not None
                self._lane.send(requests)
                self._plan_review()
        if not requests and self._supervisor.in_bulk and replica.free:
            for other in self._supervisor.in_bulk.get(replica.group, ()):
                other._review_timer.after(0)  # not at once, as it may be amid its replies

    @property
    def is_idle(self) -> bool:
        """Of a replica that is free: every source has had its turn, and none keeps it."""
        return not (self._replica.feed_pending or self._is_in_bulk) and self._pause.due is None

    def begin(self, job: Job, source: Source) -> None:
        """Spares a job that runs alone its queue, and the other sources a question. It must be idle."""
        assert self._lane is not None
        self._replica.send(self._loop.now, job)
        self._lane.send([job.request])
        self._turn, self._loop.expects_more = self._supervisor.sources.index(source), True

    def hold_nothing_back(self, is_on: Callable[[], bool]) -> None:
        """While one of its calls is waiting for another that only it can run."""
        self._nested_waits.append(is_on)
        self._replica.ask_for_work()

    def collect(self) -> None:
        """Bring `replica.call` up to date: the process may have gone on to one that was sent ahead."""
        if self._lane and len(self._replica.calls) > 1:
            self._lane.collect()

    def recall(self) -> None:
        self._take_back(len(self._replica.calls) - 1)
        if self._lane and self._is_in_bulk:
            self._note_bulk(False)
            self._lane.nap(False)

    def close_lane(self) -> None:
        """The process has ended. What never began goes back, so that the core sees only what was running."""
        lane, self._lane = self._lane, None
        if lane:
            not_begun = lane.close()
            self._return(self._withdraw(min(not_begun, len(self._replica.calls))))
        self._overlapping.clear()
        self._note_bulk(False)
        if len(self._replica.calls) > 1:
            for job in cast(list[Job], self._replica.calls):
                if not job.overdue:
                    job.blame_in_doubt()

    def loss(self, how: str, stacks: str, stopping: bool) -> Loss:
        cause = self._replica.cause
        requested = stopping and (cause is None or cause.planned)
        detail = cause.detail if cause and not requested else f"the process {how}"
        return Loss(detail, requested, stacks or self._driver.report.stack_of_this_process)

    def _beside_others(self, job: Job, place: int) -> Message:
        assert self._lane is not None
        self._overlapping[self._lane.next_number + place] = job
        return calls.Overlapping(calls.Enclosed.of(job.request), job.is_async, job.timeout)

    def _may_send_ahead(self, now: float) -> bool:
        return self._replica.has_room(now) and not self._is_any_free()

    def _is_any_free(self) -> bool:
        return any(map(_is_free, self._replica.group.replicas))

    def _plan_review(self) -> None:
        slots, now = self._replica.slots, self._loop.now
        if self._lane and (slots.in_bulk or self._is_in_bulk):
            self._note_bulk(slots.in_bulk > 0 and len(slots.calls) > 1)
            self._lane.nap(naps := self._awake_until <= now < slots.nap_until)
            if naps:
                self._review_timer.set(slots.nap_until)
                return
        self._review_timer.set(slots.recall_at)

    def _note_bulk(self, is_in_bulk: bool) -> None:
        if is_in_bulk != self._is_in_bulk:
            self._is_in_bulk, by_group, group = is_in_bulk, self._supervisor.in_bulk, self._replica.group
            feeders = by_group.setdefault(group, [])
            feeders.append(self) if is_in_bulk else feeders.remove(self)
            if not feeders:
                del by_group[group]

    def _review(self) -> None:
        """Of the calls that wait behind another."""
        if self._lane and self._is_in_bulk:
            if self._lane.is_crowded:
                self._awake_until = self._loop.now + _AWAKE_FOR_LARGE_REPLIES
            self._lane.collect()  # or the wrong call would be judged
        if (due := self._replica.slots.recall_at) is not None and due <= self._loop.now:
            self.recall()
            return
        if self._is_in_bulk and self._is_any_free():
            self._take_back(len(self._replica.calls) // 2)  # all of them would only change sides
        self._plan_review()

    def _take_back(self, most: int) -> None:
        if self._lane and most > 0:
            self._return(self._withdraw(self._lane.take_back(most)))

    def _withdraw(self, count: int) -> list[Job]:
        return cast(list[Job], self._replica.recalled(self._loop.now, count))

    def _return(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.returned()
        if jobs:
            for replica in self._replica.group.replicas:
                replica.ask_for_work()

    def _on_cycle_reply(self, reply: Message) -> None:
        self._on_reply(reply, self._loop.now - self._replica.calls[0].began)

    def _on_reply(self, reply: Message, seconds: float, number: int = -1) -> None:
        replica, now = self._replica, self._loop.now
        job: Job = self._overlapping.pop(number) if self._overlapping else replica.calls[0]  # type: ignore[assignment]
        exit_code = reply.exit_code if type(reply) is calls.Failed else None
        try:
            self._settle(job, reply, exit_code, seconds)
        finally:
            if exit_code is not None:
                self._exited(job, exit_code, cast(calls.Failed, reply).traceback)
            elif job.overlap:
                replica.overlapping_call_ended(now, job, self._driver.memory_to_watch(), None)
            else:
                replica.call_ended(now, self._driver.memory_to_watch(), seconds)

    def _exited(self, job: Job, code: int, traceback: str) -> None:
        """The process begins nothing more."""
        replica, now, others = self._replica, self._loop.now, len(self._replica.calls) - 1
        taken_back = self._lane.take_back(others) if self._lane else 0
        self.exiting, not_begun = True, self._withdraw(taken_back if job.overlap else others)
        cause = Cause(
            Reason.EXITED,
            f"exited with code {code} during {job.title}",
            traceback,
            keeps_schedule=True,
            status=code,
        )
        replica.overlapping_call_ended(now, job, 0, cause) if job.overlap else replica.call_exited(now, cause)
        self._return(not_begun)

    def _settle(self, job: Job, reply: Message, exit_code: int | None, seconds: float) -> None:
        driver, kind, key = self._driver, type(reply), job.pace_key
        times = self._times.by_key.get(key) or self._times.of(job.counted_as, job.called, key)
        if kind is calls.Result:
            try:
                job.answered(reply)  # first, so that its caller goes on meanwhile
            finally:
                driver.history.count(job.counted_as, time.time(), seconds, 0)
                times.add(seconds)
                self._replica.losses.request_succeeded()
        elif kind is calls.Interrupted:
            driver.history.count(job.counted_as, time.time(), seconds, 1)
            times.add(seconds)
            self._supervisor.events.emit(WorkerCallInterrupted(driver.origin, job.label, _INTERRUPTED))
            cause = self._replica.cause
            overran = cause is not None and cause.reason is Reason.TIMEOUT
            detail = cause.detail if cause and overran else _INTERRUPTED
            job.lost(Loss(detail, not overran, driver.report.stack_of_this_process))
        elif exit_code is not None and self._replica.phase is Phase.STOPPING:
            # A handler of its own has taken the signal as an order to exit.
            job.lost(self.loss(f"exited with code {exit_code}", "", stopping=True))
        else:
            if job.kind is CYCLE:
                times.add(seconds)
                if kind is calls.Done:
                    self._times.last_good_cycle = time.time()
            else:
                count, errors = job.tally(reply)
                driver.history.count(job.counted_as, time.time(), seconds, errors, count)
                times.add_several(seconds, count)
                if count > errors:
                    self._replica.losses.request_succeeded()
            job.answered(reply)

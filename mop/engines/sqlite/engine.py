"""The embedded engine. Ending a step and queueing the next is one transaction."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from mop.engines.engine import (
    Delivery,
    Demand,
    Failed,
    Page,
    Record,
    RunCancelled,
    RunChanged,
    ShapePassed,
    Started,
    StepCancelled,
    StepCounts,
    StepReady,
    Wanted,
    Whereabouts,
    given_up,
)
from mop.engines.lanes import LANES
from mop.engines.sqlite.cancelling import Cancelled, Rows
from mop.engines.sqlite.exposure import (
    MOST_UNCOMMITTED,
    MOST_UNCOMMITTED_BYTES,
    MOST_UNCOMMITTED_PARTS,
    Exposure,
)
from mop.engines.sqlite.heads import READ_AHEAD, READ_AHEAD_PARTS
from mop.engines.sqlite.queues_on_disk import Promoted, QueuesOnDisk, Written
from mop.engines.sqlite.read_ahead import ReadAhead
from mop.engines.sqlite.shapes import Shapes
from mop.engines.storage import listing, runs
from mop.engines.storage.retrying_writes import Batch, RetryingWrites
from mop.engines.storage.runs import LANE_BITS
from mop.events.stream import EventStream
from mop.loop.loop import Loop
from mop.route_model import advance
from mop.route_model.cancellation import Cancellation
from mop.route_model.hops import WaitHop
from mop.route_model.run import FAILED, RUNNING, Change, Run, stand_in
from mop.state.database import Database
from mop.state.large_values import LargeValues
from worker_runtime.errors import Invalid

_DEEPEST_READ_AHEAD = 20_000

_Ended = tuple[Delivery, Change, Callable[[], object]]


class SqliteEngine:
    name, is_shared = "sqlite", False

    def __init__(
        self, loop: Loop, database: Database, events: EventStream, large_values: LargeValues
    ) -> None:
        self._loop, self._database, self._events = loop, database, events
        self._of_runs, self._of_parts = Exposure(MOST_UNCOMMITTED), Exposure(MOST_UNCOMMITTED_PARTS)
        self._waiting: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._stuck: Counter[str] = Counter()
        """By step, the results that could not be written."""
        self._uncommitted_bytes = 0
        self._replicas_wait = False
        """For the next commit."""
        self._disk = QueuesOnDisk(database.room)
        self._delays = loop.timer(self._end_delays)
        self._writes = RetryingWrites(loop, database, events, lambda: self._reader.offer_all())
        self._reader: ReadAhead = ReadAhead(loop, self._disk, self._writes, events, self)
        self._heads, self._head_of = self._reader.heads, self._reader.head_of
        self._ended = Batch(loop, self._commit)
        self._shapes = Shapes(loop, database, self._disk, large_values, self)
        self._writes.submit(self._disk.survey, self._surveyed)

    @property
    def problem(self) -> str | None:
        return self._writes.problem

    def start(self, changes: list[Change], fresh: bool, done: Started, failed: Failed) -> None:
        def stored(result: tuple[list[Change], Written] | Invalid) -> None:
            if isinstance(result, Invalid):
                failed(result)
            else:
                done(result[0])
                self.stored(result[1])

        self._database.submit(partial(self._disk.start, changes, fresh), stored, failed)

    def serve(self, demands: Mapping[str, Demand]) -> None:
        for step, demand in demands.items():
            heads = self._heads[step]
            heads.depth = max(READ_AHEAD, min(4 * demand.at_once, _DEEPEST_READ_AHEAD))
            heads.depth_of_parts = max(heads.depth, READ_AHEAD_PARTS)
            heads.at_once = demand.manner.at_once

    def ready(self, step: str) -> Sequence[Delivery]:
        heads = self._heads[step]
        head = self._reader.next(step, heads)
        if not (head.suspects and head.ready):
            self._reader.top_up(step, head)
        return heads.in_turn(head)

    def has_waiting(self, step: str) -> bool:
        return bool(self.ready(step))

    def take(self, step: str, *, ahead: bool) -> Delivery | None:
        heads, delivery = self._heads[step], None
        if heads.is_plain and self._reader.awaited is None:
            head, exposure = heads.plain, self._of_runs
        else:
            head = self._reader.next(step, heads)
            exposure = self._of_parts if head.lane.of_parts else self._of_runs
        if (
            exposure.uncommitted + len(exposure.ahead) >= exposure.most
            or self._uncommitted_bytes >= MOST_UNCOMMITTED_BYTES
        ):
            self._replicas_wait = True
            return None
        if step in self._stuck:
            return None
        if ahead and (head.suspects or len(exposure.ahead) >= exposure.most_ahead):
            return None
        if head.ready:
            delivery = head.pop() if heads.is_plain else heads.take(head)
            self._waiting[step] -= 1
            if ahead:
                exposure.ahead.add(delivery)
        if head.behind and not (head.suspects and delivery):
            self._reader.top_up(step, head)
        return delivery

    def give_back(self, delivery: Delivery) -> None:
        (self._of_parts if delivery.run.part else self._of_runs).ahead.discard(delivery)
        if not delivery.cancelled:
            self._head_of(delivery.run).add(delivery, first=True)
            self._waiting[delivery.run.step] += 1

    def expects(self, step: str) -> bool:
        return False  # what is read waits in memory for the next turn

    def settle(self, delivery: Delivery, change: Change, done: Callable[[], object]) -> None:
        self._reader.charged.discard(delivery)
        exposure = self._of_parts if delivery.run.part else self._of_runs
        in_bulk = exposure is self._of_parts and delivery in exposure.ahead
        exposure.ahead.discard(delivery)
        if delivery.cancelled:
            self._loop.soon(done)
            return
        exposure.uncommitted += 1
        self._uncommitted_bytes += (size := len(change.run.payload))
        self._ended.add(
            (delivery, change, done),
            more_coming=bool(exposure.ahead or self._head_of(delivery.run).ready),
            size=size,
            in_bulk=in_bulk,
        )

    def keep_checkpoint(self, delivery: Delivery, done: Callable[[], object], failed: Failed) -> None:
        run = replace(delivery.run, deaths=delivery.run.deaths + (delivery in self._reader.charged))
        self._database.make_room(len(run.resume), accepted=True)
        self._database.submit(
            partial(runs.rewrite, row=delivery.receipt.row, run=run), lambda _: done(), failed
        )

    def report(self, delivery: Delivery, done: int, total: int) -> None:
        pass  # whoever asks is served by this instance

    def locate(self, record: Record, done: Callable[[Whereabouts | None], object]) -> None:
        done(None)

    def cancel(self, which: Cancellation, done: Callable[[int], object], failed: Failed) -> None:
        def go_on(so_far: int, rows: Rows | None) -> None:
            self._ended.flush()  # a step that has ended is not where its run is
            self._database.submit(
                partial(self._disk.cancel_some, which, rows), partial(cancelled, so_far), failed
            )

        def cancelled(so_far: int, found: tuple[list[Cancelled], Rows]) -> None:
            some, (after, last) = found
            self._let_go(some)
            so_far += sum(not one.is_part for one in some)
            go_on(so_far, found[1]) if after < last else done(so_far)

        go_on(0, None)

    def serve_only(self, awaited: Container[str], run_ids: list[str]) -> None:
        self._reader.serve_only(awaited, run_ids)

    def get(self, run_id: str, done: Callable[[Record | None], object], failed: Failed) -> None:
        self._database.submit(partial(runs.get, run_id=run_id), done, failed)

    async def page(self, wanted: Wanted, is_wanted: Callable[[], bool]) -> Page:
        return await listing.page(self._database, wanted, is_wanted)

    def retry(self, run_id: str | None, done: Callable[[int], object], failed: Failed) -> None:
        # Only those that have failed by now, or one that fails again at once would be retried for ever.
        requeue = partial(self._disk.retry_some, run_id, self._disk.now())

        def requeued(so_far: int, written: Written) -> None:
            self._failed.subtract(change.run.step for change, _ in written)
            self.stored(written)
            if written and run_id is None:
                self._database.submit(requeue, partial(requeued, so_far + len(written)), failed)
            else:
                done(so_far + len(written))

        self._database.submit(requeue, partial(requeued, 0), failed)

    def discard(self, run_id: str | None, done: Callable[[int], object], failed: Failed) -> None:
        def deleted(so_far: int, steps: list[str]) -> None:
            self._failed.subtract(steps)
            if steps and run_id is None:
                self._database.submit(delete, partial(deleted, so_far + len(steps)), failed)
            else:
                done(so_far + len(steps))

        delete = runs.delete_tolerated if run_id is None else partial(self._disk.discard, run_id)
        self._database.submit(delete, partial(deleted, 0), failed)

    def counts(self) -> Mapping[str, StepCounts]:
        return {
            step: StepCounts(self._waiting[step], self._failed[step]) for step in self._waiting | self._failed
        }

    def refresh(self, steps: list[str], done: Callable[[], object], *, thorough: bool = False) -> None:
        done()

    def finish(self) -> bool:
        self._ended.flush()
        while self._reader.charged:
            delivery = self._reader.charged.pop()
            self._writes.submit(
                partial(runs.rewrite, row=delivery.receipt.row, run=delivery.run), lambda _: None
            )
        return not (self._of_runs.uncommitted or self._of_parts.uncommitted or self._writes.unfinished)

    # For the reader and the shapes

    def unreadable(self, failure: Change) -> None:
        self._waiting[failure.run.step] -= 1
        self.stored([(failure, None)])
        self._events.emit(given_up(failure))

    def hopeless(self, delivery: Delivery, failure: Change) -> None:
        self._waiting[delivery.run.step] -= 1
        self.settle(delivery, failure, partial(self._events.emit, given_up(failure)))

    def stored(self, written: Written) -> None:
        steps = set()
        for change, queued in written:
            run = change.run
            if queued or (change.status is RUNNING and _waits_at_its_step(run)):
                self._waiting[step := run.step] += 1
                if queued:
                    steps.add(step)
                    self._reader.note_queued(step, run, queued)
                elif change.delay:
                    self._wake_for_delay(change.delay)
                elif not run.is_at_a_shape:  # it could not be read, and was queued as it is
                    self._head_of(run).behind = True
                    steps.add(step)
            elif change.status is FAILED and not run.part:
                self._failed[run.step] += 1
            if not run.part:
                self._events.emit(RunChanged(change))
        for step in steps:
            self._events.emit(StepReady(step))
        if self._disk.shapes_changed:
            self._shapes.look()

    def passed(self, before: Run, change: Change, tolerated: list[tuple[str, int]]) -> None:
        self._waiting[before.step] -= type(before.hops[0]) is WaitHop
        self._failed.update(dict(tolerated))
        self._events.emit(
            given_up(change) if change.status is FAILED else ShapePassed(change, before.step_id)
        )

    # Its own

    def _let_go(self, cancelled: list[Cancelled]) -> None:
        taken = self._reader.drop_cancelled(one.row for one in cancelled)
        self._waiting.subtract(one.step for one in cancelled if one.waited)
        self._waiting.update(delivery.run.step for delivery in taken)  # they had left the count already
        for delivery in taken:
            self._events.emit(StepCancelled(delivery))
        for one in cancelled:
            if not one.is_part:
                self._events.emit(RunCancelled(advance.cancel(stand_in(one.id, one.step, b""))))
        self._reader.offer_all()

    def _commit(self, ended: list[_Ended]) -> None:
        def committed(written: Written) -> None:
            self._leave_the_line(ended)
            self._tell_stored(ended, written)

        changes = [(delivery.receipt.row, change) for delivery, change, _ in ended]
        self._database.submit(
            partial(self._disk.write_updates, changes),
            committed,
            lambda error: list(map(self._insist_on, ended)),
        )

    def _insist_on(self, ended: _Ended) -> None:
        """Only its own step pauses. The later steps may be what frees the room that it needs."""
        delivery, change, _ = ended
        receipt, step = delivery.receipt, delivery.run.step

        def committed(written: Written) -> None:
            self._stuck -= Counter([step])
            self._tell_stored([ended], written)
            self._events.emit(StepReady(step))

        self._stuck[step] += 1
        self._writes.submit(partial(self._disk.write_updates, [(receipt.row, change)]), committed)
        self._leave_the_line([ended])

    def _leave_the_line(self, ended: list[_Ended]) -> None:
        for _, change, _ in ended:
            (self._of_parts if change.run.part else self._of_runs).uncommitted -= 1
            self._uncommitted_bytes -= len(change.run.payload)
        if self._replicas_wait:
            self._replicas_wait = False
            self._loop.soon(self._reader.offer_all)

    def _tell_stored(self, ended: list[_Ended], written: Written) -> None:
        for delivery, _, done in ended:
            self._reader.in_hand.pop(delivery.receipt.row, None)
            done()
        self.stored(written)

    def _surveyed(self, survey: runs.Survey) -> None:
        for counter, rows in ((self._waiting, survey.waiting), (self._failed, survey.failed)):
            for step, count in rows:
                counter[step] += count
        for step, position in survey.lanes:
            head = self._heads[step].of(LANES[position >> LANE_BITS])
            head.behind, head.suspects = True, READ_AHEAD
        self._end_delays()
        self._shapes.look()

    def _wake_for_delay(self, seconds: float) -> None:
        due = self._loop.now + max(0.0, seconds)
        self._delays.set(min(due, self._delays.due or due))

    def _end_delays(self) -> None:
        def promoted(result: Promoted) -> None:
            due, following = result
            for _, _, step, lane in due:
                self._heads[step].of(LANES[lane]).behind = True
            if self._reader.awaited is not None:
                self.serve_only(
                    self._reader.awaited,
                    [run_id for _, run_id, _, _ in due if run_id in self._reader.awaited],
                )
            if following is not None:
                self._wake_for_delay(following - self._disk.now())
            self._reader.offer_all()

        self._writes.submit(self._disk.promote, promoted)


def _waits_at_its_step(run: Run) -> bool:
    """A held run counts there too, but not one that waits for its parts."""
    return not run.is_at_a_shape or type(run.hops[0]) is WaitHop

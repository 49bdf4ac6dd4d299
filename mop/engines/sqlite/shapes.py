"""Moves on the runs that are at a shape: starts their parts, joins the results, and ends delays.

Each write stands alone, so the work goes on from the disk after any crash. A cancel deletes the shape's row.
"""

import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from msgpack import UnpackException
from msgspec import DecodeError
from msgspec.structs import replace

from ipc import memory_file
from ipc.large import DURABLE, Large, reference_in
from ipc.splicing import Data
from mop.engines.sqlite import shapes_on_disk as on_disk
from mop.engines.sqlite.queues_on_disk import RETRIED_AT_ONCE, QueuesOnDisk, Written
from mop.engines.sqlite.shapes_on_disk import Shape
from mop.engines.storage.runs import BYTES_AT_ONCE
from mop.loop.loop import Loop
from mop.loop.tasks import Future, Task, gather, outcome_of
from mop.route_model import advance, fan
from mop.route_model.branches import Unfit
from mop.route_model.fan import Fan
from mop.route_model.hops import ChooseHop, EachHop, WaitHop
from mop.route_model.results import Results
from mop.route_model.run import Change, Run, Status
from mop.state.database import Database, Sql
from mop.state.large_values import LargeValues, Pin
from worker_runtime.errors import Error, Unavailable

_T = TypeVar("_T")
_SHAPES_AT_ONCE, _PARTS_AT_ONCE = 128, 256
_BYTES_BESIDE_A_PAYLOAD = 512
_MOST_KEPT_OPEN, _KEPT_OPEN_FOR = 2, 10.0
_TRY_AGAIN_AFTER, _MOST_RESTING = 1.0, 1000
_DAMAGE = ValueError, LookupError, TypeError, struct.error, UnpackException, DecodeError
_LONGEST_SLEEP = 10.0  # the wall clock may be set meanwhile

_Found = tuple[Run, str] | None
"""As `run_at` gives it, if it has been read."""


class Listener(Protocol):
    def stored(self, written: Written) -> None: ...

    def passed(self, before: Run, change: Change, tolerated: list[tuple[str, int]]) -> None:
        """The run has left its shape, or failed there. `tolerated` counts its failed parts by step."""


@dataclass
class _Open:
    fan: Fan
    inputs: Iterator[bytes]
    next_index: int


class _Gone(Error):
    """The run has been cancelled."""


class Shapes:
    def __init__(
        self,
        loop: Loop,
        database: Database,
        disk: QueuesOnDisk,
        large_values: LargeValues,
        listener: Listener,
    ) -> None:
        self._loop, self._database, self._disk = loop, database, disk
        self._large_values, self._listener = large_values, listener
        self._is_busy = self._look_again = False
        self._may_have_joined = True
        """Results that are still to be deleted."""
        self._open: dict[int, _Open] = {}
        """By row, the latest lists that have more parts to start. Reading one again is slow."""
        self._resting: set[int] = set()
        """Rows whose work has just failed, as on a full disk. The others may be what frees the room."""
        self._with_a_large_value: Future[None] | None = None
        self._timer, self._closing = loop.timer(self.look), loop.timer(self._open.clear)
        self._waking = loop.timer(self._end_rest)

    def look(self) -> None:
        self._disk.shapes_changed, self._look_again = False, True
        if not self._is_busy:
            self._is_busy = True
            Task(self._loop, self._work()).then(
                lambda _: None, lambda error: self._timer.after(_TRY_AGAIN_AFTER)
            )

    async def _work(self) -> None:
        try:
            while self._look_again and len(self._resting) < _MOST_RESTING:
                self._look_again = False
                read = partial(_read_due, time.time(), set(self._resting), set(self._open))
                due, following = await outcome_of(self._database.submit, read)
                self._timer.set(following and self._loop.now + min(following - time.time(), _LONGEST_SLEEP))
                await gather([self._begin(*one) for one in due])
                self._look_again |= bool(due)
                if self._may_have_joined:
                    self._may_have_joined = await outcome_of(
                        self._database.submit, on_disk.delete_some_joined
                    )
                    self._look_again |= self._may_have_joined
        finally:
            self._is_busy = False

    def _begin(self, shape: Shape, found: _Found) -> Future[None]:
        def failed(error: Error) -> None:
            self._open.pop(shape.row, None)
            if not isinstance(error, _Gone):
                self._resting.add(shape.row)
                self._waking.set(self._waking.due or self._loop.now + _TRY_AGAIN_AFTER)
            ended.resolve()

        ended: Future[None] = Future()
        Task(self._loop, self._tend(shape, found)).then(ended.resolve, failed)
        return ended

    def _end_rest(self) -> None:
        self._resting.clear()
        self.look()

    async def _tend(self, shape: Shape, found: _Found) -> None:
        if (kept := self._open.pop(shape.row, None)) and kept.next_index == shape.started:
            run, why = kept.fan.run, ""
        elif found := found or await self._on_disk(shape, partial(on_disk.run_at, row=shape.row)):
            kept, (run, why) = None, found
        else:
            await self._on_disk(shape, partial(on_disk.rest, row=shape.row))
            return
        if why:
            await self._set_aside(shape, run, why)
            return
        if not (reference_in(run.payload) or shape.size > DURABLE.inline):
            await self._move(shape, run, kept)
            return
        while self._with_a_large_value:  # one at a time, which bounds the memory
            await self._with_a_large_value
        self._with_a_large_value = turn = Future[None]()
        try:
            await self._move(shape, run, kept)
        finally:
            self._with_a_large_value = None
            self._loop.soon(turn.resolve)

    async def _move(self, shape: Shape, run: Run, kept: _Open | None) -> None:
        if shape.retrying:
            await self._retry_parts(shape)
            return
        is_read = not kept and isinstance(run.hops[0], EachHop | ChooseHop)
        try:
            payload = await self._whole(run.payload) if is_read else run.payload
            if not fan.fan_of(run):
                await self._leave(shape, run, advance.go_on(run, payload))
                return
            opened = kept or _opened(Fan(run, payload), shape.started)
            if shape.started < opened.fan.total:
                await self._start_parts(shape, opened)
            elif shape.ended < opened.fan.total:
                await self._on_disk(shape, partial(on_disk.review, row=shape.row))
            else:
                await self._join(shape, opened.fan)
        except Unfit as error:
            await self._leave(shape, run, advance.abort(run, str(error)))
        except _DAMAGE as error:
            await self._leave(shape, run, advance.abort(run, f"a value is damaged ({type(error).__name__})"))

    async def _start_parts(self, shape: Shape, opened: _Open) -> None:
        one, first = opened.fan, opened.next_index
        last = min(one.total, shape.ended + fan.MOST_OPEN_PARTS)

        def add(parts: list[Change], started: int, db: Sql) -> Written:
            on_disk.note_started(db, shape.row, one.total, started)
            written = self._disk.add(parts, db)
            if started >= last:
                on_disk.review(db, shape.row)
            return written

        while True:
            parts, pins, size = list[Change](), list[Pin](), 0
            while opened.next_index < last and len(parts) < _PARTS_AT_ONCE and size < BYTES_AT_ONCE:
                size += len(payload := next(opened.inputs)) + _BYTES_BESIDE_A_PAYLOAD
                payload = await self._small(payload, pins) if len(payload) > DURABLE.inline else payload
                parts.append(one.part(str(shape.row), opened.next_index, payload))
                opened.next_index += 1
            # With none of its parts on the way, it must get some room, or it would wait for ever.
            self._database.make_room(min(size, BYTES_AT_ONCE), accepted=first == shape.ended)
            first = opened.next_index
            self._listener.stored(await self._on_disk(shape, partial(add, parts, first)))
            if first >= last:
                break
        if last < one.total:
            self._open[shape.row] = opened
            self._closing.after(_KEPT_OPEN_FOR)
            if len(self._open) > _MOST_KEPT_OPEN:
                del self._open[next(iter(self._open))]

    async def _retry_parts(self, shape: Shape) -> None:
        def retry_after(cursor: int, db: Sql) -> tuple[Written, int]:
            held = on_disk.held_after(db, shape.row, cursor, RETRIED_AT_ONCE)
            on_disk.note_retried(db, shape.row, len(held))
            written = self._disk.retry(held, db)
            on_disk.review(db, shape.row)
            return written, held[-1].row if held else 0

        written, cursor = await self._on_disk(shape, partial(retry_after, 0))
        while cursor:  # by row, so that one which fails again at once is not retried for ever
            self._listener.stored(written)
            written, cursor = await self._on_disk(shape, partial(retry_after, cursor))

    async def _join(self, shape: Shape, one: Fan) -> None:
        run = one.run
        if shape.failed > one.hop.tolerate:
            first = await self._on_disk(
                shape, lambda db: list(on_disk.first_failures(db, shape.row, fan.MOST_NAMED))
            )
            await self._leave(shape, run, fan.too_many_failed(run, first, shape.failed, one.total))
            return
        if shape.size > DURABLE.most:
            await self._leave(shape, run, fan.too_large(run, DURABLE))
            return
        results, cursor, left = Results(one), 0, one.total - shape.failed
        while left:
            some, cursor = await self._decoding(
                shape, partial(on_disk.results_after, row=shape.row, cursor=cursor)
            )
            if not some:
                raise Unfit("some results of its parts are missing from the state folder")
            for index, result in some:
                results.add(index, bytes(await self._whole(result)) if reference_in(result) else result)
            left -= len(some)
        payload, pins = await self._decoding(shape, lambda db: results.joined()), list[Pin]()
        results.clear()
        if len(payload) > DURABLE.most:
            await self._leave(shape, run, fan.too_large(run, DURABLE))
            return
        await self._leave(shape, run, advance.succeed(run, await self._small(payload, pins)))

    async def _leave(self, shape: Shape, run: Run, change: Change) -> None:
        is_wide = shape.ended > fan.MOST_OPEN_PARTS

        def write(db: Sql) -> tuple[Written, list[tuple[str, int]]]:
            tolerated = []
            if change.status is Status.FAILED:  # what it has gathered is kept for a retry
                on_disk.rest(db, shape.row)
            else:
                tolerated = on_disk.tolerate(db, shape.row) if shape.failed else []
                on_disk.forget_in_steps(db, shape.row) if is_wide else on_disk.forget(db, [shape.row])
            return self._disk.write_updates([(shape.row, change)], db), tolerated

        written, tolerated = await self._on_disk(shape, write)
        self._may_have_joined |= is_wide
        self._listener.passed(run, change, tolerated)
        self._listener.stored(written)

    async def _set_aside(self, shape: Shape, stand_in: Run, why: str) -> None:
        def write(db: Sql) -> bool:
            was_delayed = on_disk.is_delayed(db, shape.row)
            on_disk.rest(db, shape.row)
            self._disk.set_aside(shape.row, why, db)
            return was_delayed

        delay = (WaitHop(advance.DELAY_ID, 0.0),) if await self._on_disk(shape, write) else ()
        before = replace(stand_in, hops=delay + stand_in.hops)
        self._listener.passed(before, change := advance.abort(stand_in, why), [])
        self._listener.stored([(change, None)])

    async def _whole(self, value: bytes) -> Data:
        try:
            found: bytes | Large = await outcome_of(self._large_values.resolve, value)
            return found.view() if isinstance(found, Large) else found
        except OSError as error:
            raise Unavailable(f"MOP cannot map a large value: {error.strerror}") from None
        except Unavailable:
            raise
        except Error as error:  # it is lost, and no later try would find it
            raise Unfit(str(error)) from None

    async def _small(self, value: bytes, pins: list[Pin]) -> bytes:
        """Itself, or a reference to it that holds while `pins` does."""
        if len(value) <= DURABLE.inline:
            return value
        try:
            large = memory_file.hold([value])
        except OSError as error:
            raise Unavailable(f"MOP cannot hold a large value: {error.strerror}") from None
        assert isinstance(large, Large)
        pins.append(await self._large_values.write(large, accepted=True))
        return pins[-1].reference

    async def _decoding(self, shape: Shape, work: Callable[[Sql], _T]) -> _T:
        """On the database's thread, as it may take long. Damage is no fault of the disk's."""

        def attempt(db: Sql) -> _T | Exception:
            try:
                return work(db)
            except _DAMAGE as error:
                return error

        if isinstance(found := await self._on_disk(shape, attempt), Exception):
            raise found
        return found

    async def _on_disk(self, shape: Shape, work: Callable[[Sql], _T]) -> _T:
        # Not raised there, which would roll back the writes that share its commit.
        found = await outcome_of(
            self._database.submit, lambda db: [work(db)] if on_disk.get(db, shape.row) else []
        )
        if not found:
            raise _Gone
        return found[0]


def _read_due(
    now: float, resting: set[int], at_hand: set[int], db: Sql
) -> tuple[list[tuple[Shape, _Found]], float | None]:
    due, following = on_disk.due_by(db, now, _SHAPES_AT_ONCE, but=resting)
    return [(one, None if one.row in at_hand else on_disk.run_at(db, one.row)) for one in due], following


def _opened(one: Fan, first: int) -> _Open:
    if one.total > fan.MOST_ITEMS:
        raise Unfit(f"the list has {one.total:,} items, and each takes {fan.MOST_ITEMS:,} at most")
    return _Open(one, one.inputs(first), first)

"""Cancels runs that may be anywhere: each instance drops those that reach it, and idle queues are swept."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

from mop.engines.engine import Delivery
from mop.engines.rabbitmq.amqp.queues import Queue, Queues
from mop.engines.rabbitmq.amqp.reconnect import Reconnector
from mop.engines.rabbitmq.amqp.session import Session
from mop.engines.rabbitmq.sharing.notices import Notices
from mop.engines.rabbitmq.sharing.sweep import sweep
from mop.engines.rabbitmq.storing.sender import PublishGroup
from mop.engines.rabbitmq.storing.started_runs import StartedRuns
from mop.engines.rabbitmq.storing.storer import Storer
from mop.loop.loop import Loop
from mop.loop.tasks import Future, Task, gather, result_of
from mop.route_model import advance
from mop.route_model.cancellation import Cancellation, Cancellations
from mop.route_model.formats import Note
from mop.route_model.hops import FORMAT_WITH_SHAPES
from mop.route_model.run import Run
from worker_runtime.errors import Unavailable

_TIME_TO_SWEEP, _TIDY_EVERY, _CANCELS_IN_A_NOTE = 540.0, 3600.0, 2000
_MOST_PASSES = 3


class Holder(Protocol):
    def in_hand(self) -> Iterable[Delivery]:
        """Those that wait for a replica, and those that have been taken."""

    def drop_cancelled(self) -> None: ...
    def known_steps(self) -> list[str]: ...


class Cancels:
    def __init__(
        self,
        loop: Loop,
        reconnector: Reconnector,
        queues: Queues,
        notices: Notices,
        started_runs: StartedRuns,
        storer: Storer,
        holder: Holder,
    ) -> None:
        self._loop, self._reconnector, self._queues, self._notices = loop, reconnector, queues, notices
        self._started_runs, self._storer, self._holder = started_runs, storer, holder
        self._known = Cancellations()
        self.cover = self._known.cover
        self._steps_cleared: dict[str, float] = {}
        self._sweeping: Future[None] | None = None
        self._must_sweep, self._tidy_at = False, 0.0
        self._recording: Future[Any] = gather([])

    async def cancel(self, which: Cancellation) -> int:
        if which.step:
            return await self._reconnector.request(partial(self._clear_step, which), _TIME_TO_SWEEP)
        count, more = await self._started_runs.survey(which)  # first, since any instance may then end them
        await self._reconnector.request(partial(self._publish, [which, *more]))
        self._must_sweep = True
        if (session := self._reconnector.session) and not (self._sweeping and not self._sweeping.ended):
            self._sweeping = session.tasks.start(self._sweep_unserved(session))
        if count and which.run_id:  # it may have ended while the broker was being told
            return min(count, await self._started_runs.count_cancelled(which.run_id))
        return count

    def heard(self, cancels: list[Cancellation]) -> None:
        if session := self._reconnector.session:
            for which in (
                one for one in cancels if one.step and self._steps_cleared.get(one.step) != one.time
            ):
                session.tasks.start(self._publish(self._of_those_in_hand(which), session))
        self._apply(cancels)

    def _apply(self, cancels: list[Cancellation]) -> None:
        if new := self._known.add(cancels):
            if time.time() >= self._tidy_at:
                self._tidy_at = time.time() + _TIDY_EVERY
                self._known.forget_old(time.time())
            self._holder.drop_cancelled()
            recorded = Task(self._loop, self._started_runs.cancel(new, self.cover))
            self._recording = gather([recorded] if self._recording.ended else [self._recording, recorded])

    async def _publish(self, cancels: list[Cancellation], session: Session) -> None:
        """Each is in the ledger before it is acted on."""
        for start in range(0, len(cancels), _CANCELS_IN_A_NOTE):
            note = Note(FORMAT_WITH_SHAPES, cancels=cancels[start : start + _CANCELS_IN_A_NOTE])
            if refusal := await result_of(PublishGroup(session).send, self._queues.ledger, "", note):
                raise Unavailable(refusal.why)
            told = self._notices.send_cancels(note.cancels)
            self._apply(note.cancels)
            await self._recording  # the keeper may have told of them first
            await told

    def _of_those_in_hand(self, which: Cancellation) -> list[Cancellation]:
        return _of_their_owners(
            which, [one.run for one in self._holder.in_hand() if one.run.step == which.step]
        )

    async def _clear_step(self, which: Cancellation, session: Session) -> int:
        owners: set[Cancellation] = set()

        async def cancel_owners(cancels: list[Cancellation]) -> None:
            await self._publish(new := [one for one in cancels if one not in owners], session)
            owners.update(new)

        async def judge(runs: list[Run]) -> None:
            await cancel_owners(_of_their_owners(which, runs))

        async def cancel_those_in_hand() -> None:
            await cancel_owners(self._of_those_in_hand(which))
            await self._notices.send_cancels([which])

        self._steps_cleared[which.step] = which.time
        await cancel_those_in_hand()
        await self._notices.find_lanes([which.step])
        delays = [queue for step, queue in self._queues.delays_used.values() if step == which.step]
        for _ in range(_MOST_PASSES):  # consumers take runs during a pass, and give some back
            before = len(owners)
            for queue in (*delays, *self._lanes(which.step)):
                await sweep(session, queue, judge, partial(self._drop, session))
            await cancel_those_in_hand()
            if len(owners) == before:
                break
            delays = []
        return len(owners)

    async def _sweep_unserved(self, session: Session) -> None:
        async def judge(runs: list[Run]) -> None:
            pass

        while self._must_sweep:
            self._must_sweep = False
            await self._notices.find_lanes(steps := self._holder.known_steps())
            for step in steps:
                if not (await session.declarer.declare(self._queues.servers(step))).consumers:
                    for queue in self._lanes(step):
                        await sweep(session, queue, judge, partial(self._drop, session))

    def _lanes(self, step: str) -> list[Queue]:
        return [self._queues.step(step, lane) for lane in self._notices.lanes_of(step)]

    def _drop(self, session: Session, run: Run) -> Future[None] | None:
        return self._storer.add(session, advance.cancel(run)) if self.cover(run) else None


def _of_their_owners(which: Cancellation, runs: list[Run]) -> list[Cancellation]:
    owners = dict.fromkeys(run.owner_id for run in runs if run.started <= which.time)
    return [Cancellation(which.time, run_id) for run_id in owners]

"""One attempt at a step: turns its reply, or its loss, into a change to the run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ipc import calls
from ipc.large import Large
from ipc.wire import Message
from mop.core.calls import Call, Kind
from mop.core.replica import Phase
from mop.engines.engine import Delivery
from mop.events.routes import BatchFailed
from mop.replicas.driver import Driver
from mop.replicas.jobs import Batch, Job, Loss
from mop.route_model import advance
from mop.route_model.run import Change

if TYPE_CHECKING:
    from mop.routes.dispatch import Dispatch

_WAIT_FOR_ROOM = 1.0


@functools.lru_cache(1024)
def label_of(step: str) -> str:
    return f"the step {step}"


def run_of(call: Call | None) -> str | None:
    """The id of a step's run, or of a batch's first. It is not in the label, which is a key."""
    step = call.first if isinstance(call, StepBatch) else call
    return step.delivery.run.id if isinstance(step, StepJob) else None


@dataclass
class OwnNews:
    """What a step has told while it runs."""

    progress: tuple[int, int] | None = None
    pins: dict[str, object] = field(default_factory=dict)
    """They keep its large result and checkpoint on disk, until its run names them."""
    gives_way: bool = False
    """It was told to end at a checkpoint, and goes on at once."""


class StepJob(Job):
    __slots__ = ("_dispatch", "_in_doubt", "change", "delivery", "driver", "offer", "own", "step")
    counted_as = "step"
    change: Change

    def __init__(
        self, dispatch: Dispatch, driver: Driver, step: str, method: str, delivery: Delivery
    ) -> None:
        run, offer = delivery.run, dispatch.offers[step]
        super().__init__(label_of(step), offer.timeout, Kind.RETRY if run.attempt > 1 else Kind.REQUEST)
        self.request = calls.Step(
            method, run.payload, run.id, run.route, run.step_id, run.attempt, run.resume, run.trace
        )
        self.declared, self.pace_key, self.size = offer.declared, self.label, delivery.size
        self._dispatch, self.driver, self.offer, self.delivery = dispatch, driver, offer, delivery
        self.step, self._in_doubt = step, False
        self.own: OwnNews | None = None

    @property
    def title(self) -> str:
        return f"{self.label} of run {self.delivery.run.id}"

    def blame_in_doubt(self) -> None:
        self._in_doubt = True

    def answered(self, reply: Message) -> None:
        if isinstance(reply, calls.Result):
            assert not isinstance(reply.value, Large)  # the worker has had it stored
            self._dispatch.settle(self, advance.succeed(self.delivery.run, reply.value))
        elif isinstance(reply, calls.Failed):
            self._dispatch.settle(self, self._after_failure(reply))

    def failed_in_a_batch(self, reply: calls.Failed) -> None:
        if self._in_doubt and reply.verdict != "requeue":
            self._dispatch.settle(self, advance.interrupt(self.delivery.run))
        else:
            self.answered(reply)

    def lost(self, loss: Loss) -> None:
        run, is_excused = self.delivery.run, loss.requested or self._in_doubt
        self._dispatch.settle(
            self, advance.interrupt(run) if is_excused else self.spend(loss.detail, loss.stack)
        )

    def returned(self) -> None:
        self._dispatch.give_back(self)

    def spend(self, error: str, traceback: str = "") -> Change:
        storable = self._dispatch.storable
        error = error.replace(self.title, self.label)  # a run's own error need not name it
        return advance.fail(self.delivery.run, self.offer.patience, storable(error), storable(traceback))

    def stored(self) -> None:
        self._dispatch.stored(self)

    def _after_failure(self, failure: calls.Failed) -> Change:
        run, replica, backoff = self.delivery.run, self.driver.replica, self.offer.patience.backoff
        if failure.verdict == "abort":
            return advance.abort(run, *map(self._dispatch.storable, (failure.error, failure.traceback)))
        if failure.verdict == "requeue" and replica.cause and not replica.cause.planned:
            return self.spend(replica.cause.detail)  # it gave up because it had overrun
        if failure.verdict == "requeue":
            at_once = replica.phase is Phase.STOPPING or (self.own and self.own.gives_way)
            return advance.requeue(run, 0 if at_once else backoff)
        if self._dispatch.is_fault_of_the_disk(failure.error):
            return advance.requeue(run, max(backoff, _WAIT_FOR_ROOM))
        return self.spend(failure.error, failure.traceback)


class StepBatch(Batch):
    def __init__(self, members: list[StepJob], emit: Callable[[BatchFailed], None]) -> None:
        super().__init__(members, calls.StepBatch)
        self.first, self._count, self._emit = members[0], len(members), emit

    @property
    def title(self) -> str:
        return self.first.title + f" and {self._count - 1:,} more" * (self._count > 1)

    def answered(self, reply: Message) -> None:
        if isinstance(reply, calls.Failed) and reply.verdict != "requeue" and self._count > 1:
            origin, step = self.first.driver.origin, self.first.delivery.run.step
            self._emit(BatchFailed(origin, step, self._count, reply.error, reply.traceback))
        super().answered(reply)

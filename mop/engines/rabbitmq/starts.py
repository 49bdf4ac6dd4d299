"""Publishes new runs, and records those that the broker has confirmed."""

from collections.abc import Callable
from functools import partial
from typing import cast

from mop.engines.rabbitmq.amqp.publisher import Refusal
from mop.engines.rabbitmq.amqp.reconnect import Reconnector
from mop.engines.rabbitmq.amqp.session import Session
from mop.engines.rabbitmq.starting_ids import StartingIds
from mop.engines.rabbitmq.storing.sender import PublishGroup, Sender
from mop.engines.rabbitmq.storing.started_runs import StartedRuns
from mop.loop.tasks import Future
from mop.route_model.run import Change
from worker_runtime.errors import Error, Unavailable

MOST_BYTES_STARTING = 256 * 1024 * 1024
_BYTES_BESIDES_THE_PAYLOAD = 200


class _Answers(Future[Refusal | None]):
    """Ends once so many messages are answered, with the first refusal among them."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._left, self._refusal = count, cast(Refusal | None, None)

    def add(self, refusal: Refusal | None) -> None:
        self._left, self._refusal = self._left - 1, self._refusal or refusal
        if not self._left:
            self.resolve(self._refusal)


class Starts:
    def __init__(self, reconnector: Reconnector, started_runs: StartedRuns, sender: Sender) -> None:
        self._reconnector, self._started_runs, self._sender = reconnector, started_runs, sender
        self._starting_ids = StartingIds()
        self._bytes = 0

    async def start(self, changes: list[Change], fresh: bool) -> list[Change]:
        """Returns those whose ids were not known."""
        size = sum(len(change.run.payload) + _BYTES_BESIDES_THE_PAYLOAD for change in changes)
        if self._bytes and self._bytes + size > MOST_BYTES_STARTING:
            raise Unavailable("too many bytes of new runs are waiting for RabbitMQ")
        self._bytes += size
        try:
            return await (self._publish(changes) if fresh else self._publish_unknown(changes))
        finally:
            self._bytes -= size

    async def _publish_unknown(self, changes: list[Change]) -> list[Change]:
        while True:
            await self._starting_ids.until_free(changes)
            new = await self._started_runs.unknown(changes)
            if not self._starting_ids.claim_on(new):  # one may have been claimed during the read
                with self._starting_ids.claim(new):
                    return await self._publish(new)

    async def _publish(self, new: list[Change]) -> list[Change]:
        group: PublishGroup | None = None
        confirmed: list[Change] = []
        given_up = False

        async def publish_all(session: Session) -> None:
            nonlocal group
            group, answers = PublishGroup(session), _Answers(len(new))
            for change in new:
                self._started_runs.starting(change)
                self._enqueue(group, change, partial(answered, change, answers))
            if refusal := await answers:
                raise Unavailable(refusal.why)

        def answered(change: Change, answers: _Answers, refusal: Refusal | None) -> None:
            if refusal:
                self._started_runs.not_started(change)
            elif given_up:  # so that trying again with its id starts no second run
                self._started_runs.started([change])
            else:
                confirmed.append(change)
            answers.add(refusal)

        if why := self._started_runs.writes.problem:
            raise Unavailable(why)
        if not new:
            return new
        try:
            await self._reconnector.request(publish_all)
        except Error:
            given_up = True
            if group:
                group.stop_waiting()
            if confirmed:
                await self._started_runs.started(confirmed)
            raise
        await self._started_runs.started(new)
        return new

    def _enqueue(self, group: PublishGroup, change: Change, done: Callable[[Refusal | None], object]) -> None:
        if change.children:
            (answers := _Answers(1 + len(change.children))).then(done)
            done = answers.add
        for one in (change, *change.children):
            self._sender.enqueue(group, one, done)

"""How many runs wait at each step, and who else consumes it, as the broker last told."""

import time
from collections import Counter
from collections.abc import Callable, Mapping

from mop.engines.engine import StepCounts
from mop.engines.rabbitmq.amqp.declarer import Count
from mop.engines.rabbitmq.amqp.queues import Queues
from mop.engines.rabbitmq.amqp.reconnect import Reconnector
from mop.engines.rabbitmq.amqp.session import Session
from mop.engines.rabbitmq.failed_runs.scanner import Scanner, ScanRequest
from mop.engines.rabbitmq.sharing.notices import Notices
from mop.engines.rabbitmq.step_consumer import StepConsumer
from mop.engines.rabbitmq.storing.failure_counts import FailureCounts
from mop.engines.rabbitmq.storing.outbox import Outbox
from mop.loop.tasks import Future, end_of, gather

_MOST_FAILURES_SORTED = 1000
_DEADLINE, _LOOK_FOR_PARTS_EVERY = 5.0, 60.0


class QueueCounts:
    """`awaits_news` tells whether a run that this instance started is still thought to be running."""

    def __init__(
        self,
        reconnector: Reconnector,
        queues: Queues,
        scanner: Scanner,
        failure_counts: FailureCounts,
        outbox: Outbox,
        consumers: Mapping[str, StepConsumer],
        awaits_news: Callable[[], bool],
        keeps_open_joins: Callable[[], bool],
        notices: Notices,
    ) -> None:
        self._keeps_open_joins, self._notices, self._look_for_parts_at = keeps_open_joins, notices, 0.0
        self._reconnector, self._queues = reconnector, queues
        self._scanner, self._consumers = scanner, consumers
        self._failure_counts, self._outbox, self._awaits_news = failure_counts, outbox, awaits_news
        self._waiting: Counter[str] = Counter()
        self._others: Counter[str] = Counter()
        self._steps: tuple[list[str], list[str]] = [], []
        self._counting: Future[Count] | None = None

    @property
    def counts(self) -> dict[str, StepCounts]:
        failed = self._failure_counts.by_step
        steps = dict.fromkeys([*self._waiting, *failed])
        return {step: StepCounts(self._waiting[step], failed[step], self._others[step]) for step in steps}

    async def refresh(self, steps: list[str], former: list[str], thorough: bool) -> None:
        if self._reconnector.session:
            self._steps = steps, former
            failed = await self._reconnector.request(self._count_in_turn, _DEADLINE, publishes=False)
            most = self._note_failed(failed, thorough)
            if most is not None and not self._reconnector.problem:
                scan = self._scanner.scan(ScanRequest(most=most))
                if thorough:
                    await scan

    async def _count_in_turn(self, session: Session) -> Count:
        """Those who ask during a count share the next, or a slow broker would fall ever further behind."""
        if self._counting and not self._counting.ended:
            await self._counting
        if not self._counting or self._counting.ended:
            self._counting = session.tasks.start(self._count(*self._steps, session))
        return await self._counting

    async def _count(self, steps: list[str], former: list[str], session: Session) -> Count:
        """Returns the count of the failed runs."""
        await self._notices.find_lanes([*steps, *former])
        waiting = Counter({step: consumer.held for step, consumer in self._consumers.items()})
        declare, known = session.declarer.declare, (*steps, *former)
        queues = [
            (step, self._queues.step(step, lane)) for step in known for lane in self._notices.lanes_of(step)
        ]
        queues += self._queues.delays_used.values()
        counts = gather(declare(queue) for _, queue in queues)
        others = gather(session.tasks.start(self._count_others(session, step)) for step in known)
        failed = await declare(self._queues.failed)
        for (step, queue), count in zip(queues, await counts, strict=True):
            waiting[step] += count.messages + self._outbox.counts[queue.name]
            if queue.announced_on and count.messages and not count.consumers:  # a notice can be lost
                self._notices.announce(queue)
        await others
        self._waiting = Counter({step: n for step, n in waiting.items() if n or step not in former})
        return failed

    async def _count_others(self, session: Session, step: str) -> None:
        """This instance's consumer is subtracted, so it must be known whether the broker counted it."""

        def is_serving() -> bool:
            return step in self._consumers and self._consumers[step].presence.consuming

        while True:
            if (own := self._consumers.get(step)) and own.presence.awaits_an_answer:
                await end_of(own.presence.after_earlier_requests)
            was_serving = is_serving()
            count = await session.declarer.declare(self._queues.servers(step))
            if was_serving == is_serving():
                self._others[step] = max(0, count.consumers - was_serving)
                return

    def _note_failed(self, count: Count, thorough: bool) -> int | None:
        """If a scan would tell more, returns the most failed runs that it is worth."""
        counts = self._failure_counts
        if count.consumers or self._scanner.busy:  # a scan has some in hand
            return None
        # A queue with no leader is said to be empty too. A scan can tell, and then downloads nothing.
        doubtful = not count.messages and not count.refusal
        total = count.messages + self._outbox.counts[self._queues.failed.name]
        if doubtful and total < max(counts.total, counts.known):
            return 0
        counts.total = total
        # The broker tells nobody when a policy moves a run there.
        moved = counts.unexplained > 0 and not self._waiting.total() and self._awaits_news()
        wanted = moved or (counts.unexplained and (thorough or self._is_time_to_look_for_parts()))
        return _MOST_FAILURES_SORTED if wanted and total <= _MOST_FAILURES_SORTED else None

    def _is_time_to_look_for_parts(self) -> bool:
        """A join waits for those that a policy has failed, even if its starter is gone or steps are busy."""
        now = time.monotonic()
        if not self._keeps_open_joins() or (self._waiting.total() and now < self._look_for_parts_at):
            return False
        self._look_for_parts_at = now + _LOOK_FOR_PARTS_EVERY
        return True

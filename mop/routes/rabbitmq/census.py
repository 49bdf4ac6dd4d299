"""How many runs wait at each step, and who else consumes it, as the broker last told."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from mop.routes.engine import StepCounts
from mop.routes.rabbitmq.intake import Intake
from mop.routes.rabbitmq.link import Finish, Link
from mop.routes.rabbitmq.queues import Queue, Queues
from mop.routes.rabbitmq.session import Session
from mop.routes.rabbitmq.shelf import Shelf

_MOST_DELAY_QUEUES = 200
_DEADLINE = 5.0


class Census:
    def __init__(self, link: Link, queues: Queues, shelf: Shelf, intakes: Mapping[str, Intake]) -> None:
        self._link, self._queues, self._shelf, self._intakes = link, queues, shelf, intakes
        self._delays: dict[str, tuple[str, Queue]] = {}
        self._waiting: Counter[str] = Counter()
        self._others: Counter[str] = Counter()

    @property
    def counts(self) -> dict[str, StepCounts]:
        failed = self._shelf.by_step
        steps = filter(None, dict.fromkeys([*self._waiting, *failed]))
        return {step: StepCounts(self._waiting[step], failed[step], self._others[step]) for step in steps}

    def note_delay(self, step: str, queue: Queue) -> Queue:
        """Only the delays that this instance has used are counted."""
        if len(self._delays) < _MOST_DELAY_QUEUES:
            self._delays[queue.name] = step, queue
        return queue

    def refresh(
        self, steps: list[str], former: list[str], done: Callable[[], object], thorough: bool
    ) -> None:
        waiting: Counter[str] = Counter({step: len(intake.held) for step, intake in self._intakes.items()})

        def count_waiting(step: str, messages: int, consumers: int) -> None:
            waiting[step] += messages

        def count_servers(step: str, own: bool, messages: int, consumers: int) -> None:
            self._others[step] = max(0, consumers - own)

        def ended(finish: Finish, failures: int, consumers: int) -> None:
            self._waiting = Counter({step: n for step, n in waiting.items() if n or step not in former})
            finish(done if consumers else partial(self._shelf.recount, failures, thorough, done))

        def work(session: Session, finish: Finish) -> None:
            for step in (*steps, *former):  # answers come in the order of asking
                own = step in self._intakes and self._intakes[step].presence is not None
                session.count(self._queues.step(step), partial(count_waiting, step))
                session.count(self._queues.servers(step), partial(count_servers, step, own))
            for step, queue in self._delays.values():
                session.count(queue, partial(count_waiting, step))
            session.count(self._queues.failed, partial(ended, finish))

        done() if self._link.problem else self._link.request(work, lambda error: done(), _DEADLINE)

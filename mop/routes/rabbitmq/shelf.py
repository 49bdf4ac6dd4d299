"""Listing, finding and taking failed runs, one look at a time."""

from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from mop.loop import Loop
from mop.routes.engine import MOST_FAILURES_LISTED, Failed, Record
from mop.routes.formats import Failure
from mop.routes.rabbitmq.failures import MOST_SEEN, Look, as_record
from mop.routes.rabbitmq.link import Finish, Link
from mop.routes.rabbitmq.queues import Queues
from mop.routes.rabbitmq.session import Session
from worker_runtime.errors import Error, Unavailable

_MOST_WAITING = 100
_TAKEN_AT_ONCE = 16  # each is in memory until it is confirmed elsewhere
_DEADLINE = 600.0

Act = Callable[[Session, Failure, Callable[[], None]], object]


class Shelf:
    def __init__(self, loop: Loop, link: Link, queues: Queues) -> None:
        self._loop, self._link, self._queue = loop, link, queues.failed
        self._turns: deque[Callable[[], None]] = deque()
        self.by_step: Counter[str] = Counter()
        """As of the last look."""

    def recount(self, messages: int, thorough: bool, done: Callable[[], object]) -> None:
        if not messages and not self._turns:
            self.by_step.clear()
        if not (thorough and messages) and (messages == self.by_step.total() or self._turns):
            done()
        else:
            self._look(lambda session, failure, remove: False, done, lambda error: done())

    def find(self, run_id: str, done: Callable[[Record | None], object], failed: Failed) -> None:
        found: dict[str, Record] = {}

        def visit(session: Session, failure: Failure, remove: Callable[[], None]) -> bool:
            if failure.id == run_id:
                found[run_id] = as_record(failure)
            return False

        self._look(visit, lambda: done(found.get(run_id)), failed)

    def latest(self, done: Callable[[list[Record]], object], failed: Failed) -> None:
        records: deque[Record] = deque(maxlen=MOST_FAILURES_LISTED)

        def visit(session: Session, failure: Failure, remove: Callable[[], None]) -> bool:
            records.append(as_record(failure).without_payload())
            return False

        self._look(visit, lambda: done(sorted(records, key=lambda record: -(record.time or 0))), failed)

    def take(self, run_id: str | None, act: Act, done: Callable[[int], object], failed: Failed) -> None:
        """`act` must end by calling its last argument, which removes the failure."""
        count = 0

        def visit(session: Session, failure: Failure, remove: Callable[[], None]) -> bool:
            nonlocal count
            if taken := run_id in (None, failure.id):
                count += 1
                act(session, failure, remove)
            return taken

        self._look(visit, lambda: done(count), failed, MOST_SEEN if run_id else _TAKEN_AT_ONCE)

    def _look(
        self,
        visit: Callable[[Session, Failure, Callable[[], None]], bool],
        done: Callable[[], object],
        failed: Failed,
        window: int = MOST_SEEN,
    ) -> None:
        left: Counter[str] = Counter()

        def counting(session: Session, failure: Failure, remove: Callable[[], None]) -> bool:
            taken = visit(session, failure, remove)
            left[failure.step] += not taken
            return taken

        def work(session: Session, finish: Finish) -> None:
            Look(self._loop, session, self._queue, window, partial(counting, session), partial(finish, ended))

        def ended(error: Error | None = None) -> None:
            if error:
                failed(error)
            else:
                self.by_step = +left
                done()
            self._turns.popleft()
            if self._turns:
                self._turns[0]()

        if len(self._turns) >= _MOST_WAITING:
            failed(Unavailable("too many requests are waiting for the queue of failed runs"))
            return
        self._turns.append(partial(self._link.request, work, ended, _DEADLINE))
        if len(self._turns) == 1:
            self._turns[0]()

"""What the instances tell each other at once: the queues that are in use, cancels, and where a run is.

A notice reaches only those that are connected. So one that connects listens first, and then looks for itself.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

from mop.engines.engine import Whereabouts
from mop.engines.lanes import PLAIN, Lane
from mop.engines.rabbitmq.amqp.hearing import Hearing
from mop.engines.rabbitmq.amqp.publisher import OutgoingMessage, Refusal
from mop.engines.rabbitmq.amqp.queues import LANE_NAMES, Queue, Queues
from mop.engines.rabbitmq.amqp.session import Session
from mop.loop.tasks import Future, gather, sleep
from mop.route_model import formats
from mop.route_model.cancellation import Cancellation
from mop.route_model.formats import Note, Notice, Unreadable
from mop.route_model.hops import FORMAT_WITH_SHAPES

_ASK_AGAIN_AFTER, _LONGEST_WAIT = 5.0, 45.0  # the broker takes up to 30 s to notice that a keeper is gone
_TIME_FOR_AN_ANSWER, _CANCELS_IN_A_NOTICE = 0.25, 2000


def notice(**fields: Any) -> Notice:
    return Notice(FORMAT_WITH_SHAPES, **fields)


class Listener(Protocol):
    def queues_changed(self) -> None: ...
    def cancelled(self, cancels: list[Cancellation]) -> None: ...
    def whereabouts(self, run_id: str) -> Whereabouts | None: ...


class Notices:
    def __init__(self, queues: Queues, listener: Listener) -> None:
        self._queues, self._listener = queues, listener
        self.in_use: set[str] = set()
        """Of the ledger and the queue of due runs."""
        self.is_informed = False
        """Until it is, a run that has been cancelled might begin here."""
        self._lanes: defaultdict[str, set[Lane]] = defaultdict(lambda: {PLAIN})
        self._searches: dict[str, Future[Any]] = {}
        self._asked: dict[str, Future[Whereabouts | None]] = {}
        self._told_the_cancels: Future[None] = Future()
        self._waited_enough: Future[None] = Future()
        self._session: Session | None = None

    def use(self, session: Session | None) -> None:
        self._session, self.is_informed, self._searches = session, False, {}
        if session:
            self._hearing = Hearing(session, self._queues, self._hear, partial(self._on_hearing, session))

    def lanes_of(self, step: str) -> set[Lane]:
        return self._lanes[step]

    def find_lanes(self, steps: Iterable[str]) -> Future[Any]:
        """Once for each step and connection, since the broker logs each queue that it does not find."""
        if (session := self._session) is None or self._queues.ledger.name not in self.in_use:
            return gather([])
        for step in (steps := list(steps)):
            if step not in self._searches:
                queues = [self._queues.step(step, lane) for lane in LANE_NAMES.keys() - self._lanes[step]]
                self._searches[step] = gather(
                    [session.tasks.start(self._look_for(session, it)) for it in queues]
                )
        return gather([self._searches[step] for step in steps])

    def go_on_uninformed(self) -> None:
        """The keeper cannot be asked, as during an alarm, and the steps that need no publish must go on."""
        self._waited_enough.resolve()

    def announce(self, queue: Queue) -> None:
        self.send(notice(queues=[queue.name]))

    def send(self, content: Notice, to: str = "") -> Future[Refusal | None]:
        sent: Future[Refusal | None] = Future()
        if self._session:
            queue = Queue(to, None) if to else self._queues.notices
            self._session.publish(queue, OutgoingMessage(content, sent.resolve))
        return sent

    def send_cancels(self, cancels: list[Cancellation], to: str = "") -> Future[list[Refusal | None]]:
        """Those that go `to` one instance are all that there are."""
        starts = range(0, len(cancels) or 1, _CANCELS_IN_A_NOTICE)
        return gather(
            self.send(
                notice(
                    cancels=cancels[at : at + starts.step], ends_the_cancels=bool(to) and at == starts[-1]
                ),
                to,
            )
            for at in starts
        )

    def ask_after(self, run_id: str, done: Callable[[Whereabouts | None], object]) -> None:
        """Nobody answers for a run that waits in a queue."""
        if self._session is None:
            done(None)
            return
        if (answer := self._asked.get(run_id)) is None:
            answer = self._asked[run_id] = Future()
            answer.then(lambda _: self._asked.pop(run_id))
            sleep(self._session.loop, _TIME_FOR_AN_ANSWER).then(answer.resolve)
            self.send(notice(run_id=run_id, reply_to=self._hearing.queue.name))
        answer.then(done)

    def _on_hearing(self, session: Session, can_hear: bool) -> None:
        if can_hear:
            self._searches = {}
            session.tasks.start(self._catch_up(session))
        else:
            self._informed()

    async def _catch_up(self, session: Session) -> None:
        self._waited_enough = waited = sleep(session.loop, _LONGEST_WAIT)
        if await self._look_for(session, self._queues.ledger):
            await self._look_for(session, self._queues.due)
            session.tasks.start(self._ask_for_the_cancels(session)).then(waited.resolve)
            await waited
            await gather(list(self._searches.values()))  # or a plain run could get ahead of an urgent one
        self._informed()

    async def _ask_for_the_cancels(self, session: Session) -> None:
        """Until they come, even if steps have begun meanwhile: no later notice repeats them."""
        self._told_the_cancels = told = Future[None]()
        note = Note(FORMAT_WITH_SHAPES, reply_to=self._hearing.queue.name)
        while told is self._told_the_cancels and not told.ended:
            sent: Future[Refusal | None] = Future()
            asking = OutgoingMessage(note, sent.resolve, lambda step: self.go_on_uninformed())
            session.publish(self._queues.ledger, asking)
            if await sent:
                self.go_on_uninformed()
            told.then((pause := sleep(session.loop, _ASK_AGAIN_AFTER)).resolve)
            await pause

    def _informed(self) -> None:
        self.is_informed = True
        self._listener.queues_changed()

    async def _look_for(self, session: Session, queue: Queue) -> bool:
        count = await session.declarer.declare(queue, only_if_there=True)
        if is_there := count.exists and not count.refusal:
            self._note_in_use([queue.name])
        return is_there

    def _note_in_use(self, names: list[str]) -> None:
        for name in names:
            if found := self._queues.lane_named(name):
                self._lanes[found[0]].add(found[1])
            elif name in (self._queues.ledger.name, self._queues.due.name):
                self.in_use.add(name)
        self._listener.queues_changed()

    def _hear(self, body: bytes) -> None:
        try:
            heard = formats.read(Notice, body)
        except Unreadable:  # from a newer MOP, which keeps what matters in the ledger too
            return
        if heard.queues:
            self._note_in_use(heard.queues)
        if heard.cancels:
            self._listener.cancelled(heard.cancels)
        if heard.ends_the_cancels:
            self._told_the_cancels.resolve()
        if heard.reply_to and (found := self._listener.whereabouts(heard.run_id)):
            self.send(notice(run_id=heard.run_id, step_id=found[0], progress=found[1]), heard.reply_to)
        elif heard.step_id and (answer := self._asked.get(heard.run_id)):
            answer.resolve((heard.step_id, heard.progress))

"""Keeps the ledger, whenever the broker makes this instance its one active consumer."""

import os
import time
from collections.abc import Callable

from mop.engines.engine import Whereabouts
from mop.engines.rabbitmq.amqp.consumer import Consumer, Receipt
from mop.engines.rabbitmq.amqp.problems import TRY_AGAIN_AFTER
from mop.engines.rabbitmq.amqp.publisher import OutgoingMessage, Refusal
from mop.engines.rabbitmq.amqp.queues import Queues
from mop.engines.rabbitmq.amqp.session import Session
from mop.engines.rabbitmq.sharing.notices import Notices
from mop.engines.rabbitmq.storing.storer import Storer
from mop.loop.tasks import Future, Tasks, gather, sleep
from mop.route_model import formats
from mop.route_model.formats import Note, Unreadable
from mop.route_model.join import PARTS_AT_ONCE
from mop.route_model.ledger import Ledger, Move
from worker_runtime.errors import Unavailable

_WINDOW, _FOLD_AT, _FOLD_AT_BYTES = 32_000, 8_000, 64 * 1024 * 1024
_FOLD_ONCE_QUIET_FOR, _LONGEST_SILENCE = 1.0, 30.0
_MOVES_AT_ONCE, _BYTES_MOVING, _MOST_ASKING = 2048, 96 * 1024 * 1024, 1000


class Keeper:
    def __init__(
        self, session: Session, queues: Queues, notices: Notices, storer: Storer, consumer_timeout: float
    ) -> None:
        self._new_term: Callable[[], _Term] = lambda: _Term(
            session, queues, notices, storer, consumer_timeout, self._resign
        )
        self._session, self._queue = session, queues.ledger
        self._term: _Term | None = None
        self._is_finishing = False
        self._stand()

    @property
    def has_open_joins(self) -> bool:
        return self._term is not None and not self._term.ledger.is_idle

    def whereabouts(self, run_id: str) -> Whereabouts | None:
        return self._term.ledger.progress(run_id) if self._term else None

    def finish(self) -> bool:
        """Begin no further move. Returns whether those in progress are noted, so that none is made again."""
        self._is_finishing = True
        return self._term is None or self._term.finish()

    def end(self) -> None:
        term, self._term = self._term, None
        if term:
            term.end()

    def _stand(self) -> None:
        self._consumer = Consumer(self._session, self._queue, self._receive, lambda why: self._resign())
        self._consumer.set_window(_WINDOW)

    def _resign(self) -> None:
        """With its channel, since the next keeper needs the notes that are in hand."""
        if self._term:
            self.end()
            self._consumer.close()
            self._session.loop.timer(self._stand).after(TRY_AGAIN_AFTER)

    def _receive(self, receipt: Receipt, body: bytes) -> None:
        if not self._is_finishing:
            self._term = self._term or self._new_term()
            self._term.receive(receipt, body)


class _Term:
    """From the first note that comes on a channel, until that channel is lost."""

    def __init__(
        self,
        session: Session,
        queues: Queues,
        notices: Notices,
        storer: Storer,
        consumer_timeout: float,
        resign: Callable[[], None],
    ) -> None:
        self._session, self._queue, self._notices, self._storer = session, queues.ledger, notices, storer
        self._loop, self._tasks, self._longest_hold = session.loop, Tasks(session.loop), consumer_timeout / 4
        self.ledger = Ledger(os.urandom(8).hex(), consumer_timeout)
        self._held: list[Receipt] = []
        self._asking: dict[str, None] = {}
        self._held_bytes = self._snapshot_bytes = self._moves = self._moving_bytes = 0
        self._is_folding = self._is_finishing = self._will_act = self._has_returned_ones = False
        self._held_long, self._quiet = self._loop.timer(self._begin_fold), self._loop.timer(self._on_quiet)
        self._silence = self._loop.timer(resign)

    def receive(self, receipt: Receipt, body: bytes) -> None:
        self._silence.set(None)
        try:
            note = formats.read(Note, body)
            cancels = self.ledger.read(note, time.time(), is_redelivered=receipt.is_redelivered)
        except Unreadable as error:
            self._storer.keep_unreadable("", receipt, body, error)
            return
        if cancels and not note.keeper:  # whoever cancelled may have died before it could tell the others
            self._notices.send_cancels(cancels)
        if note.reply_to and len(self._asking) < _MOST_ASKING:
            self._asking[note.reply_to] = None
        if note.mark or note.reply_to:
            receipt.acknowledge()
        else:
            self._hold(receipt, len(body), is_news=receipt.is_redelivered or not note.keeper)
        self._act_soon()

    def finish(self) -> bool:
        self._is_finishing = True
        return not (self._moves or self._is_folding)

    def end(self) -> None:
        self._is_finishing = True
        for timer in (self._held_long, self._quiet, self._silence):
            timer.set(None)
        self._tasks.cancel(Unavailable("the ledger has another keeper"))

    def _hold(self, receipt: Receipt, size: int, *, is_news: bool) -> None:
        self._held.append(receipt)
        self._held_bytes += size
        if self._held_long.due is None:
            self._held_long.after(self._longest_hold)
        if is_news:
            self._quiet.after(_FOLD_ONCE_QUIET_FOR)
        # Each return counts towards a delivery limit that a policy may have set, and a snapshot has none.
        self._has_returned_ones |= receipt.is_redelivered

    def _act_soon(self) -> None:
        if not self._will_act:
            self._will_act = True
            self._loop.soon(self._act)

    def _act(self) -> None:
        self._will_act, ledger = False, self.ledger
        if self._is_finishing:
            return
        if ledger.wants_a_mark:
            self._tasks.start(self._write_a_mark())
        while self._asking and ledger.is_current:
            self._notices.send_cancels(list(ledger.cancellations), to=self._asking.popitem()[0])
        while self._moves < _MOVES_AT_ONCE and self._moving_bytes < _BYTES_MOVING:
            if (move := ledger.next_move(time.time())) is None:
                break
            self._tasks.start(self._make(move))
        is_heavy = self._held_bytes >= _FOLD_AT_BYTES + 2 * self._snapshot_bytes
        if len(self._held) >= _FOLD_AT or is_heavy or (self._has_returned_ones and ledger.is_current):
            self._begin_fold()

    async def _make(self, move: Move) -> None:
        self._moves, self._moving_bytes = self._moves + 1, self._moving_bytes + move.size
        others = move.changes[:-1] if move.note.ended else move.changes
        for start in range(0, len(others), PARTS_AT_ONCE):
            await gather(
                [self._storer.add(self._session, one) for one in others[start : start + PARTS_AT_ONCE]]
            )
        if move.note.ended:
            await self._storer.move_on(self._session, move.run, move.changes[-1])
        self.ledger.moved(move, time.time())
        self._moving_bytes -= move.size
        self._act_soon()
        await self._write(move.note)
        self._moves -= 1
        self._act_soon()

    def _on_quiet(self) -> None:
        """Open joins would be written again in vain."""
        if self.ledger.is_idle:
            self._begin_fold()

    def _begin_fold(self) -> None:
        if self._is_folding:
            self._held_long.after(_FOLD_ONCE_QUIET_FOR)
        elif not self._is_finishing and self._held:
            self._is_folding = True
            self._tasks.start(self._fold())

    async def _fold(self) -> None:
        """Write all that the notes in hand have said, and only then let them go."""
        held, self._held, self._held_bytes, self._has_returned_ones = self._held, [], 0, False
        self._held_long.set(None)
        self._snapshot_bytes = 0
        for note in self.ledger.snapshot(time.time()):
            self._snapshot_bytes += len(body := formats.write(note))
            await self._write(body)
        for receipt in held:
            receipt.acknowledge()
        await self._write_a_mark()
        self._is_folding = False
        self._act_soon()

    async def _write_a_mark(self) -> None:
        """If nothing comes back, the broker has chosen another keeper. In a partition it does not say so."""
        await self._write(self.ledger.mark(time.time()))
        if self.ledger.awaits_a_mark and self._silence.due is None:
            self._silence.after(_LONGEST_SILENCE)

    async def _write(self, note: Note | bytes) -> None:
        while True:
            answer: Future[Refusal | None] = Future()
            self._session.publish(
                self._queue, OutgoingMessage(note, answer.resolve, on_wait=lambda step: None)
            )
            if await answer is None:
                return
            await sleep(self._loop, TRY_AGAIN_AFTER)

"""One client's connection. It is read only as fast as its requests are served and its answers are taken."""

import socket
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from ipc.stream import MAX_REQUEST_BYTES, USUAL_READ, Reader, Writer
from mop.core.budget import Budget
from mop.loop.loop import Loop

BYTES_FOR_ALL, BYTES_FOR_ONE = 64 * 1024 * 1024, 16 * 1024 * 1024
"""Of requests in progress, and as much again of answers that are not read yet."""
REQUEST_OVERHEAD = 4096
LONGEST_STALL = 30.0
_LARGE_REQUEST = 512 * 1024  # more than one read can bring
_SMALL_ANSWER = 64 * 1024
_LONGEST_TURN = 0.003

Serve = Callable[["Peer", bytes, bool], None]
"""Takes a request, and whether it is a repeat, whose answer has room reserved."""


class Peers:
    """What all connections share."""

    def __init__(self, loop: Loop, serve: Serve) -> None:
        self.loop, self.serve = loop, serve
        self.incoming, self.outgoing = Budget(BYTES_FOR_ALL), Budget(BYTES_FOR_ALL)
        self.all: set[Peer] = set()
        self._timer = loop.timer(self._drop_stalled)

    def reserve(self, budget: Budget, size: int, granted: Callable[[], object]) -> None:
        budget.reserve(size, partial(self.loop.soon, granted))
        if budget.waiting and self._timer.due is None:
            self._timer.after(1)

    def _drop_stalled(self) -> None:
        """A few frozen clients must not keep the room that others are waiting for."""
        if self.incoming.waiting or self.outgoing.waiting:
            self._timer.after(1)
            for peer in [peer for peer in self.all if peer.stalled_for() > LONGEST_STALL]:
                peer.close()


class Peer:
    def __init__(self, peers: Peers, connection: socket.socket) -> None:
        self._peers, self._loop, self._connection = peers, peers.loop, connection
        connection.setblocking(False)
        self._reader = Reader(connection, MAX_REQUEST_BYTES, USUAL_READ, large=True)
        self._writer = Writer(connection, lambda waiting: None, self.close)
        self.gone = self._awaiting_room = self._repeating = self._is_queued = self._will_push = False
        self.unanswered = 0
        self._unserved: deque[bytes] = deque()
        self._repeats: deque[tuple[bytes, int]] = deque()
        self._when_clear: list[Callable[[], object]] = []
        self._held = self._reserved = self._unsent = self._repeat_room = self._reads = 0
        self.answer_size = BYTES_FOR_ONE // 8
        """What the next read may bring, judged by the last ones."""
        self._moved_at = self._loop.now
        self._watching: Callable[[], None] | None = None
        peers.all.add(self)
        self._go_on()

    @property
    def congested(self) -> bool:
        return self._unsent >= BYTES_FOR_ONE

    def when_clear(self, callback: Callable[[], object]) -> None:
        self._when_clear.append(callback)

    def stalled_for(self) -> float:
        return self._loop.now - self._moved_at if self._unsent or self._reserved else 0.0

    def has_room(self, size: int) -> bool:
        return not self.congested and (size <= _SMALL_ANSWER or self._peers.outgoing.fits(size))

    def send(self, answer: bytes) -> None:
        """It waits for any others until the end of the turn, since each write wakes the client."""
        self.unanswered -= 1
        if not (more := self.unanswered > 0 or bool(self._unserved)):
            self._loop.expects_more = True
        elif not self._will_push:
            self._will_push = True
            self._loop.soon(self.push)
        try:
            if unsent := self._writer.write(answer, more):
                self._await_room(unsent)
        except OSError:  # which is also what a connection that is closed already gives
            self._lose()

    def push(self) -> None:
        self._will_push = False
        try:
            if unsent := self._writer.push():
                self._await_room(unsent)
        except OSError:
            self._lose()

    def hold(self, size: int, reads: int) -> None:
        """Count a request that is in progress or, if negative, one that no longer is."""
        if not self.gone:
            self._held, self._reads = self._held + size, self._reads + reads
            self._peers.incoming.add(size)
            if size < 0 and self._watching is None:
                self._go_on_soon()

    def repeat_later(self, request: bytes, size: int) -> None:
        """Its answer had no room, and can be had again."""
        self.unanswered -= 1
        self._repeats.append((request, size))
        self._repeat_next()

    def repeated(self) -> None:
        self._peers.outgoing.add(-self._repeat_room)
        self._repeating, self._repeat_room = False, 0
        self._repeat_next()

    def close(self) -> None:
        if not self.gone:
            self._watch(None)
            self.gone = True
            self._peers.all.discard(self)
            self._connection.close()
            for waiting in (
                self._reader,
                self._writer,
                self._unserved,
                self._repeats,
                self._when_clear,
            ):
                waiting.clear()
            self._count_unsent(0)
            self._release()
            self.repeated()
            self._peers.incoming.add(-self._held)

    def _await_room(self, unsent: int) -> None:
        self._count_unsent(unsent)
        self._watch(self._flush)

    def _lose(self) -> None:
        self._writer.clear()
        self.close()

    def _read(self) -> None:
        try:
            requests = self._reader.read()
        except BlockingIOError:
            return
        except OSError:
            self.close()
            return
        if len(requests) == 1 and not (self._held or self._reserved or self._reader.unread):
            self._peers.serve(self, requests[0], False)  # the usual case, worth its own line
            return
        self._moved_at = self._loop.now
        self._unserved += requests
        self._go_on()

    def _go_on(self) -> None:
        until = time.monotonic() + _LONGEST_TURN
        while time.monotonic() < until:
            if self.gone or self._unsent:  # one that does not read its answers is not heard meanwhile
                return
            load = self._held and self._held + self._reads * max(self.answer_size, _SMALL_ANSWER)
            is_full = load and (load >= BYTES_FOR_ONE or not self._peers.incoming.fits(0))
            if is_full or self._awaiting_room:
                self._watch(None)
                return
            if not self._unserved:
                self._read_on()
                return
            request = self._unserved.popleft()
            self._peers.serve(self, request, False)
            if len(request) > _LARGE_REQUEST:
                self._release()
        if not self._unsent:
            self._watch(None)
            self._go_on_soon()

    def _go_on_soon(self) -> None:
        """Once, however many ask, or one turn would have many shares."""

        def go_on() -> None:
            self._is_queued = False
            self._go_on()

        if not self._is_queued:
            self._is_queued = True
            self._loop.soon(go_on)

    def _read_on(self) -> None:
        def granted() -> None:
            self._reserved, self._awaiting_room, self._moved_at = size, False, self._loop.now
            self._release() if self.gone else self._go_on()

        if (size := self._reader.expected) > _LARGE_REQUEST and not self._reserved:
            self._awaiting_room = True
            self._watch(None)
            self._peers.reserve(self._peers.incoming, size, granted)
        else:
            self._watch(self._read)

    def _release(self) -> None:
        reserved, self._reserved = self._reserved, 0
        self._peers.incoming.add(-reserved)

    def _flush(self) -> None:
        self._writer.flush()
        self._moved_at = self._loop.now
        self._count_unsent(self._writer.unsent.size)
        self._repeat_next()
        if not self._unsent:
            callbacks, self._when_clear = self._when_clear, []
            for callback in callbacks:
                callback()
            self._go_on()

    def _count_unsent(self, unsent: int) -> None:
        if not self._unsent:
            self._moved_at = self._loop.now
        change, self._unsent = unsent - self._unsent, unsent
        self._peers.outgoing.add(change)

    def _repeat_next(self) -> None:
        def granted() -> None:
            self._repeat_room = size
            self.repeated() if self.gone else self._peers.serve(self, request, True)

        if self._repeats and not (self._repeating or self.congested):
            (request, size), self._repeating = self._repeats.popleft(), True
            self._peers.reserve(self._peers.outgoing, size, granted)

    def _watch(self, callback: Callable[[], None] | None) -> None:
        if callback == self._watching or self.gone:
            return
        self._watching, reading = callback, callback == self._read
        if callback:
            self._loop.watch(self._connection.fileno(), callback, read=reading, write=not reading)
        else:
            self._loop.forget(self._connection.fileno())

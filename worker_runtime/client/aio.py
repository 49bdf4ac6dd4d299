"""Requests to the parent from an event loop: any number at once, on one socket and no threads."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable
from contextvars import Context
from time import monotonic
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary, ref

from ipc import memory_file
from ipc.large import Hold
from ipc.requests import CallAction, WithdrawCall
from ipc.stream import Writer
from ipc.wire import Message, unpack_plain
from worker_runtime.client.connection import ENDED, Line, timed_out
from worker_runtime.client.transport import DEFAULT_TIMEOUT, Answer, Pipeline, Then, await_exchanges
from worker_runtime.errors import NotRunning, named

_GATHER_BEHIND = 16
"""With so many requests in flight, the parent has enough to do until the loop's next turn."""
_SECONDS_PER_WAIT = 2e-6
"""Between two reviews of the time limits, so that they take little of the loop's time, however many wait."""


class _Wait(NamedTuple):
    reply: asyncio.Future[tuple[str | None, Any]]
    request: Message
    seconds: float
    since: float
    answered: int
    """The line's count, at `since`."""
    ahead: int


class _SharedLine(Line):
    def __init__(self, state_dir: str) -> None:
        super().__init__(state_dir)
        self.socket.setblocking(False)
        self._writer, self._will_push = Writer(self.socket, self._on_backlog, self.end), False
        self.waiting: dict[int, _Wait] = {}
        self._answered, self._review_at = 0, math.inf
        self._timer: Callable[[], asyncio.TimerHandle | None] = lambda: None
        """Weak, since a timer holds its loop, whose end is what closes this line."""
        asyncio.get_running_loop().add_reader(self.socket, self._read)

    def write(self, data: bytes) -> bool:
        """The first of a turn goes at once, and so finds out whether MOP is still there."""
        try:
            self._writer.write(data, self._will_push)
        except OSError:
            self.end()
            return False
        if not self._will_push and len(self.waiting) >= _GATHER_BEHIND:
            self._will_push = True
            asyncio.get_running_loop().call_soon(self._push)
        return True

    def expect(self, request_id: int, reply: asyncio.Future[Any], request: Message, seconds: float) -> None:
        now, waiting = monotonic(), self.waiting
        waiting[request_id] = tuple.__new__(
            _Wait, (reply, request, seconds, now, self._answered, len(waiting))
        )
        if now + seconds < self._review_at:
            self._plan_review(now + seconds)

    def _plan_review(self, due: float) -> None:
        """One timer serves all, since one for each would cost more than the rest of a request."""
        if timer := self._timer():
            timer.cancel()
        self._review_at = due
        if due < math.inf:
            loop = asyncio.get_running_loop()
            self._timer = ref(loop.call_later(due - monotonic(), self._review, context=Context()))

    def _review(self) -> None:
        now, due = monotonic(), math.inf
        for request_id, wait in self.waiting.items():
            if now < wait.since + wait.seconds:
                due = min(due, wait.since + wait.seconds)
            elif (
                wait.ahead > 0
                and (moved := self._answered - wait.answered)
                and not hasattr(wait.request, "deadline")
            ):
                # With no deadline of its own, it does not time out while those ahead are being answered.
                self.waiting[request_id] = wait._replace(
                    since=now, answered=self._answered, ahead=wait.ahead - moved
                )
                due = min(due, now + wait.seconds)
            elif not wait.reply.done():
                wait.reply.set_exception(timed_out(wait.request, wait.seconds))
        self._plan_review(max(due, now + len(self.waiting) * _SECONDS_PER_WAIT))

    def _push(self) -> None:
        self._will_push = False
        try:
            self._writer.push()
        except OSError:
            self.end()

    def _on_backlog(self, waiting: bool) -> None:
        loop = asyncio.get_running_loop()
        loop.add_writer(self.socket, self._writer.flush) if waiting else loop.remove_writer(self.socket)

    def _read(self) -> None:
        try:
            for reply in self.reader.read():
                self._answer(*unpack_plain(reply))
        except BlockingIOError:
            pass
        except OSError:
            self.end()

    def end(self) -> None:
        if self.socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self.socket)
            self._on_backlog(False)
            self._plan_review(math.inf)
            self._writer.clear()
            self.reader.clear()
            self.socket.close()
        self._will_push = False
        for request_id in list(self.waiting):
            self._answer(request_id, "NotRunning", [ENDED])

    def _answer(self, request_id: int, error: str | None, result: Any) -> None:
        self._answered += 1
        if (wait := self.waiting.pop(request_id, None)) and not wait.reply.done():
            wait.reply.set_result((error, result))


class _Pipeline(_SharedLine):
    def __init__(self, state_dir: str, caller: int | None) -> None:
        super().__init__(state_dir)
        self._caller, self._answers, self._arrived = caller, list[Answer](), asyncio.Event()

    def send(self, request_id: int, request: Message) -> None:
        self.write(self.pack(request_id, self._caller, request))

    async def receive(self, seconds: float | None) -> list[Answer]:
        if not self._answers:
            if self.socket.fileno() < 0:
                raise NotRunning(ENDED)
            self._arrived.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._arrived.wait()
        answers, self._answers = self._answers, []
        return answers

    def end(self) -> None:
        super().end()
        self._arrived.set()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended, and let go
            self.end()

    def _answer(self, request_id: int, error: str | None, result: Any) -> None:
        self._answers.append((request_id, error, result))
        self._arrived.set()


class AsyncConnection:
    is_async = True

    def __init__(self, state_dir: str, caller: Callable[[], int | None]) -> None:
        self._state_dir, self._caller = state_dir, caller
        self._lines: WeakKeyDictionary[asyncio.AbstractEventLoop, _SharedLine] = WeakKeyDictionary()
        self._ids = itertools.count()
        self.hold: Hold = memory_file.hold

    def pipeline(self) -> Pipeline:
        return _Pipeline(self._state_dir, self._caller())

    async def request(
        self, request: Message, timeout: float | None = DEFAULT_TIMEOUT, then: Then | None = None
    ) -> Any:
        loop, request_id, caller = asyncio.get_running_loop(), next(self._ids), self._caller()
        line = self._lines.get(loop)
        if not (line and line.write(line.pack(request_id, caller, request))):
            line = self._lines[loop] = _SharedLine(self._state_dir)
            if not line.write(line.pack(request_id, caller, request)):
                raise NotRunning(ENDED)
        line.expect(
            request_id, reply := loop.create_future(), request, math.inf if timeout is None else timeout
        )
        try:
            error, result = await reply
        except BaseException:
            if line.waiting.pop(request_id, None) and reply.cancelled() and type(request) is CallAction:
                line.write(line.pack(next(self._ids), None, WithdrawCall(request.worker, request_id)))
            raise
        if error:
            raise named(error, result)
        return then(result) if then else result

    run = staticmethod(await_exchanges)

    @property
    def aio(self) -> Self:
        return self

    def close(self) -> None:
        """Each loop watches its line, and would keep it open."""
        lines, self._lines = self._lines, WeakKeyDictionary()
        for loop, line in lines.items():
            with contextlib.suppress(RuntimeError):  # the loop is closed, and has let go
                loop.call_soon_threadsafe(line.end)

    __del__ = close

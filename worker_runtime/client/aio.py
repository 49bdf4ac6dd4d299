"""Requests to the parent from an event loop: any number at once, on one socket and no threads."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary

from ipc.channels import DialerState
from ipc.wire import Message, unpack_plain
from worker_runtime.client.connection import (
    DEFAULT_TIMEOUT,
    ENDED,
    Line,
    Then,
    outcome,
    pack_request,
    timed_out,
)


class _SharedLine(Line):
    def __init__(self, state_dir: str) -> None:
        super().__init__(state_dir)
        self.waiting: dict[int, asyncio.Future[tuple[str | None, Any]]] = {}
        asyncio.get_running_loop().add_reader(self.dialer.fileno(), self.collect)

    def collect(self) -> None:
        while (state := self.dialer.state()) is DialerState.READABLE:
            self._answer(*unpack_plain(self.dialer.receive() or b""))
        if state is DialerState.CLOSED:
            asyncio.get_running_loop().remove_reader(self.dialer.fileno())
            for request_id in list(self.waiting):
                self._answer(request_id, "NotRunning", [ENDED])

    def _answer(self, request_id: int, error: str | None, result: Any) -> None:
        if (future := self.waiting.pop(request_id, None)) and not future.done():
            future.set_result((error, result))


class AsyncConnection:
    def __init__(self, state_dir: str, caller: Callable[[], int | None]) -> None:
        self._state_dir, self._caller = state_dir, caller
        self._lines: WeakKeyDictionary[asyncio.AbstractEventLoop, _SharedLine] = WeakKeyDictionary()
        self._ids = itertools.count()

    async def request(
        self, request: Message, timeout: float | None = DEFAULT_TIMEOUT, then: Then | None = None
    ) -> Any:
        loop, request_id = asyncio.get_running_loop(), next(self._ids)
        data = pack_request(request_id, self._caller(), request)
        line = self._lines.get(loop)
        if not (line and line.dialer.connected() and line.dialer.send(data)):
            if line:
                line.collect()
            line = self._lines[loop] = _SharedLine(self._state_dir)
            line.dialer.send(data)
        reply = line.waiting[request_id] = loop.create_future()
        try:
            line.collect()
            async with asyncio.timeout(timeout):
                error, result = await reply
        except TimeoutError:
            raise timed_out(request, timeout) from None
        finally:
            line.waiting.pop(request_id, None)
        return outcome(error, result, then)

    @property
    def aio(self) -> Self:
        return self

    def close(self) -> None:
        self._lines.clear()

"""`map`: sends items in chunks that take a few milliseconds each, and gives their results back in order."""

import itertools
import math
import operator
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from ipc import requests, trays
from ipc.large import IN_MEMORY, MIB, Value
from worker_runtime import errors, in_progress, values
from worker_runtime.client.items import each_of
from worker_runtime.client.transport import Answer, Pipeline, Transport

_CHUNK_SECONDS, _MOST_ITEMS, _CHUNK_BYTES, _GROWTH = 0.04, 1000, MIB // 2, 8
_SLOW_SOURCE = 0.1
_MOST_REQUESTS = 900  # of the 1,000 that a worker's queue holds
_BYTES_AHEAD, _BYTES_UNREAD, _ROUNDS_UNREAD = 32 * MIB, 256 * MIB, 4


@dataclass(eq=False)
class _Chunk:
    """`items` while it has no outcome, and then `outcomes`: for each item, a result or an error."""

    items: list[Value]
    outcomes: list[Value | errors.Error] = field(default_factory=list)
    ends_the_map: BaseException | None = None
    size: int = 0


class Mapping:
    def __init__(
        self,
        transport: Transport,
        names: tuple[str, str],
        items: Iterable[Any],
        timeout: float | None,
        decode: Callable[[Value], Any],
        return_errors: bool,
    ) -> None:
        self._transport, self._names, self._timeout = transport, names, timeout
        self._decode, self._return_errors = decode, return_errors
        self._trace = in_progress.trace()
        self._items: Iterator[Any] | None = each_of("items", items)
        self._deadline = math.inf if timeout is None else monotonic() + timeout
        self._in_order: deque[_Chunk] = deque()
        self._unsent: deque[_Chunk] = deque()
        self._in_flight: dict[int, _Chunk] = {}
        self._ids, self._index = itertools.count(), 0
        self._chunk_items = self._at_once = self._window = 1
        self._bytes_ahead = self._bytes_unread = 0
        self._read_again_at = 0.0
        """Set while the source is slow, so that results come before the next wait for it."""

    def results(self) -> Iterator[Any]:
        with closing(self._transport.pipeline()) as line:
            while self._send(line):
                if self._in_flight:
                    self._take(line.receive(self._patience()))
                yield from self._ready(line)

    async def awaited_results(self) -> AsyncIterator[Any]:
        with closing(self._transport.pipeline()) as line:
            while self._send(line):
                if self._in_flight:
                    self._take(await line.receive(self._patience()))
                for result in self._ready(line):
                    yield result

    # Sending

    def _send(self, line: Pipeline) -> bool:
        """Returns whether any item is left. A slow source of items must not hold back the results."""
        until = monotonic() + _CHUNK_SECONDS
        while self._may_send() and (not self._in_order or monotonic() < until):
            chunk = self._unsent.popleft() if self._unsent else self._read(until)
            if chunk.items:
                self._in_flight[request_id := next(self._ids)] = chunk
                chunk.size = sum(map(len, chunk.items))
                self._bytes_ahead += chunk.size
                line.send(
                    request_id, requests.CallEach(*self._names, chunk.items, self._deadline, self._trace)
                )
        return bool(self._in_order)

    def _may_send(self) -> bool:
        count = len(self._in_flight)
        if count >= self._window or (count > self._at_once // 2 and self._bytes_ahead > _BYTES_AHEAD):
            return False
        has_room = len(self._in_order) < _ROUNDS_UNREAD * self._window and self._bytes_unread < _BYTES_UNREAD
        if self._read_again_at and self._in_order:
            has_room &= bool(self._in_order[0].items) and monotonic() >= self._read_again_at
        return bool(self._unsent) or (self._items is not None and has_room)

    def _read(self, until: float) -> _Chunk:
        """What goes wrong here is raised at its place, after the results before it."""
        assert self._items is not None
        source, chunk, after = self._items, _Chunk([]), _Chunk([])
        room, hold, began = _CHUNK_BYTES, self._transport.hold, monotonic()
        left = (
            operator.length_hint(source) or math.inf
        )  # the last chunks are smaller, so that all end together
        most = min(self._chunk_items, max(1, left / self._window))
        try:
            for item in source:
                try:
                    chunk.items.append(data := values.encode_large(item, IN_MEMORY, hold))
                except errors.Invalid as error:
                    after.outcomes.append(error)
                    break
                if len(chunk.items) >= most or (room := room - len(data)) <= 0 or monotonic() > until:
                    break
            else:
                self._items = None
        except Exception as error:
            after.ends_the_map, self._items = error, None
        was_slow = chunk.items and monotonic() - began > _SLOW_SOURCE * len(chunk.items)
        self._read_again_at = monotonic() + _SLOW_SOURCE / 10 if was_slow else 0.0
        self._in_order += [one for one in (chunk, after) if one.items or one.outcomes or one.ends_the_map]
        if after.outcomes and not self._return_errors:
            self._items = None
        return chunk

    # Receiving

    def _patience(self) -> float | None:
        now = monotonic()
        if self._may_send() or not self._in_order[0].items:
            return 0
        until = min(self._deadline, self._read_again_at if self._read_again_at > now else math.inf)
        return None if until == math.inf else max(0.0, until - now)

    def _take(self, answers: list[Answer]) -> None:
        for request_id, error, result in answers:
            chunk = self._in_flight.pop(request_id)
            self._bytes_ahead -= chunk.size
            if error == "Full" and self._in_flight:  # others have filled the queue
                self._window = max(1, len(self._in_flight))
                self._unsent.appendleft(chunk)
            elif error:
                self._end_at(chunk, errors.named(error, result))
            else:
                self._note(chunk, requests.Portion(*result))
        if not answers and self._in_order[0].items and monotonic() >= self._deadline:
            self._end_at(self._in_order[0], self._timed_out())

    def _note(self, chunk: _Chunk, portion: requests.Portion) -> None:
        results = trays.read(portion.tray) if portion.tray else []
        chunk.size = sum(map(len, results)) + (0 if portion.error else len(portion.last))
        self._bytes_unread += chunk.size
        if portion.error == "Timeout":
            chunk.outcomes += results
            self._end_at(chunk, self._timed_out())
            return
        chunk.outcomes += [
            *results,
            errors.named(portion.error, portion.last) if portion.error else portion.last,
        ]
        count = len(chunk.outcomes)
        rest, chunk.items = chunk.items[count:], []
        if portion.error and not self._return_errors:
            self._end_at(chunk, None)
            return
        fitting = min(_CHUNK_SECONDS * count / max(portion.seconds, 1e-6), _GROWTH * count, _MOST_ITEMS)
        self._chunk_items = max(1, int(fitting)) if portion.takes_chunks else 1
        self._at_once, self._window = portion.at_once, min(2 * portion.at_once, _MOST_REQUESTS)
        if rest:
            self._send_again(rest, self._in_order.index(chunk) + 1)

    def _send_again(self, items: list[Value], place: int) -> None:
        for start in reversed(range(0, len(items), self._chunk_items)):
            self._in_order.insert(place, chunk := _Chunk(items[start : start + self._chunk_items]))
            self._unsent.appendleft(chunk)

    def _end_at(self, chunk: _Chunk, error: errors.Error | None) -> None:
        """Only what comes before it is still wanted."""
        chunk.items, chunk.ends_the_map, self._items = [], error, None
        earlier = set(itertools.takewhile(lambda one: one is not chunk, self._in_order))
        self._unsent = deque(one for one in self._unsent if one in earlier)

    def _timed_out(self) -> errors.Error:
        return errors.Timeout(f"the map over {'.'.join(self._names)} did not end within {self._timeout:g} s")

    def _ready(self, line: Pipeline) -> Iterator[Any]:
        """One chunk's results at most, so that the replicas are kept busy meanwhile."""
        if self._in_order[0].items:
            return
        chunk = self._in_order.popleft()
        self._bytes_unread -= chunk.size
        self._send(line)
        outcomes, decode = chunk.outcomes[::-1], self._decode
        chunk.outcomes.clear()
        while outcomes:
            try:
                if isinstance(outcome := outcomes.pop(), errors.Error):
                    raise outcome
                result = decode(outcome)
            except errors.Error as error:
                error.index, result = self._index, error
                if not self._return_errors:
                    raise
            self._index += 1
            yield result
        if isinstance(chunk.ends_the_map, errors.Error) and chunk.ends_the_map.index is None:
            chunk.ends_the_map.index = self._index
        if chunk.ends_the_map:
            raise chunk.ends_the_map

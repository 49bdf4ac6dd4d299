"""A key-value space in this process's memory.

It is a row of small dicts, each with a range of the keys. One large dict would hold up the loop whenever it
grew, or was sorted or swept.
"""

import math
import time
from bisect import bisect_right

from ipc import requests
from ipc.large import Value, inline_size
from worker_runtime.errors import Unavailable

MAX_BYTES = 256 * 1024 * 1024
_OVERHEAD_PER_KEY = 150
_MOST_KEYS, _FEWEST_KEYS = 512, 64
_WRITES_PER_SWEEP = _FEWEST_KEYS // 2  # so that sweeps outpace the writes that call for them
_LONGEST_SWEEP = 0.002


class _Range:
    __slots__ = ("expiries", "soonest", "values")

    def __init__(self, values: dict[str, Value], expiries: dict[str, float]) -> None:
        self.values = values
        self.expiries = {key: expiries[key] for key in values if key in expiries} if expiries else {}
        self.soonest = min(self.expiries.values(), default=math.inf)
        """Nothing here expires earlier."""


class MemoryTable:
    def __init__(self, name: str) -> None:
        self._name = name
        self._ranges = [_Range({}, {})]
        self._starts: list[str] = []
        """Where each range but the first begins."""
        self._bytes = self._writes_with_ttl = self._swept = 0

    def read(self, key: str) -> Value | None:
        part = self._ranges[bisect_right(self._starts, key)]
        if key in part.expiries and part.expiries[key] <= time.monotonic():
            self._drop(bisect_right(self._starts, key), [key])
            return None
        return part.values.get(key)

    def has(self, key: str) -> bool:
        return self.read(key) is not None

    def write(self, key: str, value: Value, ttl: float | None, *, limit: float = MAX_BYTES) -> None:
        part = self._set(key, value, limit)
        if ttl is None:
            part.expiries.pop(key, None)
            return
        now = time.monotonic()
        part.expiries[key], part.soonest = now + ttl, min(part.soonest, now + ttl)
        self._writes_with_ttl += 1
        if not self._writes_with_ttl % _WRITES_PER_SWEEP:
            self._sweep((self._swept + 1) % len(self._ranges), now)

    def swap(self, key: str, old: Value | None, value: Value, ttl: float | None, keep_ttl: bool) -> bool:
        if keep_ttl and old is not None and len(value) == len(old):  # a counter, as a rule
            self._ranges[bisect_right(self._starts, key)].values[key] = value
        elif keep_ttl and old is not None:
            expiry = self._ranges[bisect_right(self._starts, key)].expiries.get(key)
            self.write(key, value, None if expiry is None else expiry - time.monotonic())
        else:
            self.write(key, value, ttl)
        return True

    def remove(self, key: str) -> bool:
        if present := self.has(key):
            self._drop(bisect_right(self._starts, key), [key])
        return present

    def page(self, prefix: str, cursor: str | None) -> requests.Page:
        start, now, seen = max(prefix, cursor or ""), time.monotonic(), 0
        found: list[str] = []
        for index in range(bisect_right(self._starts, start), len(self._ranges)):
            part = self._ranges[index]
            keys = [key for key in part.values if key.startswith(prefix) and key >= start]
            seen += len(keys)
            found += sorted(
                keys if part.soonest > now else [k for k in keys if part.expiries.get(k, math.inf) > now]
            )
            if index == len(self._starts) or not self._starts[index].startswith(prefix):
                break
            if seen > requests.KEYS_PER_PAGE:
                return found, self._starts[index]
        return found, None

    def names(self, prefix: str) -> list[str]:
        """All at once, so only for spaces that stay small."""
        found, cursor = self.page(prefix, None)
        while cursor is not None:
            more, cursor = self.page(prefix, cursor)
            found += more
        return found

    def _set(self, key: str, value: Value, limit: float) -> _Range:
        give_up_at = None
        while True:
            index = bisect_right(self._starts, key)
            part = self._ranges[index]
            old = part.values.get(key)
            growth = inline_size(value) + (len(key) + _OVERHEAD_PER_KEY if old is None else -inline_size(old))
            if growth <= 0 or self._bytes + growth <= limit:
                break
            give_up_at = give_up_at or time.monotonic() + _LONGEST_SWEEP
            self._free_some(give_up_at)
        self._bytes += growth
        part.values[key] = value
        if len(part.values) <= _MOST_KEYS:
            return part
        self._regroup(index, 1)
        return self._ranges[bisect_right(self._starts, key)]

    def _free_some(self, give_up_at: float) -> None:
        now, count = time.monotonic(), len(self._ranges)
        for index in range(self._swept % count - count, self._swept % count):
            if self._ranges[index].soonest <= now:
                self._sweep(index % count, now)
                if time.monotonic() > give_up_at:
                    raise Unavailable(requests.MAKING_ROOM)
                return
        raise Unavailable(f"{self._name} is full, at 256 MiB; delete keys, give them a ttl, or use store")

    def _sweep(self, index: int, now: float) -> None:
        part, self._swept = self._ranges[index], index
        if part.soonest <= now:
            part.soonest = min((at for at in part.expiries.values() if at > now), default=math.inf)
            self._drop(index, [key for key, at in part.expiries.items() if at <= now])

    def _drop(self, index: int, keys: list[str]) -> None:
        part = self._ranges[index]
        for key in keys:
            self._bytes -= inline_size(part.values.pop(key)) + len(key) + _OVERHEAD_PER_KEY
            part.expiries.pop(key, None)
        if len(part.values) < _FEWEST_KEYS and self._starts:
            self._regroup(max(0, index - 1), 2)

    def _regroup(self, index: int, count: int) -> None:
        """Make one range of `count` neighbours, or two if that would be too large."""
        values: dict[str, Value] = {}
        expiries: dict[str, float] = {}
        for part in self._ranges[index : index + count]:
            values |= part.values
            expiries |= part.expiries
        groups, starts = [values], []
        if len(values) > _MOST_KEYS:
            keys, middle = sorted(values), len(values) // 2
            groups = [{key: values[key] for key in half} for half in (keys[:middle], keys[middle:])]
            starts = [keys[middle]]
        self._ranges[index : index + count] = [_Range(group, expiries) for group in groups]
        self._starts[index : index + count - 1] = starts

"""A key-value space in this process's memory."""

import time

from worker_runtime.errors import Unavailable

MAX_BYTES = 256 * 1024 * 1024
_OVERHEAD_PER_KEY = 150


class MemoryTable:
    def __init__(self, name: str) -> None:
        self._name = name
        self._values: dict[str, bytes] = {}
        self._expiries: dict[str, float] = {}
        self._bytes = 0
        self._sweep_at = 1024

    def read(self, key: str) -> bytes | None:
        if key in self._expiries and self._expiries[key] <= time.monotonic():
            self._drop(key)
        return self._values.get(key)

    def write(self, key: str, value: bytes, ttl: float | None) -> None:
        self._set(key, value)
        if ttl is None:
            self._expiries.pop(key, None)
            return
        self._expiries[key] = time.monotonic() + ttl
        if len(self._expiries) >= self._sweep_at:
            self._sweep()

    def swap(self, key: str, old: bytes | None, value: bytes, ttl: float | None, keep_ttl: bool) -> bool:
        self._set(key, value) if keep_ttl else self.write(key, value, ttl)
        return True

    def remove(self, key: str) -> bool:
        if present := self.read(key) is not None:
            self._drop(key)
        return present

    def names(self, prefix: str) -> list[str]:
        self._sweep()
        return [key for key in self._values if key.startswith(prefix)]

    def _growth(self, key: str, value: bytes) -> int:
        old = self._values.get(key)
        return len(value) + (len(key) + _OVERHEAD_PER_KEY if old is None else -len(old))

    def _set(self, key: str, value: bytes) -> None:
        if self._bytes + (growth := self._growth(key, value)) > MAX_BYTES:
            self._sweep()
            if self._bytes + (growth := self._growth(key, value)) > MAX_BYTES:
                raise Unavailable(
                    f"{self._name} is full, at 256 MiB; delete keys, give them a ttl, or use store"
                )
        self._bytes += growth
        self._values[key] = value

    def _drop(self, key: str) -> None:
        self._bytes -= len(self._values.pop(key)) + len(key) + _OVERHEAD_PER_KEY
        self._expiries.pop(key, None)

    def _sweep(self) -> None:
        now = time.monotonic()
        for key in [key for key, expiry in self._expiries.items() if expiry <= now]:
            self._drop(key)
        self._sweep_at = 1024 + 2 * len(self._expiries)

"""What each key-value request means, once for every engine."""

from typing import Any, Protocol

from ipc import codec, requests
from ipc.large import Value, reference_in
from worker_runtime.arithmetic import add, equal
from worker_runtime.errors import Unavailable

_LARGEST_DECODED = 4096  # decoding holds the GIL, and so the loop, on whichever thread


class Table(Protocol):
    """One that cannot hold a large value is never given one."""

    def read(self, key: str) -> Value | None: ...
    def has(self, key: str) -> bool: ...
    def write(self, key: str, value: Any, ttl: float | None) -> None: ...
    def remove(self, key: str) -> bool: ...

    def page(self, prefix: str, cursor: str | None) -> requests.Page:
        """A bounded amount of work, however many keys there are, and however few match."""

    def swap(self, key: str, old: Any, value: Any, ttl: float | None, keep_ttl: bool) -> bool:
        """Write, unless someone else has changed the key since `old` was read."""


def apply(table: Table, request: requests.SpaceRequest) -> object:
    if type(request) is requests.Get:  # quicker than a case
        return table.read(request.key)
    if type(request) is requests.Put:
        table.write(request.key, request.value, request.ttl)
        return None
    match request:
        case requests.Increment():
            return _increment(table, request)
        case requests.CompareAndSet():
            return _compare_and_set(table, request)
        case requests.Delete():
            return table.remove(request.key)
        case requests.Exists():
            return table.has(request.key)
        case requests.Keys():
            return table.page(request.key, request.cursor)
    raise TypeError(request)


def _increment(table: Table, request: requests.Increment) -> bytes:
    _, key, by = request
    while True:
        old = table.read(key)
        if len(by) + len(old or b"") > _LARGEST_DECODED or reference_in(old):
            raise Unavailable(requests.TOO_LARGE_TO_DECODE)
        if table.swap(key, old, new := add(key, old, by), None, True):
            return new


def _compare_and_set(table: Table, request: requests.CompareAndSet) -> bool:
    while _matches(old := table.read(request.key), request.expected):
        if table.swap(request.key, old, request.value, request.ttl, request.keep_ttl):
            return True
    return False


def _matches(old: Value | None, expected: Value | None) -> bool:
    if old and expected and old != expected:
        is_small = len(old) + len(expected) <= _LARGEST_DECODED
        if not (is_small and codec.is_plain(old) and codec.is_plain(expected)):
            raise Unavailable(requests.TOO_LARGE_TO_DECODE)
    return equal(old, expected)

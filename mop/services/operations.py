"""What each key-value request means, once for every engine."""

from decimal import Decimal
from typing import Protocol

from ipc import requests
from worker_runtime.errors import Invalid
from worker_runtime.values import decode, encode

_NUMBERS = (int, float, Decimal)


class Table(Protocol):
    def read(self, key: str) -> bytes | None: ...
    def write(self, key: str, value: bytes, ttl: float | None) -> None: ...
    def remove(self, key: str) -> bool: ...
    def names(self, prefix: str) -> list[str]: ...

    def swap(self, key: str, old: bytes | None, value: bytes, ttl: float | None, keep_ttl: bool) -> bool:
        """Write, unless someone else has changed the key since `old` was read."""


def apply(table: Table, request: requests.SpaceRequest) -> object:
    match request:
        case requests.Increment():
            return _increment(table, request)
        case requests.Get():
            return table.read(request.key)
        case requests.Put():
            table.write(request.key, request.value, request.ttl)
            return None
        case requests.CompareAndSet():
            return _compare_and_set(table, request)
        case requests.Delete():
            return table.remove(request.key)
        case requests.Exists():
            return table.read(request.key) is not None
        case requests.Keys():
            return sorted(table.names(request.key))


def _increment(table: Table, request: requests.Increment) -> bytes:
    by = decode(request.by)
    while True:
        old = table.read(request.key)
        present = 0 if old is None else decode(old)
        try:
            if type(present) not in _NUMBERS or type(by) not in _NUMBERS:
                raise TypeError
            new = encode(present + by)
        except (TypeError, ArithmeticError):
            kinds = f"{type(by).__name__} to the {type(present).__name__}"
            raise Invalid(f"cannot add {kinds} under {request.key!r}") from None
        if table.swap(request.key, old, new, None, keep_ttl=True):
            return new


def _compare_and_set(table: Table, request: requests.CompareAndSet) -> bool:
    while _equal(old := table.read(request.key), request.expected):
        if table.swap(request.key, old, request.value, request.ttl, keep_ttl=False):
            return True
    return False


def _equal(one: bytes | None, other: bytes | None) -> bool:
    """Equal dicts and sets may be encoded in different orders."""
    if one == other or one is None or other is None:
        return one == other
    try:
        return bool(decode(one) == decode(other))
    except ArithmeticError:  # a signalling NaN
        return False

"""Arguments that hold many items."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from worker_runtime.errors import Invalid

_Item = TypeVar("_Item")


def each_of(name: str, items: Iterable[_Item]) -> Iterator[_Item]:
    """Python would go through text, bytes or a dict too, but one that is passed is surely meant whole."""
    kind = type(items).__name__
    if isinstance(items, str | bytes | bytearray | memoryview | Mapping):
        raise Invalid(f"{name} must be a list or another iterable, not {kind}; put a single one in a list")
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise Invalid(f"{name} must be a list or another plain iterable, not {kind}")
    return iter(items)

"""The types that msgpack lacks, as its extension types and back."""

import contextlib
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial
from importlib import import_module
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgpack

_BIG_INT, _DECIMAL, _UUID, _DATE, _DATETIME, _TIMEDELTA, TUPLE, SET = range(1, 9)
BUFFER, BYTES, ARRAY, SCALAR, FRAME = range(9, 14)  # only in format 2
# A tuple or set is a list that starts with a marker. Nesting extensions would let bad bytes recurse in C.
MARKS = {TUPLE: "tuple", SET: "set", BYTES: "bytes", ARRAY: "array", SCALAR: "scalar", FRAME: "frame"}
MARKERS = {code: msgpack.ExtType(code, b"") for code in MARKS}
_TUPLE_MARKER = MARKERS[TUPLE]
_extension = partial(tuple.__new__, msgpack.ExtType)  # its own checks take longer than packing it

# Scripts replace these two, to send each zone to a process that can read no zone file.
note_zone: Callable[[str], object] = lambda key: None  # noqa: E731
find_zone: Callable[[str], ZoneInfo] = ZoneInfo


class Marked(tuple[Any, ...]):
    """A marker and what follows it. Unlike a list, it can be in a set or be a key."""

    __slots__ = ()


def write(value: Any) -> Any:
    """The packer's hook."""
    kind = type(value)
    if kind is tuple:
        return [_TUPLE_MARKER, *value]
    if kind is set:
        return [MARKERS[SET], *value]
    if kind is Marked:
        return list(value)
    code, to_bytes = WRITERS[kind]
    return _extension((code, to_bytes(value)))


def _write_datetime(value: datetime) -> bytes:
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    if zone:
        note_zone(zone)
    return f"{value.isoformat()} {value.fold} {zone or ''}".encode()


def _read_datetime(data: bytes) -> datetime:
    text, fold, zone = data.decode().split(" ")
    value = datetime.fromisoformat(text)
    if zone:
        with contextlib.suppress(KeyError, OSError, ImportError):  # this host may not know the zone
            return value.replace(tzinfo=find_zone(zone), fold=int(fold))
    return value if fold == "0" else value.replace(fold=int(fold))


WRITERS: dict[type, tuple[int, Callable[[Any], bytes]]] = {
    int: (_BIG_INT, lambda value: value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)),
    Decimal: (_DECIMAL, lambda value: str(value).encode()),
    UUID: (_UUID, lambda value: value.bytes),
    date: (_DATE, lambda value: value.isoformat().encode()),
    datetime: (_DATETIME, _write_datetime),
    timedelta: (_TIMEDELTA, lambda value: b"%d %d %d" % (value.days, value.seconds, value.microseconds)),
}
_READERS: dict[int, Callable[[bytes], Any]] = {
    _BIG_INT: lambda data: int.from_bytes(data, "big", signed=True),
    _DECIMAL: lambda data: Decimal(data.decode()),
    _UUID: lambda data: UUID(bytes=data),
    _DATE: lambda data: date.fromisoformat(data.decode()),
    _DATETIME: _read_datetime,
    _TIMEDELTA: lambda data: timedelta(*map(int, data.split())),
}


class _Marker:
    """At the head of a list, it says what the rest of the list makes."""

    def __init__(self, make: Callable[[list[Any]], Any]) -> None:
        self.make = make


def _build_with(module: str, function: str) -> _Marker:
    return _Marker(lambda fields: getattr(import_module(module), function)(*fields))


_COLLECTIONS = {TUPLE: _Marker(tuple), SET: _Marker(set)}
BUILDERS = _COLLECTIONS | {
    BYTES: _Marker(lambda fields: memoryview(fields[0]).tobytes()),
    ARRAY: _build_with("ipc.arrays", "read_array"),
    SCALAR: _build_with("ipc.arrays", "read_scalar"),
    FRAME: _build_with("ipc.frames", "read"),
}
OUTLINES = BUILDERS | {
    ARRAY: _Marker(lambda fields: f"(an array of shape {tuple(fields[1])})"),
    SCALAR: _Marker(lambda fields: fields[2]),
    FRAME: _Marker(lambda fields: f"(a {fields[0]} of shape {tuple(fields[1])})"),
}


def read(code: int, data: bytes) -> Any:
    return _COLLECTIONS.get(code) or _READERS[code](data)


def read_unmarked(code: int, data: memoryview) -> Any:
    """Raises KeyError for a marker."""
    return _READERS[code](data.tobytes())


def read_with_buffers(markers: dict[int, _Marker], buffers: list[memoryview], code: int, data: bytes) -> Any:
    if code == BUFFER:
        return buffers[int.from_bytes(data)]
    return markers.get(code) or _READERS[code](data)


def read_list(items: list[Any]) -> Any:
    if items and type(items[0]) is _Marker:
        return items.pop(0).make(items)
    return items

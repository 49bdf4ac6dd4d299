"""An encoded value as a short text for people, with its secrets masked.

It reads only what it shows, and steps over a bounded amount besides, so its cost is the same for any value.
"""

import json
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgpack

from ipc import codec
from ipc.large import MIB
from mop.logs import secret_names
from mop.logs.secrets import MASK, Secrets
from worker_runtime.units import format_count

MOST_BYTES_READ = 4 * MIB
_MOST_VALUES, _MOST_ITEMS, _MOST_KEYS, _DEEPEST = 300, 20, 50, 8
_LONGEST_TEXT, _LONGEST_SECRET, _WIDEST_LINE = 500, 2048, 72
_LONGEST_SCALAR, _SHORT_ONES_IN_A_LINE = 512, 10

_LIST, _DICT, _TEXT, _BYTES = "list", "dict", "text", "bytes"
# msgpack's first bytes: those that hold a length themselves, and those that say how wide it is.
_SHORT = {0x80 + n: (_DICT, n) for n in range(16)} | {0x90 + n: (_LIST, n) for n in range(16)}
_SHORT |= {0xA0 + n: (_TEXT, n) for n in range(32)}
_LONG = {0xC4: (_BYTES, 1), 0xC5: (_BYTES, 2), 0xC6: (_BYTES, 4), 0xD9: (_TEXT, 1), 0xDA: (_TEXT, 2)}
_LONG |= {0xDB: (_TEXT, 4), 0xDC: (_LIST, 2), 0xDD: (_LIST, 4), 0xDE: (_DICT, 2), 0xDF: (_DICT, 4)}
_UNREADABLE = (ValueError, LookupError, TypeError, struct.error, msgpack.UnpackException)


def outline(head: bytes, mask: Callable[[str], str]) -> str:
    """`head` is the value, or its beginning."""
    try:
        packed, buffer_sizes = codec.opening(memoryview(head))
        return _Reader(packed, buffer_sizes, mask).value(0)
    except _UNREADABLE:
        return "(a value that cannot be read)"


class _Reader:
    def __init__(self, packed: memoryview, buffer_sizes: Callable[[int], int], mask: Callable[[str], str]):
        self._packed, self._size_of_buffer, self._mask = packed, buffer_sizes, mask
        self._at, self._values_left, self._bytes_left = 0, _MOST_VALUES, MOST_BYTES_READ

    def value(self, depth: int) -> str:
        self._values_left -= 1
        start = self._at
        kind, length = self._header()
        if kind in (_TEXT, _BYTES):
            self._at += length
            return self._text(self._at - length, length) if kind == _TEXT else _bytes(length)
        if kind == _DICT:
            return self._items("{}", start, length, _MOST_KEYS, self._entry, depth)
        if kind != _LIST:
            return self._scalar()
        marker = self._next()[0] if length and self._packed[self._at] == 0xC7 else None
        if isinstance(marker, msgpack.ExtType) and marker.code in codec.MARKS:
            self._take()
            if (name := codec.MARKS[marker.code]) not in ("tuple", "set"):
                return self._marked(name, length - 1, depth)
            length -= 1
        return self._items("[]", start, length, _MOST_ITEMS, self.value, depth)

    def _items(
        self, brackets: str, start: int, count: int, most: int, read: Callable[[int], str], depth: int
    ) -> str:
        shown: list[str] = []
        most = min(count, most) if depth < _DEEPEST else 0
        while len(shown) < most and self._values_left > 0 and self._at < len(self._packed):
            try:
                shown.append(read(depth + 1))
            except (msgpack.OutOfData, IndexError):  # the head ends within it
                self._at = len(self._packed)
        if more := count - len(shown):
            shown.append(f"… {more:,} more" if shown else f"… {format_count(more, 'item')}")
            self._step_over(start)
        if len(line := ", ".join(shown)) + 2 * depth <= _WIDEST_LINE and "\n" not in line:
            return brackets[0] + line + brackets[1]
        if all(len(one) <= _WIDEST_LINE // _SHORT_ONES_IN_A_LINE for one in shown[:-1]):
            starts = range(0, len(shown), _SHORT_ONES_IN_A_LINE)
            shown = [", ".join(shown[at : at + _SHORT_ONES_IN_A_LINE]) for at in starts]
        return brackets[0] + ("\n" + ",\n".join(shown)).replace("\n", "\n  ") + "\n" + brackets[1]

    def _entry(self, depth: int) -> str:
        self._values_left += 1  # a key goes with its value
        key, value = self.value(depth), self.value(depth)
        tells_nothing = value in ("null", "true", "false", '""') or (value.isdigit() and len(value) < 4)
        is_secret = secret_names.is_secret(key.strip('"'), value.strip('"')) and not tells_nothing
        return f"{key}: {json.dumps(MASK) if is_secret else value}"

    def _text(self, start: int, length: int) -> str:
        read = self._packed[start : start + min(length, 4 * _LONGEST_TEXT + 2 * _LONGEST_SECRET)]
        (own := Secrets()).learn(text := str(read, "utf-8", "replace"))  # as in "host=db password=..."
        text = own.mask(self._mask(text))
        if len(read) < length:
            text = text[:-_LONGEST_SECRET]  # it may end with half a secret
        shown = json.dumps(text[:_LONGEST_TEXT], ensure_ascii=False)
        is_whole = len(read) == length and len(text) <= _LONGEST_TEXT
        return shown if is_whole else f'{shown[:-1]}…" ({length:,} bytes)'

    def _scalar(self) -> str:
        value, size = self._next()
        if size > _LONGEST_SCALAR:
            text = f"(a number of {size:,} bytes)"
        elif isinstance(value, msgpack.ExtType):
            text = str(codec.decode(codec.FORMAT + self._packed[self._at : self._at + size]))
        else:
            text = json.dumps(value)
        self._at += size
        return self._mask(text)

    def _marked(self, name: str, count: int, depth: int) -> str:
        """What the codec writes as a list of fields."""
        start = self._at
        if name == "scalar":
            self._take(), self._take()
            return self.value(depth)
        if name == "bytes":
            return _bytes(self._size_of_buffer(int.from_bytes(self._take().data)))
        kind, shape = self._take(), tuple(self._take())
        self._at = start
        for _ in range(count):
            self._step_over(self._at)
        return (
            f"(a {kind} of shape {shape})"
            if name == "frame"
            else f"(an array of {_dtype(kind)}, shape {shape})"
        )

    def _header(self) -> tuple[str, int]:
        """Steps over it, if the next value has one."""
        if (first := self._packed[self._at]) in _SHORT:
            self._at += 1
            return _SHORT[first]
        kind, width = _LONG.get(first, ("", -1))
        self._at += 1 + width
        return kind, int.from_bytes(self._packed[self._at - width : self._at])

    def _unpacker(self, start: int) -> msgpack.Unpacker:
        window = _Window(self._packed[start : start + max(0, self._bytes_left)])
        return msgpack.Unpacker(window, read_size=4096, strict_map_key=False)

    def _next(self) -> tuple[Any, int]:
        """A value that is no large container, and its size."""
        unpacker = self._unpacker(self._at)
        return unpacker.unpack(), unpacker.tell()

    def _take(self) -> Any:
        value, size = self._next()
        self._at += size
        return value

    def _step_over(self, start: int) -> None:
        """The value that begins there. If that would cost too much, all the rest is left out."""
        unpacker, self._at = self._unpacker(start), len(self._packed)
        with suppress(msgpack.OutOfData):
            unpacker.skip()
            self._at = start + unpacker.tell()
        self._bytes_left -= self._at - start


class _Window:
    """A file for msgpack to read, which copies only what is read."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def read(self, size: int) -> bytes:
        read, self._data = self._data[:size], self._data[size:]
        return bytes(read)


def _bytes(size: int) -> str:
    return f"({format_count(size, 'byte')})"


def _dtype(descr: object) -> str:
    names = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
    if not isinstance(descr, str):
        return "records"
    if descr[1] in names:
        return f"{names[descr[1]]}{8 * int(descr[2:])}"
    return "bool" if descr[1] == "b" else descr[1:]

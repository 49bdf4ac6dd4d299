"""Users' values as bytes and back.

These bytes are stored and shared between instances, so the first one is the format's version. Format 2 is for
a value with an array, a frame or large bytes, which follow the rest as buffers that can be used in place.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgpack

from ipc import extensions, lowering
from ipc.extensions import MARKS as MARKS
from ipc.large import SMALL, Hold, Large, Limit, Value
from ipc.lowering import NATIVE
from ipc.lowering import CodecError as CodecError

FORMAT, FORMAT_WITH_BUFFERS = b"\x01", b"\x02"
ALIGNMENT = 64
_WORTH_A_VIEW, _WORTH_MSGSPEC = 4096, 20_000  # bytes, and items

_INT64, _INT64_HEAD = struct.Struct("!2sq"), FORMAT + b"\xd3"  # msgpack's own form, written directly
_FLOAT, _FLOAT_HEAD = struct.Struct("!2sd"), FORMAT + b"\xcb"
_INT64_SIZE = _INT64.size
_PREFIX, _LENGTH = struct.Struct("!cII"), struct.Struct("!Q")
"""Format 2 begins with its version, the number of its buffers and the length of its msgpack."""


def encode(value: object, limit: Limit = SMALL) -> bytes:
    return encode_large(value, limit, b"".join)  # type: ignore[return-value]


def encode_large(value: object, limit: Limit, hold: Hold) -> Value:
    if type(value) is int and -(2**63) <= value < 2**63:  # counters are the hottest path
        return _INT64.pack(_INT64_HEAD, value)
    if type(value) is float:
        return _FLOAT.pack(_FLOAT_HEAD, value)
    data, buffers = (_pack(value), None) if _is_flat(value) else _lower_and_pack(value, limit)
    if buffers is None and len(data) < limit.inline and len(data) < limit.most:
        return FORMAT + data
    parts = [FORMAT, data] if buffers is None else with_buffers(data, buffers)
    size = sum(map(len, parts))
    lowering.check_size(
        size, limit, lowering.HEADER_BYTES if buffers is None else lowering.HEADER_BYTES_WITH_BUFFERS
    )
    return hold(parts) if size > limit.inline else b"".join(parts)


def _lower_and_pack(value: object, limit: Limit) -> tuple[bytes | memoryview, list[Any] | None]:
    lowerer = lowering.Lowering(limit)
    if not lowerer.are_packable([value], 0):
        return _pack(lowerer.lower(value, 0)), lowerer.buffers
    # A script's process, which can import nothing, sends only small values.
    if lowerer.items_seen >= _WORTH_MSGSPEC and not lowerer.needs_hook and limit is not SMALL:
        import msgspec

        with contextlib.suppress(OverflowError, UnicodeEncodeError):  # a long integer, or a lone surrogate
            return msgspec.msgpack.encode(value), None  # the same bytes, in under half of the time
    return _pack(value), None


def _pack(lowered: object, unicode_errors: str | None = None) -> memoryview:
    packer = msgpack.Packer(
        default=extensions.write,
        strict_types=True,
        autoreset=False,
        buf_size=256,
        unicode_errors=unicode_errors,
    )
    try:
        packer.pack(lowered)
    except UnicodeEncodeError:  # with any handler, all text takes twice as long
        return _pack(lowered, "surrogatepass")
    packed: memoryview = packer.getbuffer()
    return packed


def encode_with(fields: dict[str, Any], key: str, encoded: bytes) -> bytes:
    """A dict that has, last, a value that is encoded already."""
    before = encode({**fields, key: None})[:-1]
    if encoded[:1] != FORMAT_WITH_BUFFERS:
        return before + encoded[1:]
    data, buffers = split(memoryview(encoded))
    return b"".join(with_buffers(before[1:] + data, buffers))


def decode(data: Value | memoryview, *, in_outline: bool = False) -> Any:
    """`in_outline`, text stands for each array and frame, and no library is needed."""
    if type(data) is bytes:
        if len(data) == _INT64_SIZE:
            head, number = _INT64.unpack(data)
            if head == _INT64_HEAD:
                return number
            if head == _FLOAT_HEAD:
                return _FLOAT.unpack(data)[1]
        elif len(data) > _WORTH_A_VIEW:
            data = memoryview(data)
    elif isinstance(data, Large):
        data = _view(data)
        if data[:1] == FORMAT:
            with contextlib.suppress(Exception):  # what follows reads all the rest, or says what is wrong
                return _decode_unmarked(data[1:])
    read_extension: Callable[[int, bytes], Any] = extensions.read
    try:
        if data[:1] == FORMAT:
            packed = data[1:]
        elif data[:1] == FORMAT_WITH_BUFFERS:
            packed, buffers = split(memoryview(data))
            read_extension = partial(
                extensions.read_with_buffers,
                extensions.OUTLINES if in_outline else extensions.BUILDERS,
                buffers,
            )
        else:
            raise CodecError("the value was not written by this version of MOP or an earlier one")
        return msgpack.unpackb(
            packed,
            ext_hook=read_extension,
            list_hook=extensions.read_list,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except CodecError:
        raise
    except ImportError as error:
        raise CodecError(f"the value holds an array or a frame that cannot be read here: {error}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, OSError, struct.error) as error:
        raise CodecError(f"the value is damaged ({type(error).__name__})") from None


def _decode_unmarked(packed: memoryview) -> Any:
    """msgspec makes dicts in two thirds of the time, but has no hook for lists or lone surrogates."""
    import msgspec

    return msgspec.msgpack.decode(packed, ext_hook=extensions.read_unmarked)


def is_plain(data: Value) -> bool:
    """It is inline, and needs no library to be decoded."""
    return isinstance(data, bytes) and data[:1] == FORMAT


def buffer_spans(data: memoryview) -> Iterator[tuple[int, int]]:
    """Where each buffer begins and ends."""
    if data[:1] == FORMAT_WITH_BUFFERS:
        _, count, length = _PREFIX.unpack_from(data)
        table_ends = _PREFIX.size + count * _LENGTH.size
        end = table_ends + length
        for (size,) in _LENGTH.iter_unpack(data[_PREFIX.size : table_ends]):
            start = end + -end % ALIGNMENT
            yield start, (end := start + size)


def opening(head: memoryview) -> tuple[memoryview, Callable[[int], int]]:
    """Of a value's beginning: as much of its msgpack as that has, and each buffer's size by its number."""
    if head[:1] not in (FORMAT, FORMAT_WITH_BUFFERS):
        raise CodecError("the value was not written by this version of MOP or an earlier one")
    packed = head[1:]
    if head[:1] == FORMAT_WITH_BUFFERS:
        _, count, length = _PREFIX.unpack_from(head)
        packed = head[_PREFIX.size + count * _LENGTH.size :][:length]
    return packed, lambda number: _LENGTH.unpack_from(head, _PREFIX.size + number * _LENGTH.size)[0]


def is_pair(data: bytes) -> bool:
    return _without_buffers(data).startswith(encode((None, None))[:-2])


def first_of_pair(data: bytes, most_bytes: int) -> bytes | None:
    """Still encoded, or None if it is longer than that. The second is not read."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(head := _without_buffers(data)[len(encode((None, None))) - 2 : most_bytes])
    try:
        unpacker.skip()
    except (ValueError, msgpack.OutOfData):
        return None
    return FORMAT + head[: unpacker.tell()]


def _is_flat(value: Any) -> bool:
    if type(value) is not dict:
        return type(value) in NATIVE
    return not value or (NATIVE.issuperset(map(type, value.values())) and NATIVE.issuperset(map(type, value)))


def _view(large: Large) -> memoryview:
    try:
        return large.view()
    except OSError as error:
        raise CodecError(f"a large value cannot be mapped into this process: {error}") from None


def with_buffers(data: bytes | memoryview, buffers: list[Any]) -> list[Any]:
    table = b"".join(_LENGTH.pack(len(buffer)) for buffer in buffers)
    parts = [_PREFIX.pack(FORMAT_WITH_BUFFERS, len(buffers), len(data)), table, data]
    end = sum(map(len, parts))
    for buffer in buffers:
        parts += [bytes(-end % ALIGNMENT), buffer]
        end += -end % ALIGNMENT + len(buffer)
    return parts


def split(data: memoryview) -> tuple[memoryview, list[memoryview]]:
    _, count, length = _PREFIX.unpack_from(data)
    spans, start = list(buffer_spans(data)), _PREFIX.size + count * _LENGTH.size
    if (spans[-1][1] if spans else start + length) != len(data):
        raise ValueError
    return data[start : start + length], [data[start:end] for start, end in spans]


def _without_buffers(data: bytes) -> bytes:
    return FORMAT + split(memoryview(data))[0] if data[:1] == FORMAT_WITH_BUFFERS else data

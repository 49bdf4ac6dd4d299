"""Takes encoded lists and dicts apart, and puts them together, with none of the libraries that they need."""

import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack

from ipc import codec
from ipc.codec import FORMAT, FORMAT_WITH_BUFFERS, CodecError
from ipc.extensions import BUFFER

Data = bytes | memoryview

_READ_AT_ONCE = 64 * 1024
_SHORT_LIST = 9  # the high bits of its first byte
_TUPLE = codec.encode(())[2:]


class _Window:
    """Bytes as a file, so that msgpack reads a large value without a copy of it all."""

    def __init__(self, before: bytes, data: memoryview) -> None:
        self._before, self._data = before, data

    def read(self, size: int) -> bytes:
        before, self._before = self._before, b""
        found, self._data = self._data[: size - len(before)], self._data[size - len(before) :]
        return before + found


def _reader(data: memoryview, before: bytes = b"") -> Any:
    return msgpack.Unpacker(_Window(before, data), read_size=_READ_AT_ONCE, max_buffer_size=0)


class Encoded:
    """One value within another. Its methods raise CodecError for a value of the wrong kind."""

    def __init__(self, data: Data) -> None:
        view = memoryview(data)
        if view[:1] not in (FORMAT, FORMAT_WITH_BUFFERS):
            raise CodecError("the value was not written by this version of MOP or an earlier one")
        self._has_buffers = view[:1] == FORMAT_WITH_BUFFERS
        self._packed, self._buffers = codec.split(view) if self._has_buffers else (view[1:], [])
        self._start, self._end = 0, len(self._packed)

    def enter(self, key: str) -> bool:
        """From a dict to the value of its key, if it has that."""
        reader, wanted = _reader(self._packed), codec.encode(key)[1:]
        try:
            for _ in range(reader.read_map_header()):
                begins = reader.tell()
                reader.skip()
                ends = reader.tell()
                reader.skip()
                if self._packed[begins:ends] == wanted:
                    self._start, self._end = ends, reader.tell()
                    return True
        except (ValueError, msgpack.OutOfData):
            raise CodecError(f"it is {self.kind()}, not a dict") from None
        return False

    def kind(self) -> str:
        found = self.in_outline()
        is_written_as_a_list = self._packed[self._start] >> 4 == _SHORT_LIST
        if is_written_as_a_list and isinstance(found, str) and found.startswith("(a"):  # an array or a frame
            return found[1:-1]
        return "None" if found is None else f"of type {type(found).__name__}"

    def in_outline(self) -> Any:
        return codec.decode(self._whole(self._packed[self._start : self._end]), in_outline=True)

    def length(self) -> int:
        return self._list()[0]

    def items(self, first: int) -> Iterator[bytes]:
        """Those of a list or tuple, from that place on."""
        length, begins = self._list()
        # Those before it are passed as one list, in one call.
        reader = _reader(self._packed[begins:], header := msgpack.Packer().pack_array_header(first))
        reader.skip()
        packed, shift, skip, tell = self._packed, begins - len(header), reader.skip, reader.tell
        begins = shift + tell()
        for _ in range(length - first):
            skip()
            yield self._whole(packed[begins : (begins := shift + tell())])

    def replaced(self, value: bytes) -> bytes:
        """The outer value, with another in this one's place."""
        before, after = self._packed[: self._start], self._packed[self._end :]
        if not self._has_buffers and value[:1] == FORMAT:
            return b"".join([FORMAT, before, memoryview(value)[1:], after])
        buffers = list(self._buffers)
        return _with_only_its_own(b"".join([before, _among(buffers, value), after]), buffers)

    def _list(self) -> tuple[int, int]:
        """Its length, and where its items begin."""
        try:
            length = (reader := _reader(self._packed[self._start :])).read_array_header()
        except (ValueError, msgpack.OutOfData):
            raise CodecError(f"it is {self.kind()}, not a list") from None
        begins = self._start + reader.tell()
        head = self._packed[begins : begins + len(_TUPLE)]
        if length and head == _TUPLE:
            return length - 1, begins + len(_TUPLE)
        if length and head[:2] == _TUPLE[:2]:  # another marker, as of a set or an array
            raise CodecError(f"it is {self.kind()}, not a list")
        return length, begins

    def _whole(self, packed: memoryview) -> bytes:
        return _with_only_its_own(packed, self._buffers) if self._has_buffers else FORMAT + packed


def list_of(values: Sequence[bytes], length: int | None = None) -> bytes:
    """It needs the `length` if some of the values are stretches."""
    return _joined(msgpack.Packer().pack_array_header(len(values) if length is None else length), values)


def as_a_stretch(values: list[bytes]) -> list[bytes]:
    """Neighbours in a list as one object if they can be, which is of use only to `list_of`."""
    return [_joined(b"", values)] if all(value[:1] == FORMAT for value in values) else values


def dict_of(keys: Sequence[str], values: Sequence[bytes]) -> bytes:
    pairs = zip(map(codec.encode, keys), values, strict=True)
    return _joined(msgpack.Packer().pack_map_header(len(keys)), list(itertools.chain.from_iterable(pairs)))


def _joined(header: bytes, values: Sequence[bytes]) -> bytes:
    buffers: list[memoryview] = []
    packed, is_plain = io.BytesIO(), True  # which gives up its bytes without a copy
    packed.write(FORMAT + header)
    for value in values:
        is_plain &= value[:1] == FORMAT
        packed.write(_among(buffers, value))
    return packed.getvalue() if is_plain else b"".join(codec.with_buffers(packed.getvalue()[1:], buffers))


def _among(buffers: list[memoryview], value: bytes) -> bytes:
    """Its msgpack, with its buffers added to those of others."""
    if value[:1] == FORMAT:
        return value[1:]
    return _renumbered(*codec.split(memoryview(value)), buffers)[0]


def _with_only_its_own(packed: Data, buffers: list[memoryview]) -> bytes:
    own: list[memoryview] = []
    packed, needs_them = _renumbered(packed, buffers, own)
    return b"".join(codec.with_buffers(packed, own)) if needs_them else FORMAT + packed


def _renumbered(packed: Data, buffers: list[memoryview], into: list[memoryview]) -> tuple[bytes, bool]:
    """Also whether anything in it needs the format with buffers."""
    needs_them = False

    def move(code: int, data: bytes) -> Any:
        nonlocal needs_them
        needs_them |= code >= BUFFER
        if code == BUFFER:
            into.append(buffers[int.from_bytes(data)])
            data = (len(into) - 1).to_bytes(4)
        return msgpack.ExtType(code, data)

    # As tuples, since a numpy scalar is written as a list and may be a dict's key.
    tree = msgpack.unpackb(
        packed, ext_hook=move, use_list=False, strict_map_key=False, unicode_errors="surrogatepass"
    )
    return msgpack.packb(tree, unicode_errors="surrogatepass"), needs_them

"""Messages as bytes. A message is a NamedTuple of plain data, and travels as its name and its fields."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgpack

from ipc.large import Large

Message = tuple[Any, ...]
_Kind = TypeVar("_Kind", bound=type)
_MAKERS: dict[str, Callable[..., Message]] = {}


def message(kind: _Kind) -> _Kind:
    """Register a NamedTuple. One that holds others has `from_wire`, since they arrive as lists."""
    if kind.__name__ in _MAKERS:
        raise TypeError(f"two messages are named {kind.__name__}")
    _MAKERS[kind.__name__] = getattr(kind, "from_wire", kind)
    return kind


def pack_plain(data: object) -> bytes:
    packed: bytes = msgpack.packb(data, unicode_errors="surrogatepass", buf_size=1024)
    return packed


class Laden(bytes):
    """A message with large values, which travel beside it."""

    attached: list[Large]


class RenewedPacker:
    """Quicker than `pack_plain`, for one thread at a time.

    A packer keeps its largest buffer, so this takes a new one after more than `most_kept` bytes.
    """

    def __init__(self, most_kept: int) -> None:
        self._most_kept = most_kept
        self._attached: list[Large] = []
        self._pack = self._packer()

    def pack(self, data: object) -> bytes:
        try:
            packed = self._pack(data)
        except UnicodeEncodeError:  # with a handler, all text would take longer
            self._attached.clear()
            packed = self._packer("surrogatepass")(data)
        if len(packed) > self._most_kept:
            self._pack = self._packer()
        if self._attached:
            packed = Laden(packed)
            packed.attached = self._attached.copy()
            self._attached.clear()
        return packed

    def _packer(self, unicode_errors: str | None = None) -> Callable[[object], bytes]:
        default = partial(_attach, self._attached)
        return msgpack.Packer(unicode_errors=unicode_errors, buf_size=1024, default=default).pack  # type: ignore[no-any-return]


def _attach(attached: list[Large], value: object) -> object:
    if not isinstance(value, Large):
        attached.clear()
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    attached.append(value)
    return msgpack.ExtType(0, value.stored_as)


def unpack_plain(data: bytes) -> Any:
    if type(data) is not Laden:
        return msgpack.unpackb(data, unicode_errors="surrogatepass")
    attached = data.attached[::-1]

    def take(code: int, stored_as: bytes) -> Large:
        attached[-1].stored_as = stored_as
        return attached.pop()

    return msgpack.unpackb(data, unicode_errors="surrogatepass", ext_hook=take)


def pack(item: Message) -> bytes:
    return pack_plain((type(item).__name__, item))


def make(name: str, fields: list[Any]) -> Any:
    return _MAKERS[name](*fields)


def unpack(data: bytes) -> Any:
    name, fields = unpack_plain(data)
    return _MAKERS[name](*fields)

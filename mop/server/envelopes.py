"""Reads a request from its bytes, and checks its shape."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec

from ipc.wire import unpack_plain

_AS_THEY_ARE = (bytes,)
_open = msgspec.msgpack.Decoder(tuple[int, int | None, str, msgspec.Raw]).decode


class _Shape:
    """Most kinds are never asked for, so the means to read one are made on first use."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    @cached_property
    def decode(self) -> Callable[[msgspec.Raw], Any]:
        return msgspec.msgpack.Decoder(self._kind).decode

    @cached_property
    def envelope(self) -> type:
        parts = [("id", int), ("incarnation", int | None), ("name", str), ("request", self._kind)]
        return msgspec.defstruct("Envelope", parts, array_like=True)


class Unreadable(Exception):
    def __init__(self, id: Any, cause: Exception) -> None:
        super().__init__(f"MOP cannot read this request ({type(cause).__name__}: {str(cause)[:200]})")
        self.id = id


class Envelopes:
    def __init__(self) -> None:
        self._shapes: dict[str, _Shape] = {}

    def expect(self, kind: type) -> None:
        self._shapes[kind.__name__] = _Shape(kind)

    def read(self, data: bytes) -> tuple[int, int | None, Any]:
        """Its id, the process whose call it holds up, and the request."""
        if type(data) is bytes:
            try:
                id, incarnation, name, fields = _open(data)
                return id, incarnation, self._shapes[name].decode(fields)
            except (ValueError, LookupError, RecursionError, msgspec.MsgspecError):
                pass
        return self._read_in_two_passes(data)

    def _read_in_two_passes(self, data: bytes) -> tuple[int, int | None, Any]:
        """It is slower, but takes large values and lone surrogates, and finds the id of a bad request."""
        parts = None
        try:
            parts = unpack_plain(data)
            envelope: Any = msgspec.convert(
                parts, self._shapes[parts[2]].envelope, builtin_types=_AS_THEY_ARE
            )
        except (ValueError, TypeError, LookupError) as error:
            raise Unreadable(parts[0] if isinstance(parts, list) and parts else None, error) from None
        return envelope.id, envelope.incarnation, envelope.request

"""An encoded value is bytes or, if it is large, memory that processes pass on without copying it."""

import struct
from abc import ABC
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

MIB = 1024 * 1024


class Limit(NamedTuple):
    """Of the values that go to one kind of place."""

    most: int
    text: str
    inline: int
    """Up to this size, a value travels inside its message."""
    bytes_in_place: int
    """Longer `bytes` are set aside as a buffer, in format 2."""


SMALL = Limit(8 * MIB, "8 MiB", 8 * MIB + 6, 8 * MIB + 6)  # with its headers
DURABLE = SMALL._replace(most=256 * MIB, text="256 MiB")
IN_MEMORY = Limit(2048 * MIB, "2 GiB", MIB, MIB)
IN_A_CALL = IN_MEMORY._replace(inline=128 * 1024)
"""A message that outgrows a socket's buffer is slower than a file. `shared` would keep each file open."""


class Large:
    descriptor: int
    stored_as = b""
    """What stands for it in the state folder, if it was read from there."""
    is_for_one_message = False
    """Its sender lets go once it is sent, so that the time to free it is not the caller's."""
    written = 0
    """By this process, to one that is a tray."""

    def __len__(self) -> int:
        raise NotImplementedError

    def view(self) -> memoryview:
        """Where it is writable, a page is copied when it is first changed, so nobody else sees the change."""
        raise NotImplementedError


if TYPE_CHECKING:
    Value = bytes | Large
else:

    class Value(ABC):  # noqa: B024
        """msgspec checks a request's fields by `isinstance`, and takes no union with a class of ours."""

    Value.register(bytes)
    Value.register(Large)

Hold = Callable[[Iterable[Any]], Value]
"""Makes one value of the parts of a large one."""


def inline_size(value: Value) -> int:
    return len(value) if isinstance(value, bytes) else 0


_REFERENCE, _REFERENCE_MARK = struct.Struct("!cqq"), b"\x03"


class Reference(NamedTuple):
    """Stands for a value that the state folder keeps apart, in a run or under a key."""

    id: int
    size: int

    def encode(self) -> bytes:
        return _REFERENCE.pack(_REFERENCE_MARK, *self)


def reference_in(value: object) -> Reference | None:
    if isinstance(value, bytes) and len(value) == _REFERENCE.size and value[:1] == _REFERENCE_MARK:
        return Reference(*_REFERENCE.unpack(value)[1:])
    return None

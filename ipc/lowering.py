"""Checks a user's value, and turns it into what msgpack packs with the hook in `extensions`."""

from collections.abc import Sequence
from gc import get_referents
from itertools import chain
from typing import Any

import msgpack

from ipc import plain_forms
from ipc.extensions import ARRAY, BUFFER, BYTES, FRAME, MARKERS, SCALAR, SET, WRITERS, Marked
from ipc.large import Limit

MAX_DEPTH = 100
HEADER_BYTES, HEADER_BYTES_WITH_BUFFERS = 6, 4096  # these are not the user's

NATIVE = frozenset({type(None), bool, int, float, str})
_IN_MSGPACK = NATIVE | {bytes, dict, list}
_CONTAINERS = frozenset({dict, list, tuple, set})
_PACKABLE = _IN_MSGPACK | {tuple, set, *WRITERS}
_FRAMES = {"pandas.DataFrame", "pandas.Series", "polars.DataFrame", "polars.Series", "pyarrow.Table"}
_MANY = 16  # from here on, looking at all the items at once is quicker than going through them
_ITEMS_AT_ONCE, _MEMBERS_AT_ONCE = 1024, 32 * 1024  # or a value that contains itself would fill the memory


class CodecError(ValueError):
    """A value cannot be encoded, or bytes are not a value."""


class _Unsendable(CodecError):
    """It learns its place on its way out, so that a value that is fine pays nothing for that."""

    _place = ""
    _holder: object = None

    def lies_in(self, value: Any) -> None:
        if type(value) in (dict, list, tuple) and self._holder is not None:
            pairs = value.items() if type(value) is dict else enumerate(value)
            self._place = (
                next((f"[{key!r:.60}]" for key, it in pairs if it is self._holder), "") + self._place
            )
        self._holder = value

    def __str__(self) -> str:
        return f"at {self._place}, {self.args[0]}" if self._place else str(self.args[0])


def check_size(size: int, limit: Limit, header: int) -> None:
    if size > limit.most + header:
        raise CodecError(f"the value takes {size:,} bytes, over the limit of {limit.text}")


def _too_deep() -> CodecError:
    return CodecError(f"the value contains itself or is nested more than {MAX_DEPTH} deep")


class Lowering:
    __slots__ = ("_in_record", "_limit", "_size", "buffers", "items_seen", "needs_hook")

    def __init__(self, limit: Limit) -> None:
        self._limit, self._size, self._in_record = limit, 0, False
        self.buffers: list[Any] | None = None
        self.items_seen, self.needs_hook = 0, False
        """By `are_packable`."""

    def are_packable(self, items: Sequence[Any], depth: int, holders: Sequence[Any] = ()) -> bool:
        """Whether they need no lowering. It takes a level at a time, so that its loops are in C.

        The packer cannot tell: it takes a bytearray for bytes, a tuple as a key, and any depth.
        """
        self.items_seen += len(items)
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            some = items[start : start + _ITEMS_AT_ONCE]
            if NATIVE.issuperset(map(type, some)):
                continue
            if not (kinds := set(map(type, some))) <= _PACKABLE:
                return False
            if (
                bytes in kinds
                and max([len(one) for one in some if type(one) is bytes]) > self._limit.bytes_in_place
            ):
                return False
            if depth > MAX_DEPTH and not kinds <= NATIVE | {bytes}:
                raise _too_deep()
            if tuple in kinds and holders:
                if tuple in map(type, chain.from_iterable([one for one in holders if type(one) is dict])):
                    return False
                holders = ()
            self.needs_hook |= not kinds <= _IN_MSGPACK
            containers = some if kinds <= _CONTAINERS else [one for one in some if type(one) in _CONTAINERS]
            at_once = sum(map(len, containers)) <= _MEMBERS_AT_ONCE
            for group in [containers] if at_once else zip(containers):
                # These are their items, and the keys of each dict that has any but text.
                if not self.are_packable(get_referents(*group), depth + 1, group if dict in kinds else ()):
                    return False
        return True

    def lower(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in NATIVE or (kind is bytes and len(value) <= self._limit.bytes_in_place):
            return value
        if depth > MAX_DEPTH:
            raise _too_deep()
        if kind in _CONTAINERS and len(value) >= _MANY and self.are_packable([value], depth):
            return value
        try:
            if kind is dict:
                return {
                    key if type(key) is str else self._key(key): (
                        item if type(item) in NATIVE else self.lower(item, depth + 1)
                    )
                    for key, item in value.items()
                }
            if kind in _CONTAINERS:
                items = self._lower_each(value, depth)
                if kind is set and _is_hashable(items):
                    return Marked((MARKERS[SET], *items))
                return tuple(items) if kind is tuple else items
            if kind in WRITERS:
                return value
            if kind is bytes:
                return Marked((MARKERS[BYTES], self._set_aside(value)))
            if kind is _Buffer:
                return self._set_aside(value.data)
            return self._lower_other(value, depth)
        except _Unsendable as refusal:
            refusal.lies_in(value)
            raise

    def _lower_each(self, items: Any, depth: int) -> Any:
        kinds = set(map(type, items))
        if kinds <= NATIVE:
            return list(items)
        if len(kinds) == 1 and len(items) >= _MANY and (form := plain_forms.form_of(*kinds)):
            return self._lower_form(list(map(form, items)), depth)
        return [self.lower(item, depth + 1) for item in items]

    def _lower_form(self, plain: Any, depth: int) -> Any:
        outside, self._in_record = self._in_record, True
        lowered, self._in_record = self.lower(plain, depth + 1), outside
        return lowered

    def _key(self, key: object) -> Any:
        lowered = self.lower(key, 0)
        if type(lowered) in _CONTAINERS:
            raise _Unsendable(
                f"a {type(key).__name__} cannot be a dictionary key in a value; use text or a number"
            )
        return lowered

    def _lower_other(self, value: Any, depth: int) -> Any:
        kind: type = type(value)
        if form := plain_forms.form_of(kind) or (self._in_record and plain_forms.form_of_field(kind)):
            return self._lower_form(form(value), depth)
        library = kind.__module__.partition(".")[0]
        try:
            if library == "numpy" and (lowered := self._lower_numpy(value, depth)):
                return lowered
            if (name := f"{library}.{kind.__name__}") in _FRAMES:
                from ipc import frames

                fields = [name, list(value.shape), *frames.write(name, value, _Buffer)]
                try:
                    return Marked((MARKERS[FRAME], *self.lower(fields, depth)))
                except CodecError as error:
                    raise type(error)(f"in a {name}, {error.args[0]}") from None
        except CodecError:
            raise
        except (ValueError, ImportError) as error:
            raise _Unsendable(str(error)) from None
        raise _Unsendable(
            f"a value of type {kind.__module__}.{kind.__qualname__} cannot be sent; use None, bool, int, "
            "float, str, bytes, list, tuple, set, dict, Decimal, UUID, date, datetime, timedelta, a numpy "
            "array, a data frame, a dataclass, a pydantic model, an enum or a path"
        )

    def _lower_numpy(self, value: Any, depth: int) -> Marked | None:
        from ipc import arrays

        if not arrays.is_one(value):
            return None
        check_size(self._size + value.nbytes, self._limit, 0)  # before any copy
        descr, shape, order = arrays.describe(value)
        descr, elements = self.lower(descr, depth), arrays.elements(value, order)
        if arrays.is_scalar(value):
            self.buffers = self.buffers or []
            shown = value.item() if type(value.item()) in NATIVE else str(value)
            return Marked((MARKERS[SCALAR], descr, bytes(elements), shown))
        return Marked((MARKERS[ARRAY], descr, shape, order, self._set_aside(elements)))

    def _set_aside(self, buffer: Any) -> Any:
        self._size += len(buffer)
        check_size(self._size, self._limit, HEADER_BYTES_WITH_BUFFERS)
        self.buffers = self.buffers or []
        self.buffers.append(buffer)
        return msgpack.ExtType(BUFFER, (len(self.buffers) - 1).to_bytes(4))


class _Buffer:
    def __init__(self, data: memoryview) -> None:
        self.data = data


def _is_hashable(items: list[Any]) -> bool:
    """Frozen records are not, once they are dicts. Their set goes as a list."""
    try:
        hash(tuple(items))
    except TypeError:
        return False
    return True

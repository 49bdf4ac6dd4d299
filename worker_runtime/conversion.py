"""Plain data as the type that an annotation names, checked. msgspec and pydantic are imported on use.

msgspec does the leaves and its own structs. The layers above are walked here, since it takes no union of
dataclasses, and none that has a model, an array or a path beside another type.
"""

import os
import sys
import typing
from collections import abc, defaultdict, deque
from collections.abc import Callable, Container
from enum import Enum
from functools import lru_cache, partial
from typing import Any, get_args, get_origin

from ipc.plain_forms import is_model, is_named_tuple, is_struct
from worker_runtime.annotations import (
    Field,
    bare,
    fields_of,
    is_record,
    is_union,
    names_a_type,
    spellings_of,
    tags_of,
)
from worker_runtime.errors import Invalid

Convert = Callable[[Any], Any]
Leaf = Callable[[Any, Any], Any]
"""Takes a value and its annotation."""
_SEQUENCES: dict[Any, Any] = {set: set, abc.Set: set, abc.MutableSet: set, frozenset: frozenset, deque: deque}
_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)


class _Mismatch(Exception):
    def __init__(self, problem: str, path: str = "") -> None:
        self.problem, self.path = problem, path


def converter(annotation: Any, name: str = "", leaf: Leaf | None = None) -> Convert:
    """It raises Invalid, which names the field, below `name`. So does this, for a union with no tag.

    `leaf` takes over from msgspec, for data that is less exact than a value.
    """
    try:
        convert = _Builder(leaf).build(annotation) if leaf else _cached(annotation)
    except TypeError:  # an annotation need not be hashable
        convert = _Builder().build(annotation)

    def checked(value: Any) -> Any:
        try:
            return convert(value)
        except _Mismatch as mismatch:
            path = (name + mismatch.path).removeprefix(".")
            raise Invalid(f"{path}: {mismatch.problem}" if path else mismatch.problem) from None

    return checked


@lru_cache(maxsize=256)
def _cached(annotation: Any) -> Convert:
    return _Builder().build(annotation)


class _Builder:
    def __init__(self, leaf: Leaf | None = None) -> None:
        self._leaf = leaf
        self._begun: list[tuple[Any, list[Convert]]] = []

    def build(self, annotation: Any) -> Convert:
        for other, finished in self._begun:
            if other == annotation:  # it may contain itself
                return finished[0] if finished else partial(_later, finished)
        self._begun.append((annotation, finished := []))
        finished.append(self._build(annotation))
        return finished[0]

    def _build(self, annotation: Any) -> Convert:
        wanted = bare(annotation)
        kind, inner = get_origin(wanted) or wanted, get_args(wanted)
        if (other := self._leaf) and (
            is_struct(kind) or is_model(kind) or not names_a_type(wanted, records_only=True)
        ):
            return partial(_spelt_right, partial(_made, lambda value: other(value, annotation)))
        if is_union(wanted):
            return self._union(wanted)
        if kind is typing.Literal:
            return partial(_literal, {it.value if isinstance(it, Enum) else it: it for it in inner})
        if not names_a_type(wanted) and (leaf := _leaf(annotation)):
            return leaf
        if not isinstance(kind, type):
            return _unchanged
        if issubclass(kind, Enum | os.PathLike):
            return partial(_made, _path_class(kind))
        if is_model(kind):
            return partial(_spelt_right, partial(_validated, kind))
        if is_struct(kind):
            return self._struct(wanted)
        if is_record(kind) or typing.is_typeddict(kind):
            return self._record(kind, fields_of(wanted))
        if kind is tuple and inner and inner[-1] is not ...:
            return partial(_fixed_tuple, list(map(self.build, inner)))
        if inner and (kind in _LISTS or kind in _SEQUENCES or kind is tuple):
            return partial(_sequence, tuple if kind is tuple else _SEQUENCES.get(kind), self.build(inner[0]))
        if inner and issubclass(kind, abc.Mapping):
            return partial(_mapping, kind, self.build(inner[0]), self.build((*inner, Any)[1]))
        return _unchanged

    def _struct(self, wanted: Any) -> Convert:
        import msgspec

        try:
            msgspec.msgpack.Decoder(wanted)
        except TypeError as error:
            raise Invalid(f"{_named(wanted)} cannot be received: {error}") from None
        except NameError:
            return _unchanged
        return partial(_spelt_right, partial(_by_msgspec, wanted))

    def _record(self, kind: type, fields: list[Field]) -> Convert:
        plan = [(it.name, it.required, _kept(it.annotation), self.build(it.annotation)) for it in fields]
        names = [field.name for field in fields]
        late = [field.name for field in fields if not field.in_init]
        by_position, is_a_class = is_named_tuple(kind), is_record(kind)

        def convert(value: Any) -> Any:
            if by_position and isinstance(value, list | tuple) and len(value) <= len(names):
                value = dict(zip(names, value, strict=False))
            if type(value) is not dict:
                raise _expected(kind, value)
            given = {}
            for name, required, kept, build in plan:
                if name in value:
                    item = value[name]
                    given[name] = item if type(item) is kept else _at(build, item, ".{}", name)
                    continue
                _refuse_a_slip(kind, name, value, names)
                if required:
                    raise _Mismatch(f"it is missing, and {kind.__name__} requires it", f".{name}")
            if not is_a_class:
                return value | given
            if late:
                return _made(partial(_with_late_fields, kind, late), given)
            try:
                return kind(**given)
            except Exception as error:
                raise _refused(error) from None

        return convert

    def _union(self, wanted: Any) -> Convert:
        members = [bare(member) for member in get_args(wanted)]
        records = [member for member in members if is_record(get_origin(member) or member)]
        holders = [
            get_origin(one) for one in members if one not in records and names_a_type(one) and get_args(one)
        ]
        tagged = tags_of(records) if len(records) > 1 else None
        if (len(records) > 1 and not tagged) or len(holders) > len(set(holders)):
            raise Invalid(
                f"the members of {_named(wanted)} cannot be told apart once they are plain data; give each "
                'a tag field, such as kind: Literal["a"] = "a"'
            )
        rest = [member for member in members if not (tagged and member in records)]
        attempts = [
            self.build(member) for member in sorted(rest, key=_precedence) if member is not type(None)
        ]
        if tagged:
            attempts.insert(
                0, partial(_tagged, tagged[0], {tag: self.build(it) for tag, it in tagged[1].items()})
            )
        exact = {type(None)} & {*rest} if any(map(names_a_type, members)) else {*filter(_is_class, rest)}

        def convert(value: Any) -> Any:
            if type(value) in exact:
                return value
            mismatches = []
            for attempt in attempts:
                try:
                    return attempt(value)
                except _Mismatch as mismatch:
                    mismatches.append(mismatch)
            deepest = max(mismatches, key=lambda one: len(one.path))
            raise deepest if deepest.path or len(attempts) == 1 else _expected(wanted, value)

        return convert


def _kept(annotation: Any) -> Any:
    """The type whose values are right as they are, if there is one."""
    return annotation if annotation in (int, float, str, bool, bytes) else None


def _is_class(annotation: Any) -> bool:
    return isinstance(annotation, type)


def _precedence(member: Any) -> int:
    """Text is a path only where it cannot stay text."""
    return 2 if _is_class(member) and issubclass(member, os.PathLike) else int(not names_a_type(member))


def _unchanged(value: Any) -> Any:
    return value


def _later(finished: list[Convert], value: Any) -> Any:
    return finished[0](value)


def _named(annotation: Any) -> str:
    if is_union(annotation):
        return " | ".join(map(_named, get_args(annotation)))
    return annotation.__name__ if _is_class(annotation) else str(annotation).replace("typing.", "")


def _expected(wanted: Any, value: object) -> _Mismatch:
    return _Mismatch(f"Expected `{_named(wanted)}`, got `{type(value).__name__}`")


def _refuse_a_slip(kind: type, absent: str, value: dict[Any, Any], names: Container[str]) -> None:
    """Other unknown fields are passed over, so that a sender may be newer than its receiver."""
    if unknown := [key for key in value if isinstance(key, str) and key not in names]:
        import difflib

        for key in difflib.get_close_matches(absent, unknown[:100], 1, 0.75):
            raise _Mismatch(f"{kind.__name__} has no such field; did you mean {absent!r}?", f".{key}")


def _spelt_right(convert: Convert, value: Any) -> Any:
    """pydantic and msgspec pass over a misspelt field that has a default."""
    _check_spelling(made := convert(value), value)
    return made


def _check_spelling(made: Any, value: Any) -> None:
    kind: Any = type(made)
    if isinstance(value, dict) and (spellings := spellings_of(kind)):
        known = {name for names in spellings.values() for name in names}
        for attribute, names in spellings.items():
            if (name := next((one for one in names if one in value), None)) is None:
                _refuse_a_slip(kind, names[0], value, known)
            elif type(value[name]) in (dict, list):
                _at(partial(_check_spelling, getattr(made, attribute)), value[name], ".{}", name)
    elif kind is type(value) and kind in (dict, list) and len(made) == len(value):
        places = value.items() if kind is dict else enumerate(value)
        for inner, (place, item) in zip(made.values() if kind is dict else made, places, strict=True):
            if type(item) in (dict, list):
                _at(partial(_check_spelling, inner), item, "[{!r}]", place)


def _at(convert: Convert, value: Any, form: str, place: object) -> Any:
    try:
        return convert(value)
    except _Mismatch as mismatch:
        mismatch.path = form.format(place)[:100] + mismatch.path
        raise


def _made(make: Convert, value: Any) -> Any:
    try:
        return make(value)
    except Exception as error:
        raise _refused(error) from None


def _refused(error: Exception) -> _Mismatch:
    """A `__post_init__` may check a value in any way."""
    return _Mismatch(str(error)[:1000] or type(error).__name__)


def _with_late_fields(kind: type, late: list[str], given: dict[str, Any]) -> Any:
    afterwards = {name: given.pop(name) for name in late if name in given}
    made = kind(**given)
    for name, item in afterwards.items():
        object.__setattr__(made, name, item)
    return made


def _literal(choices: dict[Any, Any], value: Any) -> Any:
    if not isinstance(value, abc.Hashable) or value not in choices:
        raise _Mismatch(f"it must be one of {', '.join(map(repr, choices))}, not {value!r:.100}")
    return choices[value]


def _path_class(kind: type) -> type:
    if kind is not os.PathLike:
        return kind
    from pathlib import Path

    return Path


def _sequence(make: Any, convert: Convert, value: Any) -> Any:
    if not isinstance(value, list | tuple | set):
        raise _expected(make or list, value)
    items: list[Any] = []
    try:
        for item in value:
            items.append(convert(item))
    except _Mismatch as mismatch:
        mismatch.path = f"[{len(items)}]{mismatch.path}"
        raise
    return _made(make, items) if make else items


def _fixed_tuple(converters: list[Convert], value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != len(converters):
        raise _Mismatch(f"Expected a tuple of {len(converters)}, got {value!r:.100}")
    return tuple(_at(convert, value[index], "[{}]", index) for index, convert in enumerate(converters))


def _mapping(kind: type, of_key: Convert, of_item: Convert, value: Any) -> Any:
    if type(value) is not dict:
        raise _expected(dict, value)
    items = {
        _at(of_key, key, "[{!r}]", key): _at(of_item, item, "[{!r}]", key) for key, item in value.items()
    }
    return items if kind is dict or not issubclass(kind, dict) else build_custom(kind, items)


def _tagged(field: str, converters: dict[Any, Convert], value: Any) -> Any:
    if not isinstance(value, dict | list):
        raise _expected(dict, value)
    tag = value.get(field) if isinstance(value, dict) else next(iter(value), None)  # a struct as an array
    return _at(partial(_literal, converters), tag, ".{}", field)(value)


def _validated(kind: Any, value: Any) -> Any:
    pydantic = sys.modules["pydantic"]
    by_name = {"by_name": True} if "by_name" in kind.model_validate.__code__.co_varnames else {}
    try:
        return kind.model_validate(value, strict=False, **by_name)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        raise _Mismatch(first["msg"], path) from None


def _leaf(annotation: Any) -> Convert | None:
    """None if msgspec cannot take it."""
    import msgspec

    if bare(annotation) in (Any, object):
        return _unchanged
    try:
        msgspec.msgpack.Decoder(annotation)
    except (TypeError, NameError):
        return None
    return lambda value: value if type(value) is annotation else _by_msgspec(annotation, value)


def _by_msgspec(wanted: Any, value: Any, *, again: bool = False) -> Any:
    msgspec = sys.modules["msgspec"]
    try:
        return msgspec.convert(value, wanted, dec_hook=build_custom)
    except msgspec.ValidationError as error:
        if "numpy." in str(error) and not again:
            return _by_msgspec(wanted, _with_python_numbers(value), again=True)
        problem, _, path = str(error).partition(" - at `$")
        raise _Mismatch(problem, path.removesuffix("`")) from None


def _with_python_numbers(value: Any) -> Any:
    """A field of type float may well be given numpy's."""
    if isinstance(value, dict):
        return {key: _with_python_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_python_numbers, value))
    return value.item() if isinstance(value, sys.modules["numpy"].generic) else value


def build_custom(wanted: Any, value: Any) -> Any:
    """msgspec's hook for the types that it does not know. It checks what comes back."""
    kind = get_origin(wanted) or wanted
    if is_model(kind) or issubclass(kind, os.PathLike):
        return converter(kind)(value)
    library = kind.__module__.partition(".")[0]
    if isinstance(value, kind):
        return value
    if kind is defaultdict:
        return defaultdict(None, value)
    if library == "numpy" and isinstance(value, list | float | int):
        return sys.modules["numpy"].array(value) if kind.__name__ == "ndarray" else kind(value)
    if library == "pyarrow" and isinstance(value, list):
        return kind.from_pylist(value)
    is_text = isinstance(value, str)
    if library in (("ipaddress",) if is_text else ("collections", "pandas", "polars")):
        return kind(value)
    return value

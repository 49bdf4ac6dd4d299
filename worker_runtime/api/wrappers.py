"""Sees through decorators, with or without `functools.wraps`, and runs none of their code."""

import contextlib
import gc
import inspect
from functools import cached_property
from types import FunctionType
from typing import Any

_MOST_LAYERS = 64


def definition(kind: type, name: str) -> Any:
    """As the class holds it. Not every decorator's `__get__` can be asked without an instance."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def definitions(kind: type) -> list[tuple[str, Any]]:
    """What a class and its bases define, bases first, apart from MOP's own and `object`."""
    bases = [base for base in kind.__mro__[-2::-1] if not base.__module__.startswith("worker_runtime.")]
    return [item for base in bases for item in vars(base).items()]


def is_method(member: object) -> bool:
    """By its type, since `isinstance` would wake a lazy proxy."""
    sort = type(member)
    if sort is FunctionType:
        return True
    if issubclass(sort, type | cached_property) or hasattr(sort, "__set__"):
        return False
    return callable(member) or hasattr(sort, "__get__")


def layers(member: object, name: str) -> list[Any]:
    """The member, and then the callables that it holds, down to the function that was written as `name`."""
    found = [member] if is_method(member) else []
    for layer in found:
        if _is_written_as(layer, name):  # what its closure holds is only what it calls
            continue
        for inner in _held_by(layer):
            if len(found) < _MOST_LAYERS and is_method(inner) and not any(inner is one for one in found):
                found.append(inner)
    return found


def reached(kind: type) -> set[int]:
    """The `id` of every layer of every method of a class."""
    return {id(layer) for name, member in definitions(kind) for layer in layers(member, name)}


def original(member: object, name: str) -> FunctionType | None:
    return next((layer for layer in layers(member, name) if _is_written_as(layer, name)), None)


def lacks_self(member: object, name: str) -> bool:
    """Whether it is a decorator object that Python would not bind, around a method."""
    return not hasattr(type(member), "__get__") and takes_self(member, name)


def takes_self(member: object, name: str) -> bool:
    function = original(member, name) or member
    if type(function) is not FunctionType:
        return False
    return function.__code__.co_argcount > 0 and function.__code__.co_varnames[0] == "self"


def hidden_original(member: object, name: str) -> FunctionType | None:
    """The original, if `inspect.signature` would not find it."""
    function = original(member, name)
    if function is None or function is member:
        return None
    return None if inspect.unwrap(member) is function else function  # type: ignore[arg-type]


def _is_written_as(layer: object, name: str) -> bool:
    return type(layer) is FunctionType and layer.__code__.co_name == name


def _held_by(layer: object) -> list[Any]:
    if type(layer) is not FunctionType:
        parts = gc.get_referents(layer)
        # A large dict is a cache or a registry, not the object's attributes.
        tables = [part for part in parts if type(part) is dict and len(part) <= _MOST_LAYERS]
        arguments = [part for part in parts if type(part) is tuple and len(part) <= _MOST_LAYERS]
        return [
            *parts,
            *(it for one in tables for it in one.values()),
            *(it for one in arguments for it in one),
        ]
    held = [*vars(layer).values(), *(layer.__defaults__ or ()), *(layer.__kwdefaults__ or {}).values()]
    for cell in layer.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            held.append(cell.cell_contents)
    return held

"""An action's arguments, converted from text or JSON by their annotations."""

import contextlib
import json
import types
import typing
from collections.abc import Callable
from datetime import timedelta
from decimal import Decimal
from functools import partial
from inspect import Parameter
from typing import Any

from worker_runtime import annotations, conversion
from worker_runtime.api.worker import Disguised
from worker_runtime.errors import Invalid
from worker_runtime.host import signatures
from worker_runtime.units import parse_duration


def convert(
    method: Callable[..., Any], arguments: dict[str, Any], *, from_text: bool, in_batch: bool
) -> dict[str, Any]:
    signature = signatures.signature(method)
    rest = next((one for one in signature.parameters.values() if one.kind is Parameter.VAR_KEYWORD), None)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        unknown = arguments.keys() - signature.parameters.keys()
        problem = f"unknown argument {min(unknown)!r}" if unknown and not rest else error
        raise Invalid(f"{problem}; it takes: {', '.join(signature.parameters) or 'nothing'}") from None
    # The original gives only types: its decorator may supply some of its arguments.
    original = method.original if isinstance(method, Disguised) else method
    inner = signature.parameters if original is method else signatures.signature(original).parameters
    converted = {}
    for name, value in arguments.items():
        owner, parameters = (original, inner) if name in inner else (method, signature.parameters)
        wanted = _wanted_type(owner, parameters.get(name, rest))
        wanted = annotations.item_of(wanted) if in_batch else wanted
        is_text = from_text and value is not None
        if annotations.names_a_type(wanted, records_only=True):
            of_json = conversion.converter(wanted, name, leaf=partial(_convert, from_text=False))
            converted[name] = of_json(_as_json(value) if is_text else value)
            continue
        try:
            converted[name] = _convert(value, wanted, is_text)
        except Invalid as error:
            raise Invalid(f"{name}: {error}") from None
    return converted


def _wanted_type(method: Callable[..., Any], parameter: Parameter | None) -> Any:
    if parameter is None or parameter.annotation is Parameter.empty:
        return signatures.type_by_default(parameter and parameter.default)
    try:
        return annotations.resolved(parameter.annotation, signatures.globals_of(method))
    except NameError as error:
        raise Invalid(f"{parameter.name}: its annotation cannot be resolved: {error}") from None


def _convert(value: Any, wanted: Any, from_text: bool) -> Any:
    if type(value) is wanted and wanted in (int, float, str, bool):
        return value
    import msgspec

    if members := _members_that_msgspec_confuses(wanted):
        for member in members:
            with contextlib.suppress(Invalid):
                return _convert(value, member, from_text)
        raise Invalid(f"the value fits none of {wanted}")

    def read_json(parsed: Any) -> Any:
        """Through text again, since only the annotation can tell whether 0.1 is a float or a Decimal."""
        text = msgspec.json.Encoder(decimal_format="number").encode(parsed)
        return msgspec.json.decode(text, type=wanted, strict=False, dec_hook=conversion.build_custom)

    if timedelta in (wanted, *typing.get_args(wanted)):
        with contextlib.suppress(ValueError):
            return timedelta(seconds=parse_duration(value))
    as_it_is = partial(msgspec.convert, value, wanted, strict=False, dec_hook=conversion.build_custom)
    readings: list[Callable[[], Any]] = [as_it_is if isinstance(value, str) else partial(read_json, value)]
    if from_text:
        with contextlib.suppress(ValueError):
            readings.insert(0 if wanted is Any else 1, partial(read_json, parse_json(value)))
    for reading in readings:
        try:
            return reading()
        except (msgspec.MsgspecError, TypeError, ValueError) as error:
            problem = str(error)
    raise Invalid(problem)


def _as_json(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text  # a union may have a member for it


def _members_that_msgspec_confuses(wanted: Any) -> tuple[Any, ...]:
    """It takes no union of two types that are both written as text, such as `date | datetime`."""
    import msgspec

    try:
        msgspec.json.Decoder(wanted, dec_hook=conversion.build_custom)
    except TypeError:
        if typing.get_origin(wanted) in (typing.Union, types.UnionType):
            return typing.get_args(wanted)
    return ()


def parse_json(text: str | bytes) -> Any:
    """Keeps every digit, for `convert`."""
    try:
        return json.loads(text, parse_float=_exact_number, parse_constant=Decimal)
    except (ArithmeticError, RecursionError):
        raise ValueError("it has a number or a nesting beyond all bounds") from None


def _exact_number(text: str) -> float | Decimal:
    """A float travels many times as fast, and will do if it is written in the same way."""
    return number if repr(number := float(text)) == text else Decimal(text)

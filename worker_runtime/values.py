"""Users' values and arguments, checked at the caller."""

import enum
from datetime import timedelta
from typing import Any

from ipc import codec
from worker_runtime.errors import Invalid
from worker_runtime.units import parse_duration

MAX_NAME_CHARACTERS = 1024

Duration = float | str | timedelta


class _Missing(enum.Enum):
    MISSING = "MISSING"


MISSING = _Missing.MISSING
"""As `expected` in `compare_and_set`, matches an absent key."""


def encode(value: object) -> bytes:
    try:
        return codec.encode(value)
    except codec.CodecError as error:
        raise Invalid(str(error)) from None


def decode(data: bytes) -> Any:
    try:
        return codec.decode(data)
    except codec.CodecError as error:
        raise Invalid(str(error)) from None


def name(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise Invalid(f"a {what} must be text, not {type(text).__name__}")
    if len(text) > MAX_NAME_CHARACTERS:
        raise Invalid(f"the {what} has {len(text):,} characters, over the limit of {MAX_NAME_CHARACTERS:,}")
    return text


def seconds(what: str, duration: Duration | None) -> float | None:
    try:
        return None if duration is None else parse_duration(duration)
    except ValueError as error:
        raise Invalid(f"{what}: {error}") from None

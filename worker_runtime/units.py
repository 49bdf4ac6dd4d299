"""Durations, rates, sizes and counts, from and to the text that people write."""

import contextlib
import math
import re
from datetime import timedelta

SHARE_BEFORE_DESCENDANTS = 0.8
"""Of `stop_timeout`. A worker's descendants are signalled by then at the latest."""

_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base ** (power + 1)
    for power, letter in enumerate("kmgt")
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_LONGEST = 100 * 365 * 86400


def parse_duration(value: object) -> float:
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and len(value) < 100:
        text = value.strip().lower()
        if re.fullmatch(_NUMBER, text):
            seconds = float(text)
        elif text and not _TERM.sub("", text):
            seconds = sum(float(count) * _SECONDS.get(unit, math.nan) for count, unit in _TERM.findall(text))
    if not 0 <= seconds <= _LONGEST:
        raise ValueError(
            f'{value!r} is no duration; write seconds as a number, or "250ms", "5s", "1m30s", "2h"'
        )
    return float(seconds)


def parse_rate(value: object) -> float:
    """In times a second."""
    count, _, period = value.strip().lower().partition("/") if isinstance(value, str) else ("", "", "")
    with contextlib.suppress(ValueError, ZeroDivisionError):
        if 0 < (rate := float(count) / (_SECONDS.get(period.strip()) or parse_duration(period))) < math.inf:
            return rate
    raise ValueError(f'{value!r} is no rate; write it like "5/s", "100/m" or "3/10s"')


def parse_size(value: object) -> int:
    found = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", str(value).strip().lower()[:100])
    if not found or found[2] not in _BYTES:
        raise ValueError(f'{value!r} is no size; write it like "512MiB" or "1.5 GB"')
    return int(float(found[1]) * _BYTES[found[2]])


def format_duration(seconds: float) -> str:
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    parts = [(whole // 86400, "d"), (whole // 3600 % 24, "h"), (whole // 60 % 60, "m"), (whole % 60, "s")]
    largest = next(index for index, (count, _) in enumerate(parts) if count)
    return "".join(f"{count}{unit}" for count, unit in parts[largest : largest + 2] if count)


def format_size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

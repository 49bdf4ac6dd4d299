"""Parsers of single values. Each raises ValueError with a message for the user."""

import difflib
import logging
import re
import zoneinfo
from collections.abc import Callable
from datetime import UTC, time, tzinfo
from typing import Any, TypeVar

import msgspec

from ipc import codec
from mop.config.variables import for_replica
from mop.core.cron import Cron
from mop.core.policy import Range
from worker_runtime.units import parse_duration, parse_size

_T = TypeVar("_T")
MAX_REPLICAS = 4096
_LEVELS = {name.lower(): level for name, level in logging.getLevelNamesMapping().items() if level}


def _convert(value: object, kind: type[_T], expected: str) -> _T:
    """Lax, since a number or boolean may come from a variable."""
    try:
        return msgspec.convert(value.strip() if isinstance(value, str) else value, kind, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"must be {expected}, not {value!r}") from None


def integer(value: object) -> int:
    return _convert(value, int, "a whole number")


def at_least(lowest: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if (number := integer(value)) < lowest:
            raise ValueError(f"must be {lowest} or more, not {number}")
        return number

    return parse


def boolean(value: object) -> bool:
    return _convert(value, bool, "true or false")


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("must be text in quotes, and not empty")
    return value.strip()


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"must be {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}")
        return choice

    return parse


def log_level(value: object) -> int:
    return _LEVELS[one_of(*_LEVELS)(value)]


def positive_duration(value: object) -> float:
    if not (seconds := parse_duration(value)):
        raise ValueError("must be more than 0; leave it out for the default")
    return seconds


def memory(value: object) -> int:
    if (size := parse_size(value)) < 1_000_000:
        raise ValueError(f'{value!r} is only {size:,} bytes; give a unit, as in "512MiB"')
    return size


def replicas(value: object, count_cpus: Callable[[], int]) -> int | Range:
    if not isinstance(value, dict):
        return _count(value, count_cpus)
    if "max" not in value or value.keys() - {"min", "max"}:
        raise ValueError(f"a range has the keys min and max, not {', '.join(map(str, value)) or 'none'}")
    fewest, most = (_count(value.get(key, 1), count_cpus) for key in ("min", "max"))
    if _is_auto(value["max"]):  # a file must work on a smaller machine too
        most = max(most, fewest)
    if most < max(fewest, 1):
        raise ValueError(f"max must be at least {max(fewest, 1)}, not {most}")
    return Range(fewest, most)


def _is_auto(value: object) -> bool:
    return str(value).strip().lower() == "auto"


def _count(value: object, count_cpus: Callable[[], int]) -> int:
    if _is_auto(value):
        return count_cpus()
    if not 0 <= (count := _convert(value, int, 'a whole number or "auto"')) <= MAX_REPLICAS:
        raise ValueError(f"must be from 0 to {MAX_REPLICAS}, not {count}")
    return count


def threads(value: object) -> int | None:
    if _is_auto(value):
        return None
    return at_least(1)(_convert(value, int, 'a whole number or "auto"'))


def timezone(value: object) -> tzinfo:
    name = text(value)
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        known = {zone.lower(): zone for zone in zoneinfo.available_timezones()}
    if name.lower() in known:
        return zoneinfo.ZoneInfo(known[name.lower()])
    meant = [zone for zone in known if _is_the_same_place(name.lower().replace(" ", "_"), zone)]
    if len(meant) == 1:
        raise ValueError(f"{name!r} is no time zone; did you mean {known[meant[0]]}?")
    raise ValueError(f"{name!r} is no time zone; use a name such as America/Los_Angeles or Europe/Paris")


def _is_the_same_place(name: str, zone: str) -> bool:
    """Strict, since what is only spelt alike, as PST and MST or Bali and Baku, is hours apart."""
    (region, _, place), (its_region, _, its_place) = name.rpartition("/"), zone.rpartition("/")
    if its_region in ("", "etc") or (not region and len(place) < 5):  # abbreviations and offsets
        return False
    if not region:
        return _likeness(place, its_place) >= 0.9
    return _likeness(place, its_place) >= 0.85 and _likeness(region, its_region) >= 0.8


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one[:100], other).ratio()


def cron(value: object) -> str:
    return Cron.parse(text(value), UTC).text


def module(value: object) -> str:
    if not all(part.isidentifier() for part in text(value).split(".")):
        raise ValueError(f"{value!r} is no module name")
    return text(value)


def modules(value: object) -> list[str]:
    if not isinstance(value, list):
        raise ValueError('must be a list, as in ["numpy"]')
    return [module(item) for item in value]


def _as_module(name: str) -> str:
    """What was meant, if it is written as a path."""
    return re.sub(r"[/\\]", ".", name.removesuffix(".py")).strip(".")


def worker_target(value: object) -> str:
    """A module may be a worker by itself."""
    if ":" in (name := text(value)) or name.endswith("()"):
        return target(value)
    guess = _as_module(name)
    plausible = all(part.isidentifier() for part in guess.split("."))
    if not plausible or guess != name:
        example = f'"{guess}" or "{guess}:Report"' if plausible else '"tasks" or "app:Report"'
        raise ValueError(f"{value!r} must be a module or module:attribute, as in {example}")
    return name


def target(value: object) -> str:
    name, _, attribute = (part.strip() for part in text(value).partition(":"))
    tidy = _as_module(name)
    attribute = attribute.removesuffix("()")
    if not attribute:
        tidy, _, attribute = tidy.rpartition(".")
    guess = f"{tidy}:{attribute}"
    plausible = all(part.isidentifier() for part in f"{tidy}.{attribute}".split("."))
    if not plausible or guess != re.sub(r"\s", "", str(value)):
        raise ValueError(
            f'{value!r} must be module:attribute, as in "{guess if plausible else "app:Report"}"'
        )
    return guess


def settings(value: object) -> dict[str, Any]:
    """Messages here never show a value."""
    if not isinstance(value, dict):
        raise ValueError('must be a table, as in { key = "value" }')
    table: dict[str, Any] = _times_as_text(value)
    codec.encode(for_replica(table, 0))
    return table


def _times_as_text(value: Any) -> Any:
    """TOML has a time of day, which no value between processes can be."""
    if isinstance(value, dict):
        return {key: _times_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_times_as_text(item) for item in value]
    return value.isoformat() if isinstance(value, time) else value


def environment(value: object) -> dict[str, str]:
    variables = {}
    for name, item in settings(value).items():
        if not name or "=" in name or "\0" in f"{name}{item}" or not isinstance(item, str | int | float):
            raise ValueError(f"the variable {name!r} needs a plain name, and text or a number as its value")
        variables[name] = str(item).lower() if isinstance(item, bool) else _as_text(item)
    return variables


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else str(value)


def command(value: object) -> list[str]:
    if not isinstance(value, list) or not value or not value[0]:
        raise ValueError(
            'must name a program, as in "redis-server --port 0" or ["redis-server", "--port", "0"]'
        )
    if not all((isinstance(item, str) or type(item) is int) and "\0" not in str(item) for item in value):
        raise ValueError("every item must be text in quotes")
    return list(map(_as_text, value))


def address(value: object) -> tuple[str, int]:
    host, _, port = str(value).strip().rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f'{value!r} must be host:port, as in "127.0.0.1:8000"')
    return host.strip("[]"), int(port)


def url(*schemes: str) -> Callable[[object], str]:
    """Messages never show the URL, which may hold a password."""

    def parse(value: object) -> str:
        from urllib.parse import urlsplit

        try:
            parts = urlsplit(text(value))
            usable = (
                parts.scheme in schemes and (parts.hostname or parts.scheme == "unix") and parts.port != 0
            )
        except ValueError:
            usable = False
        if not usable:
            forms = " or ".join(f"{scheme}://" for scheme in schemes)
            raise ValueError(f"must be a URL that starts with {forms}; percent-encode / ? # in a password")
        return text(value)

    return parse

"""What a record or a line of JSON holds besides its message, and how that reads as text."""

import json
import logging
import re
from typing import Any, NamedTuple

from ipc.records import Details
from mop.logs.secrets import Secrets
from mop.logs.text import encodable

_LEVEL_KEYS = ("level", "levelname", "level_name", "log_level", "log.level", "severity", "lvl")
_MESSAGE_KEYS = ("message", "msg", "event")
_LOGGER_KEYS = ("logger", "logger_name")
_EXCEPTION_KEYS = ("exception", "exc_info", "stack_trace")
_LEVELS = {
    name: level
    for level, names in {
        logging.DEBUG: "trace debug",
        logging.INFO: "info information notice success",
        logging.WARNING: "warn warning",
        logging.ERROR: "err error exception severe",
        logging.CRITICAL: "crit critical fatal panic alert emerg emergency",
    }.items()
    for name in names.split()
}
_BARE = re.compile(r"[^\s\"=]+")
_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Record(NamedTuple):
    """All of it is masked."""

    level: int
    message: str
    logger: str
    exception: str
    fields: dict[str, Any]

    def as_text(self) -> str:
        text, pairs = self.message, [f"{_shown(key)}={_shown(item)}" for key, item in self.fields.items()]
        if self.logger not in ("", "root") and not self.logger.startswith("mop.worker."):
            pairs.insert(0, f"logger={_shown(self.logger)}")
        if pairs:
            first, newline, rest = text.partition("\n")
            text = f"{first}{'  ' if first else ''}{' '.join(pairs)}{newline}{rest}"
        text = f"{text}\n{self.exception}" if self.exception else text
        # JSON has surrogates.
        return text if text.isascii() else encodable(text)

    def keys(self) -> dict[str, object]:
        found = {"logger": self.logger, "exception": self.exception, "fields": self.fields}
        return {key: value for key, value in found.items() if value}


def of_a_record(level: int, message: str, details: Details, secrets: Secrets) -> Record:
    """Its message may be a formatter's JSON."""
    logger, exception = secrets.mask(details.logger), details.exception and secrets.mask(details.exception)
    fields = (details.fields and _object_in(details.fields, secrets)) or {}
    if message[:1] == "{" and (inner := of_a_line(message, secrets)):
        exception = exception or inner.exception
        return Record(level, inner.message, logger or inner.logger, exception, fields | inner.fields)
    return Record(level, secrets.mask(message), logger, exception, fields)


def of_a_line(line: str, secrets: Secrets) -> Record | None:
    """None unless it is a JSON object."""
    if not (fields := _object_in(line, secrets)):
        return None
    match fields:
        case {
            "text": str(text),
            "record": {"level": {"name": name}, "message": message, "extra": dict(extra)} as rest,
        }:  # loguru's
            exception = text.partition("\n")[2].rstrip() if rest.get("exception") else ""
            level = _LEVELS.get(str(name).lower(), logging.INFO)
            return Record(level, str(message), str(rest.get("name") or ""), exception, extra)
    level = _lift_level(fields)
    message, logger, exception = (
        _lift(fields, keys) for keys in (_MESSAGE_KEYS, _LOGGER_KEYS, _EXCEPTION_KEYS)
    )
    return Record(level, message, logger, exception, fields)


def _object_in(text: str, secrets: Secrets) -> dict[str, Any] | None:
    if not (text.startswith("{") and text.rstrip().endswith("}")) or secrets.is_in_the_json(text):
        return None
    try:
        found: dict[str, Any] = secrets.mask_fields(json.loads(text))
    except (ValueError, RecursionError):
        return None
    return found


def _lift(fields: dict[str, Any], keys: tuple[str, ...]) -> str:
    for key in keys:
        if isinstance(fields.get(key), str):
            return str(fields.pop(key))
    return ""


def _lift_level(fields: dict[str, Any]) -> int:
    for key in _LEVEL_KEYS:
        if isinstance(name := fields.get(key), str) and name.lower() in _LEVELS:
            del fields[key]
            return _LEVELS[name.lower()]
    if "msg" in fields and fields.get("level") in (10, 20, 30, 40, 50, 60):  # as pino and bunyan count
        return max(logging.DEBUG, int(fields.pop("level")) - 10)
    return logging.INFO


def _shown(value: object) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else _compact(value)

"""Reads tables key by key, so that every mistake is found, each with its path."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from mop.config.file import expand

Parser = Callable[[Any], Any]

_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_OTHER_TOOLS_KEYS = {
    "schedule": "cron or interval",
    "every": "interval",
    "numprocs": "replicas",
    "numprocesses": "replicas",
    "instances": "replicas",
    "environment": "env",
    "timeout": "work_timeout",
    "priority": "start_priority",
}


def join(path: str, key: str) -> str:
    shown = key if _BARE_KEY.fullmatch(key) else repr(key)
    return f"{path}.{shown}" if path else shown


class Reader:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.mistakes: list[str] = []

    def note(self, path: str, mistake: object) -> None:
        self.mistakes.append(f"{path}: {mistake}")

    def table(
        self, path: str, table: object, parsers: Mapping[str, Parser], hints: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """The keys that parse. Text is expanded first, except for `raw`, whose owner reads it later."""
        if not isinstance(table, dict):
            self.note(path, f"must be a table, written [{path}]")
            return {}
        values = {}
        for key, value in table.items():
            where = join(path, key)
            if key not in parsers:
                self.note(where, (hints or {}).get(key) or _unknown(key, parsers))
                continue
            before = len(self.mistakes)
            expanded = value if parsers[key] is raw else self._expand(where, value)
            try:
                if len(self.mistakes) == before:
                    values[key] = parsers[key](expanded)
            except ValueError as error:
                self.note(where, error)
        return values

    def _expand(self, path: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._expand(join(path, key), item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expand(f"{path}[{index}]", item) for index, item in enumerate(value)]
        try:
            return expand(value, os.environ) if isinstance(value, str) else value
        except ValueError as error:
            self.note(path, error)
            return value


def raw(value: Any) -> Any:
    return value


def _unknown(key: str, parsers: Mapping[str, Parser]) -> str:
    tidy = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key.strip()).lower()
    other = _OTHER_TOOLS_KEYS.get(tidy)
    if other and other.split()[0] in parsers:
        return f"unknown key; did you mean {other}?"
    nearest = difflib.get_close_matches(tidy, parsers, n=1, cutoff=0.6)
    return f"unknown key; did you mean {nearest[0]}?" if nearest else f"unknown key; use {', '.join(parsers)}"

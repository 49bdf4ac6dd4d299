"""Finds and parses the file, and expands its variables."""

import os
import re
import tomllib
from collections.abc import Collection
from typing import Any, BinaryIO, NamedTuple

from mop.config.variables import Variables

DEFAULT_NAME = "mop.toml"
MAX_FILE_BYTES = 4 * 1024 * 1024
UNSEEN_SPACE = "[\u00a0\u202f\u200b\ufeff]"
_POSITION = re.compile(r"at line (\d+), column (\d+)")
_SYNTAX_HINTS = (
    ("[“”‘’]", "use straight quotes, not typographic ones"),  # noqa: RUF001
    (UNSEEN_SPACE, "the line has a no-break or invisible space; retype it"),
    (r'"[^"]*\\', "a backslash starts an escape; use forward slashes, or 'single quotes'"),
    (r"=\s*(True|False|TRUE|FALSE|yes|no|on|off)\s*(#|$)", "write true or false, in lower case"),
    (r"^\s*```", "remove the ``` lines, which belong to Markdown"),
    (r"^\s*(;|//)", "comments start with #"),
    (r"^\s*[\w.-]+\s*:", "write key = value"),
    (r"=\s*\d+,\d+\s*(#|$)", "write decimals with a point"),
    (r"=\s*(?!true|false|[-+]?[\d.]+\s*(#|$))[^\s\"'\[{]", 'text needs quotes, as in interval = "5s"'),
)


class ConfigError(Exception):
    """Every mistake found in one configuration."""

    def __init__(self, source: str, mistakes: list[str], env_files: Collection[str] = ()) -> None:
        super().__init__(source, mistakes)
        self.source, self.mistakes = source, mistakes
        self.env_files = env_files
        """Those that it names, where a mistake may be mended."""

    def __str__(self) -> str:
        if len(self.mistakes) == 1:
            return f"{self.source}: {self.mistakes[0]}"
        return "\n  ".join([f"{self.source} has {len(self.mistakes)} mistakes:", *self.mistakes])


def default_path() -> str:
    return os.environ.get("MOP_CONFIG") or DEFAULT_NAME


def read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            text = text_in(file, path, MAX_FILE_BYTES)
        return tomllib.loads(text)
    except FileNotFoundError:
        mistake = "no such file; name one with --config, or write one with `mop init`"
    except OSError as error:
        mistake = f"cannot be read: {error.strerror}"
    except tomllib.TOMLDecodeError as error:
        mistake = f"not valid TOML: {error}{_syntax_hint(text, str(error))}"
    raise ConfigError(path, [mistake])


def text_in(file: BinaryIO, name: str, most_bytes: int) -> str:
    if len(data := file.read(most_bytes + 1)) > most_bytes:
        raise ConfigError(name, [f"the file is over the limit of {most_bytes // 2**20} MiB"])
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1  # both leave out a BOM
        raise ConfigError(name, [f"line {line} is not UTF-8 text; save the file as UTF-8"]) from None


def _syntax_hint(text: str, error: str) -> str:
    """The line itself is never shown, since it may hold a password."""
    position = _POSITION.search(error)
    lines = text.split("\n")
    line = lines[int(position[1]) - 1 if position else -1]
    if "\0" in line:
        return "; save the file as UTF-8"
    if "\r" in line.rstrip("\r"):
        return "; lines must end with LF or CRLF, not CR alone"
    if "overwrite" in error or "twice" in error:
        return "; a key or table appears twice"
    return next((f"; {hint}" for pattern, hint in _SYNTAX_HINTS if re.search(pattern, line.rstrip())), "")


class StateDir(NamedTuple):
    path: str
    name: str
    """The path by way of any links that the shell has followed. It stays the same when one is moved."""


def absolute(path: str) -> str:
    """As the shell would name it: from inside a link to a release, through the link and not the release."""
    named = os.path.normpath(os.path.join(os.environ.get("PWD", ""), path))
    if os.path.isabs(named) and os.path.realpath(named) == os.path.realpath(path):
        return named
    return os.path.abspath(path)


def folder_of(path: str) -> str:
    return absolute(os.path.dirname(path) or ".")


def full_path(path: str) -> str:
    return os.path.join(folder_of(path), os.path.basename(path))


def state_dir_of(path: str, configured: str | None, variables: Variables) -> StateDir:
    configured = configured or variables.added.get("MOP_STATE_DIR")
    if not configured and (given := os.environ.get("MOP_STATE_DIR")):
        return StateDir(os.path.abspath(given), absolute(given))
    relative = os.path.expanduser(configured or ".mop")
    folders = os.path.dirname(os.path.abspath(path)), folder_of(path)
    return StateDir(*(os.path.normpath(os.path.join(folder, relative)) for folder in folders))


def read_state_dir(path: str) -> StateDir:
    """Reads that one key, so that commands work without the application's variables."""
    return _state_dir_in(path, read(path))


def guess_state_dir(path: str) -> StateDir:
    """Of a file that cannot be read."""
    return _state_dir_in(path, _salvage_state_dir(path))


def _state_dir_in(path: str, document: dict[str, Any]) -> StateDir:
    configured, variables = document.get("state_dir"), Variables(folder_of(path), {}, [])
    if document.keys() & {"env", "env_file"}:
        from mop.config import environment, tables

        environment.read_shared(reader := tables.Reader(variables.folder), document, full_path(path))
        variables = reader.variables
    try:
        expanded = variables.expand(configured).strip() if isinstance(configured, str) else ""
        if "\0" in expanded:
            raise ValueError("a path cannot hold a NUL character")
    except ValueError as error:
        raise ConfigError(path, [f"state_dir: {error}"]) from None
    return state_dir_of(path, expanded, variables)


def _salvage_state_dir(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            line = re.search(r"(?m)^[ \t]*state_dir\b.*", file.read(MAX_FILE_BYTES))
        return tomllib.loads(line[0]) if line else {}
    except (OSError, tomllib.TOMLDecodeError):
        return {}

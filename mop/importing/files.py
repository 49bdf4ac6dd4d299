"""Reads the files to import, and restates their paths for the place of the result."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from mop.config.file import UNSEEN_SPACE, ConfigError, text_in

MAX_BYTES = 1024 * 1024
MAX_FILES = 1000
MAX_LINES = MAX_LINE_LENGTH = 10_000
STDIN = "-"
_QUOTE_OR_COMMENT = re.compile(r""""[^"]*"|'[^']*'|(^|\s)[#;].*""")


@dataclass(frozen=True)
class Source:
    path: str
    text: str

    @property
    def name(self) -> str:
        return "stdin" if self.path == STDIN else self.path

    @property
    def folder(self) -> str:
        return os.path.dirname(os.path.abspath(self.path))

    def lines(self) -> Iterator[tuple[int, str]]:
        """With their numbers, and without blank lines and comments."""
        for number, line in enumerate(map(str.strip, self.text.split("\n")), 1):
            if line and not line.startswith("#"):
                yield number, line

    def mistake(self, line: int, text: str) -> ConfigError:
        return ConfigError(self.name, [f"line {line}: {text}"])


class Files:
    def __init__(self, destination: str) -> None:
        self._destination = os.path.realpath(destination)
        self._count = 0
        self.mode = 0o666
        """For the result, which holds their secrets: it is no more readable than any of them."""

    def read(self, path: str) -> Source:
        self._count += 1
        if self._count > MAX_FILES:
            raise ConfigError(path, [f"one import reads at most {MAX_FILES:,} files"])
        name = Source(path, "").name
        try:
            with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
                text = text_in(file, name, MAX_BYTES)
                self.mode &= stat.S_IMODE(os.fstat(file.fileno()).st_mode) | 0o600
        except OSError as error:
            raise ConfigError(name, [f"cannot be read: {error.strerror}"]) from None
        if "\0" in text:
            raise ConfigError(name, ["the file holds a NUL character; save it as UTF-8 text"])
        source = Source(path, text.replace("\r\n", "\n").replace("\r", "\n"))
        for number, words in source.lines():
            if number > MAX_LINES or len(words) > MAX_LINE_LENGTH:
                raise source.mistake(
                    number, f"the limit is {MAX_LINES:,} lines of {MAX_LINE_LENGTH:,} characters"
                )
            if re.search(UNSEEN_SPACE, _QUOTE_OR_COMMENT.sub("", words)):
                raise source.mistake(number, "it has a no-break or invisible space; retype it, or quote it")
        return source

    def from_destination(self, path: str) -> str:
        """Relative where the two share a folder, so that a project can be moved with its mop.toml."""
        target = PurePath(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if os.path.isdir(path):
            target = PurePath(os.path.realpath(path))
        if target.parts[:2] != PurePath(self._destination).parts[:2]:
            return target.as_posix()
        return PurePath(os.path.relpath(target, self._destination)).as_posix()

"""A script's process can read no zone file, so a call brings those of its argument that it has not had."""

import io
import zoneinfo
from importlib import import_module
from pathlib import Path
from typing import Self

known: dict[str, zoneinfo.ZoneInfo] = {}
"""In a script's process."""


class _Zone(zoneinfo.ZoneInfo):
    """A zone that was made from data refuses to be copied, and `dataclasses.asdict` copies."""

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__


def read(key: str) -> bytes:
    """From where `ZoneInfo` found it when the worker received the argument."""
    folders = *zoneinfo.TZPATH, import_module("tzdata.zoneinfo").__path__[0]
    return next(filter(Path.is_file, (Path(folder, key) for folder in folders))).read_bytes()


def learn(files: dict[str, bytes]) -> None:
    known.update({key: _Zone.from_file(io.BytesIO(data), key) for key, data in files.items()})

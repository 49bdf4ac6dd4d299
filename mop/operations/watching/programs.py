"""Which files a command depends on, as far as its words tell."""

import contextlib
import os
import re
from typing import NamedTuple

from mop.config.application import Config
from mop.config.programs import find
from mop.config.workers import WorkerConfig

_SCRIPTS = (".py", ".sh", ".bash", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".php", ".lua", ".R", ".jar")
_OUTPUTS = (".log", ".out", ".err", ".pid", ".lock", ".db", ".sqlite", ".sqlite3", ".rdb", ".jsonl")
_BETWEEN_WORDS = re.compile(r">+\s*\S+|[\s=;&|()<'\"]")
_PYTHON = re.compile(r"(python|pypy)[\d.]*")


class Program(NamedTuple):
    code: set[str]
    data: set[str]
    """The other files that it names. It may be what writes them."""
    is_python: bool
    directory: str


def import_roots(config: Config) -> list[str]:
    return [
        os.path.realpath(os.path.join(config.folder, entry))
        for entry in ("", *config.surroundings.pythonpath)
    ]


def survey(worker: WorkerConfig, config: Config) -> Program:
    folder = os.path.realpath(os.path.join(config.folder, worker.settings["directory"] or ""))
    words = [word for one in worker.settings["command"] for word in _words(one)]
    code, data, is_python = set(), set(), False
    for before, word in zip(["", *words], words, strict=False):
        path = os.path.join(folder, word)
        program = find(word, folder, worker.variables)
        is_python |= bool(_PYTHON.fullmatch(os.path.basename(word)) or (program and _is_python(program)))
        if before == "-m":
            stems = (os.path.join(root, *word.split(".")) for root in (folder, *import_roots(config)))
            code |= {
                stem + end for stem in stems for end in (".py", "/__main__.py") if os.path.isfile(stem + end)
            }
        elif (
            word.endswith(_OUTPUTS)
            or os.path.isdir(path)
            or (program and not word.endswith(_SCRIPTS) and _is_installed(program, config))
        ):
            continue
        elif word.endswith(_SCRIPTS) or os.access(path, os.X_OK):
            code.add(os.path.realpath(path))
        elif not word.startswith(("/dev/", "/proc/")):
            data.add(path)
    return Program(code, data, is_python or any(path.endswith(".py") for path in code), folder)


def _words(argument: str) -> list[str]:
    """It may be a name with spaces, an option with its value, or a line for a shell."""
    return [word for word in dict.fromkeys([argument, *_BETWEEN_WORDS.split(argument)]) if word]


def _is_python(program: str) -> bool:
    with contextlib.suppress(OSError), open(program, "rb") as file:
        # pip's launcher for an interpreter with a long path is a shell script.
        return bool(re.match(rb"#!(/bin/sh\n'''exec')?.*python", file.read(1024)))
    return False


def _is_installed(program: str, config: Config) -> bool:
    folder = os.path.realpath(os.path.dirname(program))
    in_a_venv = os.path.exists(os.path.join(folder, os.pardir, "pyvenv.cfg"))
    return in_a_venv or not f"{folder}/".startswith(f"{os.path.realpath(config.folder)}/")

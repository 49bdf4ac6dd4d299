"""The keys of a worker that has a `command`."""

import os
import re
import shutil
import signal
from typing import TYPE_CHECKING, Any

from mop.config import values
from mop.config.environment import Surroundings, own_variables
from mop.config.tables import Parser, PerReplica, Reader, join, raw
from mop.config.variables import for_replica

if TYPE_CHECKING:
    from mop.config.users import User


def _stop_signal(value: object) -> int:
    name = "SIG" + str(value).strip().upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ or name in ("SIGSTOP", "SIGCONT"):
        raise ValueError(f'{value!r} is no signal that ends a program; use a name such as "TERM" or "QUIT"')
    return int(signal.Signals[name])


def _user(value: object) -> "User":
    from mop.config.users import user

    return user(value)


def _left_as_text(check: Parser) -> PerReplica:
    def parse(value: object) -> object:
        check(for_replica(value, 0))
        return value

    return PerReplica(parse)


_COMMAND = PerReplica(values.command, splits_text=True)
KEYS: dict[str, Parser] = {"command": _COMMAND, "probe": raw, "stop_signal": _stop_signal, "user": _user}
_PROBES: dict[str, Parser] = {
    "tcp": _left_as_text(values.address),
    "http": _left_as_text(values.url("http", "https")),
    "command": _COMMAND,
}


def read(
    reader: Reader, path: str, found: dict[str, Any], shared: Surroundings, *, scheduled: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings of the worker that stands for it, and the variables that it has beyond `shared`."""
    if "settings" in found:
        reader.note(join(path, "settings"), "a command cannot read settings; use env or its arguments")
    if "template" in found:
        reader.note(join(path, "template"), "is only for a worker with a target; a program cannot be forked")
    if scheduled and "max_memory" in found:
        reader.note(
            join(path, "max_memory"),
            "applies between cycles, when a scheduled program is not running; use memory_limit",
        )
    probe = _read_probe(reader, join(path, "probe"), found["probe"], scheduled) if "probe" in found else None
    inherited, user, directory = dict(shared.variables), found.get("user"), found.get("directory")
    env = {name: value for name, value in reader.variables.added.items() if inherited.get(name) != value}
    if user:
        env |= {name: value for name, value in user.variables.items() if name not in reader.variables.shared}
    if directory:
        directory = os.path.expanduser(re.sub("^~(?=/|$)", lambda _: user.home if user else "~", directory))
    settings = {"command": found.get("command"), "probe": probe, "directory": directory}
    return settings | {"ids": user.ids if user else {}}, env | own_variables(reader)


def _read_probe(reader: Reader, path: str, table: object, scheduled: bool) -> dict[str, Any]:
    before = len(reader.mistakes)
    probe = reader.table(path, table, _PROBES)
    if len(probe) != 1 and len(reader.mistakes) == before:
        reader.note(path, "needs exactly one of tcp, http and command")
    if scheduled:
        reader.note(path, "is for a program that keeps running, not one with cron, interval or once")
    return probe


def find(program: str, directory: str, variables: dict[str, str]) -> str | None:
    """As a shell in that directory would."""
    entries = variables.get("PATH", os.environ.get("PATH", os.defpath)).split(os.pathsep)
    search = os.pathsep.join(os.path.join(directory, entry) for entry in entries)
    return shutil.which(os.path.join(directory, program) if "/" in program else program, path=search)


def check(
    reader: Reader, path: str, command: list[str] | None, directory: str | None, variables: dict[str, str]
) -> None:
    """That the program of the table at `path` is there, if it has one."""
    directory = os.path.join(reader.folder, directory or "")
    if command and not find(command[0], directory, variables):
        reader.note(join(path, "command"), _why_not_found(command[0], directory))


def _why_not_found(program: str, directory: str) -> str:
    file = os.path.join(directory, program)
    if "/" in program and os.path.exists(file):
        return f"{program!r} is not an executable file; try `chmod +x`"
    if " " in program.strip():
        return f"no program is named {program.split()[0] + ' ...'!r}; make each argument an item"
    if "/" not in program:
        hint = f"; for the file of that name, write ./{program}" if os.path.isfile(file) else ""
        return f"the program {program!r} was not found on PATH{hint}"
    return f"the program {program!r} was not found{'' if os.path.isabs(program) else ' in ' + directory}"

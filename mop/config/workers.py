"""One worker's table."""

import json
import os
import re
import signal
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from typing import Any

from ipc import codec
from ipc.calls import Describe, Description
from mop.config import endings, environment, log_files, programs, values
from mop.config.environment import Surroundings
from mop.config.log_files import LogFile
from mop.config.options import SCHEDULES, merge, option_parsers, with_first_count
from mop.config.tables import Parser, PerReplica, Reader, join
from mop.config.variables import for_replica, is_numbered
from mop.core.policy import Policy, Range, Tier
from mop.events.origin import PARENT
from worker_runtime.system import linux

OPTIONS = option_parsers(linux.allowed_cpus)
"""These may be class attributes too."""

RESERVED_NAMES = ("admin", "http", "scripts")
IMPORT_KEYS: dict[str, Parser] = {
    "settings": PerReplica(values.settings),
    **environment.KEYS,
    "directory": values.text,
    "template": values.boolean,
}
"""These are needed before the import, so only the file has them."""
_KEYS = {"target": values.worker_target, **IMPORT_KEYS, **OPTIONS, **endings.KEYS, **log_files.KEYS}
_CYCLE, _SERVICE = "mop.builtins.command:Cycle", "mop.builtins.command:Service"


@dataclass(frozen=True)
class WorkerConfig:
    name: str
    target: str
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    env: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """On top of `surroundings`. This and `settings` may hold `Numbered` text."""
    stop_signal: int = signal.SIGTERM
    tier: Tier = Tier.USER
    listen: tuple[str, int] | None = None
    wraps: str | None = None
    template: bool | None = None
    log_file: LogFile | None = field(default=None, compare=False)
    directory: str | None = None
    surroundings: Surroundings = field(default=Surroundings(), repr=False, compare=False)
    _compared: str = field(init=False, repr=False)
    """The settings and variables as text, since 1 equals true, and nan equals nothing."""

    def __post_init__(self) -> None:
        given: list[object] = [self.settings]
        if self.tier is Tier.USER:  # admin and scripts run nothing that could read the variables
            given += [self.variables, self.surroundings.pythonpath]
        samples = [for_replica(given, replica) for replica in range(1 + is_numbered(given))]
        object.__setattr__(self, "_compared", json.dumps(samples, sort_keys=True, default=repr))

    @property
    def variables(self) -> dict[str, str]:
        """All that the file gives it."""
        return dict(self.surroundings.variables) | self.env

    @property
    def module(self) -> str:
        """The one that has the user's code, if any does."""
        return (self.wraps or self.target).partition(":")[0]

    @property
    def has_numbered_values(self) -> bool:
        return is_numbered([self.settings, self.env])

    def interpreter_env(self, replica: int) -> dict[str, str]:
        """A worker that has any needs an interpreter of its own."""
        return {} if self.runs_program else for_replica(self.env, replica)

    @property
    def runs_program_each_cycle(self) -> bool:
        return self.target == _CYCLE

    @property
    def runs_program(self) -> bool:
        return self.target in (_CYCLE, _SERVICE)

    @property
    def keeps_a_program_running(self) -> bool:
        return self.target == _SERVICE

    @property
    def is_job(self) -> bool:
        return self.policy_before_import().is_job

    @property
    def built_in(self) -> bool:
        return self.name in RESERVED_NAMES

    def wants_template(self, prepares: bool) -> bool:
        return prepares and not self.has_numbered_values if self.template is None else self.template

    def differs_only_in_replicas(self, other: "WorkerConfig") -> bool:
        """Or not at all."""
        mine, others = (replace(one, options=one.options | {"replicas": None}) for one in (self, other))
        return mine == others

    def describe_request(self, replica: int | None = None, *, fresh: bool = False) -> Describe:
        """With no replica it is for a template, which gets only the settings that all replicas share."""
        settings = self.settings | {"env": self.env} if self.runs_program else self.settings
        if replica is None:
            settings = {key: value for key, value in settings.items() if not is_numbered(value)}
        encoded = codec.encode(for_replica(settings, replica or 0))
        return Describe(self.target, encoded, list(OPTIONS), self.wraps, fresh)

    def missing_programs(self, folder: str) -> list[str]:
        reader = Reader(folder)
        if self.runs_program:
            self.check_programs(reader)
        return reader.mistakes

    def check_programs(self, reader: Reader) -> None:
        path, directory = join("workers", self.name), self.settings["directory"]
        probe = self.settings["probe"] or {}
        if _has_directory(reader, path, directory):
            programs.check(reader, path, self.settings["command"], directory, self.variables)
            programs.check(reader, join(path, "probe"), probe.get("command"), directory, self.variables)

    def policy_before_import(self) -> Policy:
        plain = {key: value for key, value in self.options.items() if key not in ("cron", "timezone")}
        return Policy(**{**with_first_count(plain), "passive": True}, tier=self.tier, built_in=self.built_in)

    def policy(self, description: Description, zone: tzinfo | None) -> Policy:
        """Raises ConfigError for a bad class attribute, or a schedule with nothing to run."""
        merged = merge(self.target, self.options, description, zone, OPTIONS)
        return Policy(**merged, tier=self.tier, built_in=self.built_in)


def read_worker(reader: Reader, name: str, table: object, hints: dict[str, str]) -> WorkerConfig:
    path = join("workers", name)
    if name in RESERVED_NAMES:
        reader.note(path, f"the name is reserved for the built-in worker, which [{name}] sets up")
    elif name == PARENT.worker:
        reader.note(path, "the name is reserved for MOP's own lines in the log")
    elif not re.fullmatch(r"[^\s/\x00-\x1f\x7f-][^/\x00-\x1f\x7f]{0,199}", name):
        reader.note(path, "a name has 1 to 200 characters, no slash, and no leading space or dash")
    shared = environment.surroundings(reader)
    with environment.of_worker(reader, path, name, table):
        return _read_table(reader, name, table, hints, shared)


def _read_table(
    reader: Reader, name: str, table: object, hints: dict[str, str], shared: Surroundings
) -> WorkerConfig:
    path = join("workers", name)
    found = reader.table(path, table, _KEYS | programs.KEYS, hints)
    written = table if isinstance(table, dict) else {"target": None}
    if ("target" in written) == ("command" in written):
        reader.note(path, 'needs either target = "module:attribute" or command = "program ..."')
    if all(key in written for key in SCHEDULES):
        reader.note(path, "has both cron and interval; keep one")
    options = {key: value for key, value in found.items() if key in OPTIONS or key in endings.KEYS}
    log_file = log_files.take(reader, path, found)
    on_request = found.get("passive") and not written.keys() & {"probe", "restart"}
    in_cycles = bool(written.keys() & SCHEDULES or found.get("once") or on_request)
    endings.check(reader, path, found, keeps_a_program_running="command" in written and not in_cycles)
    if "command" in written:
        refuse_a_range(reader, path, found)
        settings, env = programs.read(reader, path, found, shared, scheduled=in_cycles)
        target, number = _CYCLE if in_cycles else _SERVICE, found.get("stop_signal", signal.SIGTERM)
        worker = WorkerConfig(
            name, target, options, settings, env, stop_signal=number, log_file=log_file, surroundings=shared
        )
        worker.check_programs(reader)
        return worker
    for key in sorted(written.keys() & programs.KEYS.keys()):
        reader.note(join(path, key), "is only for a worker with a command")
    imported = import_fields(reader, path, found)
    return WorkerConfig(name, found.get("target", ""), options, log_file=log_file, **imported)


def import_fields(reader: Reader, path: str, found: dict[str, Any]) -> dict[str, Any]:
    """Those of a WorkerConfig that `IMPORT_KEYS` set, while `reader` sees the worker's variables."""
    env, directory = environment.own_variables(reader), found.get("directory")
    directory = directory and os.path.expanduser(directory)
    _has_directory(reader, path, directory)
    if found.get("template") and is_numbered(env):
        reader.note(
            join(path, "template"), "cannot be true with ${replica} in env: a template has one environment"
        )
    return {
        "settings": found.get("settings", {}),
        "env": env,
        "template": found.get("template"),
        "directory": directory,
        "surroundings": environment.surroundings(reader),
    }


def _has_directory(reader: Reader, path: str, directory: str | None) -> bool:
    if directory and not os.path.isdir(full := os.path.join(reader.folder, directory)):
        reader.note(join(path, "directory"), f"there is no folder {full}")
        return False
    return True


def refuse_a_range(reader: Reader, path: str, found: dict[str, Any]) -> None:
    if isinstance(found.get("replicas"), Range):
        reader.note(
            join(path, "replicas"), "cannot be a range here, since MOP sees no work waiting; give a number"
        )

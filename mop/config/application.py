"""The whole file."""

import importlib.util
import logging
import os
import sys
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any

from mop.config import environment, file, log_files, values
from mop.config.alerts import AlertsConfig, read_alerts
from mop.config.built_in import BUILT_IN_READERS
from mop.config.environment import Surroundings
from mop.config.file import ConfigError
from mop.config.log_files import LogFile
from mop.config.routes import Broker, CronRoute, read_broker, read_cron_routes, read_routes
from mop.config.tables import Parser, Reader, join, raw
from mop.config.workers import OPTIONS, WorkerConfig, read_worker
from mop.core.policy import HealthPolicy
from worker_runtime.route import Item

_KEYS: dict[str, Parser] = {
    "name": values.text,
    "timezone": values.timezone,
    "state_dir": values.text,
    "preload": values.modules,
    "start_method": values.one_of("forkserver", "spawn"),
    "shutdown_timeout": values.positive_duration,
    "history_retention": values.positive_duration,
    "shared_memory": values.memory,
    "log_level": values.log_level,
    "log_format": values.one_of("text", "json"),
}
_READ_FIRST = {**environment.KEYS, "pythonpath": raw}
_TABLES = dict.fromkeys(("workers", "health", "bus", "broker", "routes", "alerts", *BUILT_IN_READERS), raw)
_HEALTH: dict[str, Parser] = {"interval": values.positive_duration, "threshold": values.at_least(1)}
_BUS = {"url": values.url("redis", "rediss", "unix")}
_MISPLACED = dict.fromkeys(
    ("target", "command", "user", "directory", *OPTIONS), "belongs under a [workers.NAME] line"
)
_TOO_LOW = dict.fromkeys(
    (*_KEYS, "pythonpath"), "belongs at the top of the file, before the first [table] line"
)
_OWN_PACKAGES = ("mop", "ipc", "worker_runtime")


@dataclass(frozen=True)
class Config:
    path: str
    name: str
    state_dir: str
    state_dir_name: str
    workers: dict[str, WorkerConfig]
    health: HealthPolicy
    timezone: tzinfo | None = None
    preload: list[str] = field(default_factory=list)
    start_method: str = "forkserver" if sys.platform == "linux" else "spawn"
    shutdown_timeout: float | None = None
    history_retention: float = 30 * 86400.0
    shared_memory: int | None = None
    log_level: int = logging.INFO
    log_format: str = "text"
    log_file: LogFile | None = None
    broker: Broker = field(default_factory=Broker)
    alerts: AlertsConfig = field(default_factory=AlertsConfig)
    routes: dict[str, list[Item]] = field(default_factory=dict)
    cron_routes: dict[str, CronRoute] = field(default_factory=dict)
    bus_url: str | None = field(default=None, repr=False)
    surroundings: Surroundings = field(default=Surroundings(), repr=False)
    drawn_on: list[object] = field(default_factory=list, repr=False)
    """What file variables and defaults have given."""
    env_files: set[str] = field(default_factory=set)
    exit_with: str | None = None
    """This and `watch` are from the command line."""
    watch: bool = False

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    def private_values(self) -> list[object]:
        return [
            # A path is no secret, though it may lead to one, or be that of PWD.
            {name: value for name, value in os.environ.items() if not _is_a_path(value)},
            dict(self.surroundings.variables),
            self.drawn_on,
            self.bus_url,
            self.broker.urls,
            self.alerts.private_values(),
            *([worker.settings, worker.variables] for worker in self.workers.values()),
        ]


def _is_a_path(value: str) -> bool:
    return os.path.isabs(value) and os.path.exists(value)


def load(path: str) -> Config:
    return from_document(file.read(path), path)


def from_document(document: dict[str, Any], path: str) -> Config:
    folder = file.folder_of(path)
    reader = Reader(folder)
    environment.read_shared(reader, document, file.full_path(path))
    found = reader.table("", document, _KEYS | _READ_FIRST | log_files.KEYS | _TABLES, _MISPLACED)
    found["log_file"] = log_files.take(reader, "", found)
    tables = {key: found.pop(key) for key in _TABLES | _READ_FIRST if key in found}
    health = HealthPolicy(**reader.table("health", tables.get("health", {}), _HEALTH))
    workers = _read_workers(reader, tables.get("workers", {}))
    for name, read_built_in in BUILT_IN_READERS.items():
        if name in tables:
            workers[name] = read_built_in(reader, tables[name])
    for name in workers:
        other, _, replica = name.rpartition(".")
        if other in workers and replica.isdecimal():
            reader.note(
                join("workers", name), f"the name also means replica {replica} of {other}; choose another"
            )
    if "admin" in tables and "http" in tables and workers["admin"].listen == workers["http"].listen:
        reader.note("http.listen", "is the same as admin.listen")
    if not tables.get("workers") and not tables.keys() & {"http", "scripts"}:
        reader.note("workers", 'there are none; add a [workers.NAME] table with target = "module:attribute"')
    if "bus" in tables:
        found["bus_url"] = reader.table("bus", tables["bus"], _BUS).get("url")
        _check_server(reader, "bus", document, module="redis", extra="redis")
    if "broker" in tables:
        found["broker"] = read_broker(reader, tables["broker"], found.get("name", ""))
        _check_server(reader, "broker", document, module="pika", extra="rabbitmq")
    found["alerts"] = read_alerts(reader, tables.get("alerts", {}))
    found["routes"] = read_routes(reader, tables.get("routes", {}))
    found["cron_routes"] = read_cron_routes(reader, tables.get("routes"), found.get("timezone"))
    for entry in ("", *reader.pythonpath):
        _check_shadowing(reader, entry)
    if reader.mistakes:
        raise ConfigError(path, reader.mistakes, reader.env_files)
    found.setdefault("name", os.path.basename(folder) or "mop")
    variables = reader.variables
    found["state_dir"], found["state_dir_name"] = file.state_dir_of(path, found.get("state_dir"), variables)
    found["surroundings"] = environment.surroundings(reader)
    found["env_files"] = reader.env_files
    found["drawn_on"] = [{"secret": list(variables.file_values.values())}, *variables.defaults]
    return Config(path=file.full_path(path), workers=workers, health=health, **found)


def _read_workers(reader: Reader, table: object) -> dict[str, WorkerConfig]:
    if not isinstance(table, dict) or isinstance(table.get("target"), str):
        reader.note("workers", "give each worker a table with its name, written [workers.NAME]")
        return {}
    return {name: read_worker(reader, name, entry, _TOO_LOW) for name, entry in table.items()}


def _check_server(reader: Reader, table: str, document: dict[str, Any], module: str, extra: str) -> None:
    if not isinstance(document[table], dict) or "url" not in document[table]:
        return
    if "name" not in document:
        reader.note("name", f"is required with {table}.url: instances of the same name work together")
    if importlib.util.find_spec(module) is None:
        reader.note(f"{table}.url", f"needs the extra `{extra}`; install it with: pip install {module}")


def _check_shadowing(reader: Reader, entry: str) -> None:
    """A worker that imported such a module would silently get MOP's."""
    folder = reader.variables.path(entry)
    if os.path.realpath(folder) == os.path.realpath(os.path.join(__file__, "..", "..", "..")):
        return
    for package in _OWN_PACKAGES:
        for name in (f"{package}.py", f"{package}/__init__.py"):
            if os.path.isfile(os.path.join(folder, name)):
                mistake = f"MOP has a package named {package}, which would hide this one; rename it"
                reader.note(os.path.join(entry, name), mistake)

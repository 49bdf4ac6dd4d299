"""The scripts that are being served. Their records live in the parent, so they outlast this process."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from ipc import requests
from mop.builtins.scripts.sandbox import ScriptProcess, Template, TemplateLost
from worker_runtime.client.spaces import Space
from worker_runtime.client.transport import Transport
from worker_runtime.errors import Error, Invalid, NotFound, RemoteError

MAX_SCRIPTS = 1000
MAX_SOURCE_BYTES = 1024 * 1024
MAX_PROCESSES = 100


@dataclass
class Record:
    """As status shows it. Version 0 has never loaded."""

    file: str
    from_folder: bool
    version: int = 0
    digest: str | None = None
    kind: str | None = None
    broken: str | None = None
    """Why its latest text was not taken."""
    last_error: str | None = None


class Library:
    def __init__(self, make_template: Callable[[], Template], parent: Transport, log: logging.Logger) -> None:
        self._make_template, self._template, self._log = make_template, make_template(), log
        self._shown, self._sources = Space(parent, requests.SCRIPTS), Space(parent, requests.SCRIPT_SOURCES)
        self.records = {name: Record(**self._shown.get(name)) for name in self._shown.keys()}  # noqa: SIM118
        self._processes: dict[str, ScriptProcess] = {}
        """Least recently used first."""

    def offer(self, name: str, file: str, source: bytes, *, from_folder: bool) -> None:
        """Serve this text from now on. If it does not load, raises, and the last good one goes on serving."""
        if name not in self.records and len(self.records) >= MAX_SCRIPTS:
            raise Invalid(f"{file}: there are {MAX_SCRIPTS:,} scripts already")
        record = self.records.get(name) or Record(file, from_folder)
        digest = hashlib.sha256(source).hexdigest()[:12]
        if digest != record.digest:
            if len(source) > MAX_SOURCE_BYTES:
                raise Invalid(f"{file}: it is over the limit of 1 MiB")
            process = self._start(name, file, source)
            self._sources.put(name, source)
            self._keep(name, process)
            record.version, record.digest, record.kind = record.version + 1, digest, process.kind
            record.last_error = None
            self._log.info("%s is at version %d", file, record.version)
        elif record.broken:  # the edit was undone
            record.last_error = None
        record.file, record.from_folder, record.broken = file, from_folder, None
        self._save(name, record)

    def note_broken(self, name: str, file: str, why: str) -> None:
        record = self.records.get(name) or Record(file, from_folder=True)
        record.broken = record.last_error = why
        self._log.error("%s%s", why, f"; version {record.version} goes on serving" if record.version else "")
        if name in self.records or len(self.records) < MAX_SCRIPTS:
            self._save(name, record)

    def remove(self, name: str) -> None:
        self._log.info("%s is gone", self.records.pop(name).file)
        self._shown.delete(name)
        self._sources.delete(name)
        if process := self._processes.pop(name, None):
            process.close()

    def run(self, name: str, argument: object) -> Any:
        record = self.records.get(name)
        if record is None:
            raise NotFound(f"there is no script named {name!r}")
        if not record.version:
            raise RemoteError(f"no version of this script has loaded: {record.broken}")
        try:
            process = self._processes.pop(name, None)
            if process is None or not process.is_usable():
                process = self._start(name, record.file, self._sources.get(name))
            self._keep(name, process)
            return process.call(argument)
        except Error as error:
            if record.last_error != (summary := error.args[0]):
                record.last_error = summary
                self._save(name, record)
            raise

    def close(self) -> None:
        self._template.close()

    def _start(self, name: str, file: str, source: bytes) -> ScriptProcess:
        def on_print(text: str) -> None:
            self._log.info("%s: %s", name, text)

        try:
            return ScriptProcess(self._template, file, source, on_print)
        except TemplateLost:
            self._template.close()
            self._template, self._processes = self._make_template(), {}
            return ScriptProcess(self._template, file, source, on_print)

    def _keep(self, name: str, process: ScriptProcess) -> None:
        if old := self._processes.pop(name, None):
            old.close()
        self._processes[name] = process
        if len(self._processes) > MAX_PROCESSES:
            self._processes.pop(next(iter(self._processes))).close()

    def _save(self, name: str, record: Record) -> None:
        self.records[name] = record
        self._shown.put(name, asdict(record))

"""Which worker has imported which file, as their processes report it."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable

from ipc.imports import Imported, pipe_path
from mop.operations.watching.sources import with_packages
from mop.replicas.supervisor import Supervisor


class Imports:
    def __init__(self, supervisor: Supervisor, on_report: Callable[[Imported], None]) -> None:
        self._supervisor, self._on_report = supervisor, on_report
        self._latest: dict[str, dict[str, Imported]] = {}
        self._unread = b""
        path = pipe_path(supervisor.factory.short_state_dir)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        supervisor.loop.watch(self._pipe, self.catch_up)

    def catch_up(self) -> None:
        with contextlib.suppress(BlockingIOError):
            *lines, self._unread = (self._unread + os.read(self._pipe, 64 * 1024)).split(b"\n")
            for report in (Imported(*json.loads(line)) for line in lines):
                files = self._latest.setdefault(report.worker, {})
                if report.incarnation >= files.get(report.path, report).incarnation:
                    files[report.path] = report
                self._on_report(report)

    def files(self, mentions: dict[str, set[str]]) -> dict[str, set[str]]:
        """Each Python worker's own.

        All processes have the preloaded modules, so one of those belongs to the workers whose code
        mentions it. One that none mentions is there for what its import does, and belongs to all.
        """
        workers = self._supervisor.config.workers
        self._latest = {name: self._latest[name] for name in workers.keys() & self._latest.keys()}
        own, preloaded = {}, {}
        for name, worker in workers.items():
            if not worker.runs_program and (worker.wraps or not worker.built_in):
                reports = self._current(name)
                preloaded[name] = {one.module: one.path for one in reports if one.preloaded}
                target = with_packages(worker.module)
                first = [one.path for one in reports if not one.preloaded or one.module in target]
                own[name] = _reach(first, preloaded[name], mentions)
        claimed = {path for paths in own.values() for path in paths}
        return {
            name: own[name] | _reach(set(modules.values()) - claimed, modules, mentions)
            for name, modules in preloaded.items()
        }

    def _current(self, worker: str) -> list[Imported]:
        """From its running processes and any later ones, such as a trial that failed. Or from its last."""
        reports, supervisor = self._latest.get(worker, {}).values(), self._supervisor
        live = [number for number, driver in supervisor.by_incarnation.items() if driver.name == worker]
        oldest = min([*live, max((one.incarnation for one in reports), default=0)])
        return [one for one in reports if one.incarnation >= oldest]


def _reach(first: Iterable[str], modules: dict[str, str], mentions: dict[str, set[str]]) -> set[str]:
    found, waiting = set(), list(first)
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += [modules[name] for name in mentions.get(path, set()) & modules.keys()]
    return found

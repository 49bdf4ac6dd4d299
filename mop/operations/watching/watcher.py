"""Decides whom a save concerns, and restarts them or reloads."""

import math
import os
import time
from collections import Counter
from functools import partial

from ipc.imports import Imported
from mop.core.application import State
from mop.events.application import CodeRefused, CodeSaved, WatchFailed, WatchIgnoring
from mop.events.origin import Origin
from mop.operations.control import Control
from mop.operations.reloading import Reloading
from mop.operations.watching.disk import Disk, Known, Saves
from mop.operations.watching.imports import Imports
from mop.replicas.supervisor import Supervisor
from worker_runtime.errors import Error

_ECHO_WITHIN, _MOST_ECHOES = 2.0, 3


class Watcher:
    def __init__(self, supervisor: Supervisor, control: Control, reloading: Reloading) -> None:
        self._supervisor, self._control, self._reloading = supervisor, control, reloading
        self._loop, self._events = supervisor.loop, supervisor.events
        self._due: dict[str, set[str]] = {}
        """Workers to restart, with the saves that call for it."""
        self._failed: set[str] = set()
        self._restarted_at: dict[str, float] = {}
        """Infinite during a restart."""
        self._echoes = Counter[str]()
        self._reload_is_due = self._is_reloading = self._reload_has_failed = False
        self._imports = Imports(supervisor, self._on_import)
        self._disk = Disk(
            supervisor.config,
            lambda saves: self._loop.soon_from_thread(partial(self._on_saves, saves)),
            lambda why: self._loop.soon_from_thread(partial(self._events.emit, WatchFailed(why))),
        )
        self.close = self._disk.close
        supervisor.on_reconfigured.append(self._follow_the_file)
        supervisor.on_change.append(self._advance)

    def _on_import(self, report: Imported) -> None:
        known = self._disk.imported.get(report.path)
        if known is None or report.preloaded > known.preloaded:
            self._disk.imported[report.path] = Known(report.module, report.time, report.preloaded)
            self._disk.must_look.set()

    def _follow_the_file(self) -> None:
        config = self._disk.config = self._supervisor.config
        self._disk.settings_files = {config.path, *config.env_files, *self._reloading.env_files}
        self._disk.must_look.set()

    def _on_saves(self, saves: Saves) -> None:
        self._imports.catch_up()
        config, files = self._supervisor.config, self._imports.files(saves.mentions)
        code = {path for path in saves.paths if path.endswith(".py")}
        # What a failure lacked may be a module that nobody has imported yet.
        new_code = code.difference(*files.values())
        if saves.paths & self._disk.settings_files or (self._reload_has_failed and code):
            self._reload_is_due = True
        for name, program in saves.programs.items():
            if name in config.workers:
                all_along = program.is_python and not config.workers[name].runs_program_each_cycle
                data = {path for path in program.data & saves.paths if not self._is_echo(name, path)}
                files[name] = program.code | data | (saves.project | code if all_along else set())
        for name, own in files.items():
            may_mend = new_code if name in self._failed and name not in saves.programs else set()
            if saved := saves.paths & own | may_mend:
                self._on_saved(name, saved, own, saves)
        self._advance()

    def _is_echo(self, worker: str, path: str) -> bool:
        """Whether the program itself must be writing it, since it changes after every restart."""
        prompt = self._loop.now - self._restarted_at.get(worker, -math.inf) < _ECHO_WITHIN
        self._echoes[path] = self._echoes[path] + 1 if prompt else 0
        if self._echoes[path] < _MOST_ECHOES:
            return False
        if path not in self._disk.outputs:
            self._disk.outputs.add(path)
            self._events.emit(WatchIgnoring(Origin(worker), self._shown(path)))
        return True

    def _on_saved(self, worker: str, saved: set[str], own: set[str], saves: Saves) -> None:
        """The trial import would miss a mistake in a lazily imported module, or in a program."""
        if self._is_stopped(worker):
            # At its start it reads its own files anew, but not the preloaded ones.
            imported = self._disk.imported
            if not any(imported[path].preloaded for path in saved & imported.keys()):
                return
        mentioned = {name.rpartition(".")[2] for path in own for name in saves.mentions.get(path, ())}
        named = saves.programs[worker].code if worker in saves.programs else ()
        broken = [
            f"{self._shown(path)}: {error}"
            for path, error in sorted(saves.broken.items())
            if path in own and (path in saved or path in named or _last_name(path) in mentioned)
        ]
        if broken:
            self._due.pop(worker, None)
            self._failed.add(worker)
            self._events.emit(CodeRefused(Origin(worker), "nothing was restarted: " + "\n".join(broken)))
        else:
            self._due.setdefault(worker, set()).update(saved)

    def _advance(self) -> None:
        if self._supervisor.application.state is not State.RUNNING or self._is_reloading:
            return
        if self._reload_is_due:
            self._reload_is_due, self._is_reloading = False, True
            self._disk.settings_read_at = time.time()
            self._reloading.begin(partial(self._reloaded, False), partial(self._reloaded, True))
            return
        for worker in list(self._due):
            if worker not in self._supervisor.config.workers:
                del self._due[worker]
            elif self._restarted_at.get(worker) != math.inf and not self._is_stopped(worker):
                self._restarted_at[worker] = math.inf
                self._failed.discard(worker)
                self._events.emit(CodeSaved(Origin(worker), sorted(map(self._shown, self._due.pop(worker)))))
                ended = partial(self._restarted, worker)
                self._control.begin_restart(worker, ended, ended)

    def _reloaded(self, has_failed: bool, outcome: object) -> None:
        self._is_reloading, self._reload_has_failed = False, has_failed
        self._follow_the_file()
        self._loop.soon(self._advance)

    def _restarted(self, worker: str, error: Error | None) -> None:
        self._restarted_at[worker] = self._loop.now
        if error and not self._is_stopped(worker) and not self._supervisor.application.draining:
            self._failed.add(worker)
            self._events.emit(CodeRefused(Origin(worker), str(error)))
        self._loop.soon(self._advance)

    def _is_stopped(self, worker: str) -> bool:
        group = self._supervisor.application.groups.get(worker)
        return group is None or group.is_off

    def _shown(self, path: str) -> str:
        folder = self._supervisor.config.folder
        return path.removeprefix(f"{folder}/").removeprefix(f"{os.path.realpath(folder)}/")


def _last_name(path: str) -> str:
    return os.path.basename(path.removesuffix(".py").removesuffix("/__init__"))

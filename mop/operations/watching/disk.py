"""Finds out, on a thread, which files were saved. A notice from the kernel only says when to look."""

import contextlib
import hashlib
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from mop.config.application import Config
from mop.operations.watching import programs, sources
from mop.operations.watching.programs import Program

MOST_FOLDERS = 5000
_MOST_BYTES_TO_COMPARE = 16 * 1024 * 1024
_NEVER_CODE = ("__pycache__", "node_modules", "site-packages")
_QUIET, _LONGEST_BURST, _RETRY_AFTER = 0.1, 2.0, 1.0

_Stamp = tuple[int, int, int] | None


class Saves(NamedTuple):
    paths: set[str]
    project: set[str]
    """All its Python files."""
    programs: dict[str, Program]
    broken: dict[str, str]
    """Files whose last save, now or earlier, does not compile."""
    mentions: dict[str, set[str]]
    """What each file may import. Only if some are broken, or a preloaded one was saved."""


class Known(NamedTuple):
    """Of a file that a worker has imported."""

    module: str
    since: float
    preloaded: bool


class Disk:
    def __init__(self, config: Config, saved: Callable[[Saves], None], failed: Callable[[str], None]) -> None:
        """Both are called on its thread."""
        self.config, self.settings_files = config, {config.path, *config.env_files}
        self.settings_read_at = time.time()
        self.imported: dict[str, Known] = {}
        self.outputs: set[str] = set()
        """Named by a command, and taken to be written by it."""
        self.must_look = threading.Event()
        self._saved, self._failed = saved, failed
        self._seen: dict[str, tuple[_Stamp, object]] = {}
        self._broken: dict[str, str] = {}
        self._real_paths: set[str] = set()
        self._new_since = time.time()
        """At the first look. After that, any file that appears in the project is new."""
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mop-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(1)

    def _run(self) -> None:
        told = None
        while not self._stop.is_set():
            try:
                self._watch(self._look())
            except FileNotFoundError:  # a folder went, just as it was to be watched
                self._stop.wait(_QUIET)
            except Exception as error:
                if told != (told := f"{type(error).__name__}: {error}"):
                    self._failed(told)
                self._stop.wait(_RETRY_AFTER)

    def _watch(self, folders: set[str]) -> None:
        """Until they are no longer the right folders. One by one, to leave out a virtual environment."""
        import watchfiles

        self.must_look.set()  # for what was saved before the watch began
        for notices in watchfiles.watch(
            *folders,
            watch_filter=None,
            recursive=False,
            debounce=100,
            rust_timeout=100,
            yield_on_timeout=True,
            ignore_permission_denied=True,
            stop_event=self._stop,
        ):
            paths = {path for _, path in notices}
            if paths & folders:  # one may have been made anew
                return
            if (self.must_look.is_set() or any(map(self._matters, paths))) and self._look() != folders:
                return

    def _matters(self, path: str) -> bool:
        return path.endswith(".py") or path in self._real_paths or os.path.isdir(path)

    def _look(self) -> set[str]:
        """Tells of any saves, and returns the folders to watch."""
        self.must_look.clear()
        give_up_at = time.monotonic() + _LONGEST_BURST
        earlier = {path: one[0] for path, one in self._seen.items()}
        while True:
            config, imported = self.config, dict(self.imported)
            settings, settings_read_at = self.settings_files, self.settings_read_at
            commands = self._programs(config)
            named = {path for program in commands.values() for path in program.code | program.data}
            folders, project = _walk(config, [one.directory for one in commands.values() if one.is_python])
            stamps = {path: _stamp(path) for path in {*project, *imported, *named, *settings}}
            if (
                stamps == earlier
                or not self._seen
                or time.monotonic() > give_up_at
                or self._stop.wait(_QUIET)
            ):
                break
            earlier = stamps
        since = dict.fromkeys(project, self._new_since) | {path: one.since for path, one in imported.items()}
        since |= dict.fromkeys(settings, settings_read_at)
        saved = {path for path, stamp in stamps.items() if self._was_saved(path, stamp, since.get(path))}
        saved |= {path for path in self._seen.keys() - stamps.keys() if not _stamp(path)}
        self._seen, self._new_since = {path: self._seen[path] for path in stamps}, 0.0
        if saved:
            self._tell(saved, project, commands, imported)
        self._real_paths = {real for path in stamps.keys() - project for real in _ways_to(path)}
        return folders | {_nearest_folder(path) for path in self._real_paths}

    def _programs(self, config: Config) -> dict[str, Program]:
        files = (config.log_file, *(worker.log_file for worker in config.workers.values()))
        logs = {file.real_path for file in files if file}
        found = {}
        for name, worker in config.workers.items():
            if worker.runs_program:
                program = programs.survey(worker, config)
                # One that was not there at first is the program's to make.
                self.outputs |= {
                    path for path in (program.code | program.data) - self._seen.keys() if not _stamp(path)
                }
                data = {path for path in program.data - self.outputs if os.path.realpath(path) not in logs}
                found[name] = program._replace(
                    code=program.code - self.outputs, data=set() if worker.runs_program_each_cycle else data
                )
        return found

    def _was_saved(self, path: str, stamp: _Stamp, since: float | None) -> bool:
        """One that is written again just as it was, perhaps by a worker at each start, was not."""
        before = self._seen.get(path)
        if before and before[0] == stamp:
            return False
        self._seen[path] = stamp, (content := _content(path, stamp))
        if before:
            return content != before[1]
        return bool(stamp and since is not None and stamp[2] > since * 1e9)

    def _tell(
        self, saved: set[str], project: set[str], commands: dict[str, Program], imported: dict[str, Known]
    ) -> None:
        for path in (path for path in saved if path.endswith(".py")):
            sources.forget_bytecode(path)
            self._broken.pop(path, None)
            if error := sources.syntax_error(path):
                self._broken[path] = error
        modules = {path: known.module for path, known in imported.items()}
        if self._broken and any(program.is_python for program in commands.values()):
            modules = dict.fromkeys(project, "") | modules
        elif not self._broken and not any(imported[path].preloaded for path in saved & imported.keys()):
            modules = {}
        mentions = {path: sources.mentions(path, module) for path, module in modules.items()}
        self._saved(Saves(saved, project, commands, dict(self._broken), mentions))


def _walk(config: Config, directories: list[str]) -> tuple[set[str], set[str]]:
    """The project's folders, nearest first, and their Python files."""
    folders, state = [*programs.import_roots(config), *directories], os.path.realpath(config.state_dir)
    kept, files = set[str](), set[str]()
    for count, folder in enumerate(folders):
        if count == MOST_FOLDERS:
            break
        if folder in kept:
            continue
        with contextlib.suppress(OSError):
            entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
            if count and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
                continue
            kept.add(folder)
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders += [entry.path] * (entry.name not in _NEVER_CODE and entry.path != state)
                elif entry.name.endswith(".py"):
                    files.add(entry.path)
    return kept, files


def _stamp(path: str) -> _Stamp:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_ino, found.st_size, found.st_ctime_ns) if stat.S_ISREG(found.st_mode) else None


def _content(path: str, stamp: _Stamp) -> object:
    if stamp and stamp[1] <= _MOST_BYTES_TO_COMPARE:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    return stamp


def _ways_to(path: str) -> Iterable[str]:
    """A link may be replaced, or what it leads to."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name), os.path.realpath(path)


def _nearest_folder(path: str) -> str:
    while not os.path.isdir(path := os.path.dirname(path)):
        pass
    return path

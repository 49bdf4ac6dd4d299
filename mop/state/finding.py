"""Finds an application's state folder, also when a link to a release has moved away from it."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple

from ipc.stream import SERVICE_SOCKET
from mop.config.file import DEFAULT_NAME, ConfigError, StateDir, guess_state_dir, read_state_dir
from mop.state.placing import ancestors, home_of
from worker_runtime.system import linux

OWN_LOCK = "mop.lock"


class Owner(NamedTuple):
    """What the lock says of the MOP that holds it, or held it last."""

    config_path: str
    state_dir_name: str

    def as_bytes(self) -> bytes:
        return os.fsencode("\0".join(self))


def variables_to_find(config_path: str, folder: str) -> dict[str, str]:
    """The file alone may not lead a descendant here: it may have been edited, or depend on variables."""
    return {"MOP_CONFIG": config_path, "MOP_INSTANCE": json.dumps([config_path, folder])}


def running_for(config_path: str) -> str:
    """The folder of the MOP that runs this file, or the one that it would have."""
    if own := _of_an_ancestor(config_path):
        return own
    try:
        wanted = _wanted_by(config_path)
    except ConfigError:
        if len(folders := set(_started_from(config_path))) != 1:
            raise
        return folders.pop()
    if not _answers(home := home_of(*wanted)):
        for folder, owner in _running():
            if owner.state_dir_name and os.path.realpath(owner.state_dir_name) == os.path.realpath(
                wanted.name
            ):
                return folder
    return home


def _wanted_by(config_path: str) -> StateDir:
    """Commands work after a bad edit, but a mistyped name must not lead to the MOP of another file."""
    try:
        return read_state_dir(config_path)
    except ConfigError:
        likely = guess_state_dir(config_path)
        last_run = os.path.basename(_owner(likely.path).config_path) or DEFAULT_NAME
        names_only_the_folder = config_path == DEFAULT_NAME and os.environ.get("MOP_STATE_DIR")
        if os.path.isdir(likely.path) and (
            names_only_the_folder or last_run == os.path.basename(config_path)
        ):
            return likely
        raise


def is_locked(folder: str) -> bool:
    return os.path.realpath(folder) in dict(_running())


def in_use_for(config_path: str) -> str | None:
    """The folder of a running MOP that was started from this file, whatever the file says now."""
    return next(_started_from(config_path), None)


def _started_from(config_path: str) -> Iterator[str]:
    same = os.path.realpath(config_path)
    return (folder for folder, owner in _running() if os.path.realpath(owner.config_path) == same)


def _of_an_ancestor(config_path: str) -> str | None:
    with contextlib.suppress(KeyError, ValueError, TypeError):
        its_config, folder = json.loads(os.environ["MOP_INSTANCE"])
        if os.path.realpath(its_config) == os.path.realpath(config_path) and os.path.isdir(folder):
            return str(folder)
    return None


def left_in_another_release(name: str) -> tuple[str, str] | None:
    """Where the application last kept its state, and the link that has moved away from there since."""
    import glob

    for link in filter(os.path.islink, ancestors(name)):
        releases, inside = os.path.dirname(os.path.realpath(link)), os.path.relpath(name, link)
        siblings = glob.glob(f"{glob.escape(releases)}/*/{glob.escape(inside)}")
        ours = [one for one in siblings if not os.path.islink(one) and _owner(one).state_dir_name == name]
        latest = max(ours, key=_last_written, default=None)
        if latest and _last_written(latest) > _last_written(name):
            return latest, link
    return None


def _last_written(folder: str) -> float:
    files = (os.path.join(folder, name) for name in ("state.db", "state.db-wal"))
    return max(map(os.path.getmtime, filter(os.path.exists, files)), default=0)


def _answers(folder: str) -> bool:
    """A socket may be a dead one, or have been copied with a release."""
    try:
        with linux.short_name(folder) as short, socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(f"{short}/{SERVICE_SOCKET}")
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    except OSError:  # it is busy, or another user's
        pass
    return True


def _running() -> Iterator[tuple[str, Owner]]:
    return ((folder, _owner(folder)) for folder in map(os.path.dirname, linux.exclusively_locked(OWN_LOCK)))


def _owner(folder: str) -> Owner:
    text = ""
    with contextlib.suppress(OSError), open(os.path.join(folder, OWN_LOCK), "rb") as file:
        text = os.fsdecode(file.read().partition(b"\n")[2])
    return Owner(*text.partition("\0")[::2])

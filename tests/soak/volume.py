"""A small tmpfs as the state folder. It is in a user namespace of its own, so it needs no privilege."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from support import need

_FILLER = "filler"


class Volume:
    def __init__(self, folder, mebibytes):
        folder.mkdir()
        self._folder, self._size = folder, mebibytes * 2**20
        script = f'mount -t tmpfs -o size={self._size},mode=700 tmpfs "$0" && echo && exec cat'
        self.holder = subprocess.Popen(
            ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # it must outlast Ctrl-C, for its files to be kept
        )
        need(self.holder.stdout.readline(), "user namespaces, for a small volume to fill")
        self.path = Path(f"/proc/{self.holder.pid}/root{folder}")
        """The way in from outside the namespace."""
        self._root = os.open(self.path, os.O_DIRECTORY)

    def inside(self, directory):
        """What to put before a command."""
        target = f"--target={self.holder.pid}"
        return ["nsenter", target, "--user", "--mount", "--preserve-credentials", f"--wdns={directory}"]

    def fill(self, leaving):
        """Takes what is free now, but for that many bytes."""
        space = os.statvfs(self._root)
        assert space.f_blocks * space.f_frsize == self._size, "this is not the soak's own volume"
        filler = os.open(_FILLER, os.O_CREAT | os.O_WRONLY, dir_fd=self._root)
        with contextlib.suppress(OSError):  # nothing is left, or MOP has just taken some
            os.posix_fallocate(filler, os.fstat(filler).st_size, space.f_bavail * space.f_frsize - leaving)
        os.close(filler)

    def empty(self):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_FILLER, dir_fd=self._root)

    def close(self):
        """Its files stay, in the folder that it covered."""
        self.empty()
        for file in filter(Path.is_file, self.path.iterdir()):
            shutil.copy(file, self._folder)
        os.close(self._root)
        self.holder.communicate()

"""A command and all its descendants: their cost, and their end."""

import contextlib
import ctypes
import subprocess
import time
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36


class Tree:
    """Start a suite's servers before it: every later child of this process counts as part of the tree."""

    def __init__(self, command: list[str], **options: Any) -> None:
        # Orphans come to us, so none escapes the count or the teardown by starting its own session.
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise OSError(ctypes.get_errno(), "prctl failed")
        self._outsiders = set(psutil.Process().children())
        self.launched = time.monotonic()
        self.root = subprocess.Popen(command, start_new_session=True, **options)

    def processes(self) -> list[psutil.Process]:
        found = []
        for child in set(psutil.Process().children()) - self._outsiders:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child, *child.children(recursive=True)]
        return found

    def running(self) -> list[psutil.Process]:
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def pss_mib(self) -> float:
        return sum(process.memory_full_info().pss for process in self.running()) / 2**20

    def cpu_seconds(self) -> float:
        # The clock of clock_getcpuclockid(3). /proc counts in ticks of 10 ms, too coarse for an idle process.
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self.running())

    def member(self, pid: int) -> psutil.Process:
        """Signals go through this, so that they can reach only our own descendants."""
        return {process.pid: process for process in self.processes()}[pid]

    def kill_all(self) -> None:
        self.root.kill()  # first, or it would replace the others
        self.root.wait()
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, timeout=1)

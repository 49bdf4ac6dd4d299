"""Bounds the large values that the parent keeps in memory: in `shared`, and as the arguments of calls."""

import _thread
import contextlib
import os
import resource

from ipc.large import IN_MEMORY, MIB
from ipc.memory_file import MemoryFile
from ipc.status import SharedMemoryStatus
from worker_runtime.errors import Full
from worker_runtime.system import linux
from worker_runtime.units import format_size

_SLOW_TO_FREE = 4 * MIB


def _close_aside(descriptor: int) -> None:
    """The last holder's `close` frees every page, which must not hold up the loop."""
    if os.fstat(descriptor).st_size < _SLOW_TO_FREE:
        os.close(descriptor)
        return
    with contextlib.suppress(RuntimeError):  # Python is exiting
        _thread.start_new_thread(os.close, (descriptor,))  # it takes no lock, so a finalizer may call it


class SharedMemory:
    def __init__(self, limit: int | None) -> None:
        self._limit = limit or linux.memory_allowed() // 2
        self._most_values = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        MemoryFile.close = _close_aside

    def admit(self, size: int, *, frees: int = 0) -> None:
        """Values of this size have just arrived, so they are counted already.

        Smaller arguments are files only for speed, and the limit of their queue bounds them.
        """
        if (total := MemoryFile.total_bytes - frees) > self._limit and size > IN_MEMORY.inline:
            raise Full(
                f"a value of {format_size(size)} does not fit in shared_memory, which is "
                f"{format_size(self._limit)} and holds {format_size(total - size)}; "
                "delete keys of shared, or raise it"
            )
        if MemoryFile.count > self._most_values and not frees:
            raise Full(f"MOP holds {self._most_values:,} large values, each an open file; raise `ulimit -n`")

    def status(self) -> SharedMemoryStatus:
        return {"used_bytes": MemoryFile.total_bytes, "limit_bytes": self._limit}

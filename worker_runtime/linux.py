"""Everything that is particular to Linux."""

import contextlib
import ctypes
import math
import os
import select
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

STACK_SIGNAL = signal.SIGRTMIN + 7  # leaves SIGUSR1 and SIGUSR2 to users
Poller = select.epoll

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
_libc = ctypes.PyDLL(None, use_errno=True)  # keeps the GIL, as a fork must
_prctl = _libc.prctl
_prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
_malloc = _libc.malloc
_malloc.restype = ctypes.c_size_t


class ThreadActivity(NamedTuple):
    runnable: bool
    cpu_seconds: float
    voluntary_switches: int

    def since(self, earlier: "ThreadActivity | None") -> "ThreadActivity":
        _, cpu, switches = earlier or (False, 0.0, 0)
        return ThreadActivity(self.runnable, self.cpu_seconds - cpu, self.voluntary_switches - switches)


def _set(option: int, value: int) -> None:
    if _prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def adopt_orphans() -> None:
    _set(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(parent: int) -> None:
    _set(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def outlive_parent() -> None:
    _set(_PR_SET_PDEATHSIG, 0)


def fork_without_hooks() -> int:
    """For a process with one Python thread, whose child runs no code but ours until it forks properly."""
    if (pid := int(_libc.fork())) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


def allocate(size: int) -> int:
    """The address of memory from the C heap, which is never freed."""
    return int(_malloc(size))


def die_by_signal(number: int) -> None:
    """From any thread, which `signal.signal` forbids, and with no core dump."""
    _set(_PR_SET_DUMPABLE, 0)
    _libc.signal(number, None)
    signal.raise_signal(number)


def wait_for_exit(pid: int, timeout: float) -> None:
    """For a process that is no child of ours."""
    with contextlib.suppress(OSError), open(os.pidfd_open(pid), "rb", 0) as process:
        select.select([process], [], [], timeout)


def short_path(descriptor: int) -> str:
    """A name for an open folder that fits a socket address, which ends at 107 bytes."""
    return f"/proc/self/fd/{descriptor}"


@contextlib.contextmanager
def short_name(folder: str) -> Iterator[str]:
    descriptor = open_folder(folder)
    try:
        yield short_path(descriptor)
    finally:
        os.close(descriptor)


def open_folder(path: str) -> int:
    return os.open(path, os.O_PATH | os.O_DIRECTORY)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:  # the process has gone, or the kernel has no such file
        return b""


def _threads(pid: int) -> list[str]:
    try:
        return [f"/proc/{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def _stat(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on; the name before them may hold anything."""
    return _read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()


def children(pid: int) -> list[int]:
    if os.path.exists("/proc/thread-self/children"):
        return [int(child) for thread in _threads(pid) for child in _read(f"{thread}/children").split()]
    # Some kernels are built without that file.
    parent = [b"%d" % pid]
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and _stat(name)[1:2] == parent]


def descendants(pid: int) -> Iterator[int]:
    waiting = children(pid)
    while waiting:
        child = waiting.pop()
        waiting += children(child)
        yield child


def exclusively_locked(name: str) -> Iterator[str]:
    """The open files of this name, in those of the user's processes that hold an exclusive `flock`."""
    locks = map(bytes.split, _read("/proc/locks").splitlines())
    for pid in {int(lock[4]) for lock in locks if lock[1:4] == [b"FLOCK", b"ADVISORY", b"WRITE"]}:
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):  # it has been closed since
                    if os.path.basename(path := os.readlink(f"/proc/{pid}/fd/{descriptor}")) == name:
                        yield path


def command_line(pid: int) -> bytes:
    return _read(f"/proc/{pid}/cmdline")


def is_stopped(pid: int) -> bool:
    return _stat(pid)[:1] == [b"T"]


def cpu_seconds(pid: int) -> float | None:
    """What clock_getcpuclockid(3) gives; many times cheaper than reading /proc."""
    try:
        return time.clock_gettime(~pid << 3 | 2)
    except OSError:
        return None


def resident_bytes(pid: int) -> int:
    fields = _read(f"/proc/{pid}/statm").split()
    return int(fields[1]) * os.sysconf("SC_PAGE_SIZE") if fields else 0


def thread_activity(pid: int) -> dict[int, ThreadActivity]:
    """By thread id, the main thread first."""
    threads = {}
    for thread in _threads(pid):
        status, schedule = _read(f"{thread}/status"), _read(f"{thread}/schedstat").split()
        switches = status.partition(b"\nvoluntary_ctxt_switches:")[2].split()
        if switches:
            cpu = int(schedule[0]) / 1e9 if schedule else 0.0
            activity = ThreadActivity(b"\nState:\tR" in status, cpu, int(switches[0]))
            threads[int(os.path.basename(thread))] = activity
    return threads


def allowed_cpus(groups: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """The CPUs that affinity and every enclosing cgroup's quota leave to this process."""
    limits = [len(os.sched_getaffinity(0))]
    for line in os.fsdecode(_read(membership)).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        parts = path.rstrip("/").split("/")
        for depth in range(1, len(parts) + 1):
            folder = f"{groups}/{controllers}{'/'.join(parts[:depth])}"
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            quota = b" ".join(_read(f"{folder}/{name}") for name in names).split()
            if len(quota) == 2 and quota[0].isdigit():
                limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, min(limits))

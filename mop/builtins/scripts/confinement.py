"""What the kernel lets a script's process do: compute, and talk on one socket. Linux only."""

import errno
import mmap
from collections.abc import Callable

_COMPUTING = (
    *("brk", "munmap", "mremap", "madvise", "futex", "getrandom", "clock_gettime", "gettimeofday"),
    *("rt_sigreturn", "rt_sigprocmask", "exit", "exit_group"),
)


def prepare(channel: int) -> Callable[[], None]:
    """Returns the function that confines the calling process, for good."""
    import pyseccomp
    from pyseccomp import ALLOW, Arg

    rules = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.EPERM))
    for call in _COMPUTING:
        rules.add_rule(ALLOW, call)
    for call in ("mmap", "mprotect"):
        rules.add_rule(ALLOW, call, Arg(2, pyseccomp.MASKED_EQ, mmap.PROT_EXEC, 0))
    for call in ("read", "write"):
        rules.add_rule(ALLOW, call, Arg(0, pyseccomp.EQ, channel))
    confine: Callable[[], None] = rules.load
    return confine

"""MOP runs each worker in its own process, on its schedule, and says why any of them restarted.

Names load on first use, so that the command line and every worker pay only for what they need.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mop.connecting import connect
    from worker_runtime.errors import Error, NotFound, Timeout, Unavailable
    from worker_runtime.worker import AGAIN, Worker, current

__all__ = ["AGAIN", "Error", "NotFound", "Timeout", "Unavailable", "Worker", "connect", "current"]

_HOMES = {
    "mop.connecting": ("connect",),
    "worker_runtime.errors": ("Error", "NotFound", "Timeout", "Unavailable"),
    "worker_runtime.worker": ("AGAIN", "Worker", "current"),
}

if not TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                __import__(home)
                return globals().setdefault(name, getattr(sys.modules[home], name))
        raise AttributeError(f"module 'mop' has no attribute {name!r}")

    def __dir__():
        return __all__

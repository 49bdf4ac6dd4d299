"""Starts a worker's process with multiprocess."""

import tempfile
from collections.abc import Callable
from typing import Any

# dill, which multiprocess imports, insists on a writable temporary folder. A read-only root has none.
_tempdir, tempfile.tempdir = tempfile.tempdir, "/tmp"
try:
    import multiprocess
    import multiprocess.popen_fork  # now, so that the fork server imports it once for all
finally:
    tempfile.tempdir = _tempdir


def start(target: Callable[..., None], *arguments: Any) -> int:
    """Returns its pid. It is not daemonic, so that it may have children of its own."""
    process = multiprocess.get_context("fork").Process(target=target, args=arguments)
    process.start()
    pid: int = process.pid
    return pid

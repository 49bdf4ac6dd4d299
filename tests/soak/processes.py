"""Finding and signalling the soak's own processes."""

import contextlib
import os

import psutil
from support import alive


def title(process):
    try:
        return " ".join(process.cmdline()).strip()
    except psutil.Error:
        return ""


def titled(processes, text):
    """In the order of their titles, so that a seed picks the same one again."""
    found = ((title(process), process.pid, process) for process in processes)
    return [process for words, _, process in sorted(found) if text in words]


def describe(processes):
    """Those that are still alive."""
    return [f"pid {one.pid} ({title(one)})" for one in processes if one.is_running() and alive(one.pid)]


def tree(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def send(processes, number):
    """psutil refuses a pid that has passed to another process since it was listed."""
    reached = False
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            reached = True
    return reached


def reap_orphans(awaited):
    """An hour's killed parents leave thousands. The exit statuses of `awaited` are for their `Popen`s."""
    for pid in {child.pid for child in psutil.Process().children()} - {process.pid for process in awaited}:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)

"""Asks the kernel, again and again, what the parent of the moment holds."""

import contextlib
import threading
import time

import psutil

_EVERY = 0.25


@contextlib.contextmanager
def gauging(app):
    """Yields the list that the samples go into."""
    samples, over = [], threading.Event()

    def watch():
        while not over.wait(_EVERY):
            with contextlib.suppress(psutil.Error):  # between two parents
                samples.append(_sample(psutil.Process(app.process.pid)))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        over.set()
        thread.join()


def _sample(parent):
    memory = parent.memory_info()
    return {
        "at": time.monotonic(),
        "pid": parent.pid,
        "memory": memory.rss - memory.shared,  # pages of files come and go at the kernel's will
        "descriptors": parent.num_fds(),
    }

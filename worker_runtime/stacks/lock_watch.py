"""Finds that a worker can never go on, because each of its threads waits for another."""

import os
import select
import threading
import time
from typing import Any

from worker_runtime.system import linux, unpatched


class LockWatch:
    def __init__(self) -> None:
        self._runtimes_threads: set[int] = set()
        self._seen: object = None
        self._since = 0.0

    def ignore_this_thread(self) -> None:
        self._runtimes_threads.add(threading.get_native_id())

    def waited(self, in_a_call: bool, loop: Any) -> float:
        """For how long, at least, all have waited on locks with no timeout, and none has been woken.

        Native threads count too: one that computes, or reads a socket, may yet release the others.
        """
        seen, now = self._look(in_a_call, loop), time.monotonic()
        if seen is None or seen != self._seen:
            self._seen, self._since = seen, now
        return now - self._since

    def _look(self, in_a_call: bool, loop: Any) -> object:
        if select.select is not unpatched.select:  # greenlets wait in their hub, where the kernel cannot tell
            return None
        main, tasks = os.getpid(), None
        if not linux.waits_on_a_lock(main):
            if loop and (loop.is_running() or not in_a_call):
                if (tasks := _awaited_in_vain(loop)) is None:
                    return None
            elif in_a_call:
                return None
        threads = linux.thread_activity(main)
        # OpenTelemetry's exporters wake on a timer, and release nobody.
        exporters = {one.native_id for one in threading.enumerate() if one.name.startswith("OtelBatch")}
        for thread in list(threads):
            excused = thread in exporters or (thread == main and (tasks is not None or not in_a_call))
            if excused or thread in self._runtimes_threads or linux.thread_name(thread).startswith(b"ZMQbg"):
                del threads[thread]
            elif not linux.waits_on_a_lock(thread):
                return None
        return threads, tasks


def _awaited_in_vain(loop: Any) -> object:
    """What each task awaits, if the loop is asleep with no timer, socket or signal to wake it."""
    import asyncio

    try:
        watched = [key.data for key in list(loop._selector.get_map().values())]
        timers = [
            timer for timer in list(loop._scheduled) if not (timer.cancelled() or _is_of_idle_line(timer))
        ]
        if loop._ready or timers or loop._signal_handlers or not all(_is_idle(*pair) for pair in watched):
            return None
        awaited = {task: task._fut_waiter for task in asyncio.all_tasks(loop)}  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):  # another kind of loop, or one that is moving
        return None
    return awaited if all(awaited.values()) else None


def _is_idle(reader: Any, writer: Any) -> bool:
    """The loop's own descriptors, and a line to the parent with no request on it."""
    if writer or not reader:
        return False
    return getattr(reader._callback, "__name__", "") in ("_read_from_self", "stop") or _is_of_idle_line(
        reader
    )


def _is_of_idle_line(handle: Any) -> bool:
    """A line's timer outlasts its last request."""
    owner = getattr(handle._callback, "__self__", None)
    return type(owner).__module__ == "worker_runtime.client.aio" and owner.waiting == {}  # type: ignore[union-attr]

"""Takes a worker's Python stacks.

A signal handler can dump them without the GIL, but it crashes the process if a thread calls or returns
meanwhile. So the worker's side thread is asked first, and the signal is for when no Python code can run.
"""

import faulthandler
import os
import select
import signal
import socket
import sys
import time
from typing import Any

from worker_runtime import leash, linux, signals, stack_text

_WINDOW = 0.1
_TURN = 0.004  # a thread that runs Python keeps a contested GIL for 5 ms
_LONGEST_WAIT_FOR_A_TURN = 3.0
_TIME_TO_WRITE = 1.0
_MAX_DUMP_BYTES = 2 * 1024 * 1024
_MOST_TASKS = 50
_CRASH = b"Fatal Python error"
# faulthandler writes the main thread last, and this is that thread's outermost frame.
_END_OF_THREADS = b'"<string>", line 1 in <module>\n'
_START_OF_ANSWER, _START_OF_TASKS, _END_OF_ANSWER = b"\1", b"\2", b"\3"  # faulthandler escapes these


def write(loop: Any, dumps: int) -> None:
    """The worker's side: every thread, then where each asyncio task waits, all in faulthandler's form."""
    linux.write_keeping_the_gil(dumps, _START_OF_ANSWER)  # among busy threads, another turn is long in coming
    faulthandler.dump_traceback(dumps)
    tasks = []
    for task in list(sys.modules["asyncio"].all_tasks(loop) if loop else ())[:_MOST_TASKS]:
        lines, coroutine = [], task.get_coro()
        while frame := getattr(coroutine, "cr_frame", None):
            code, coroutine = frame.f_code, coroutine.cr_await
            if not code.co_filename.startswith(stack_text.RUNTIME):
                lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}')
        tasks.append("\n".join(reversed(lines)))
    text = "\n\n".join(tasks).encode("ascii", "backslashreplace")[: stack_text.MAX_BYTES // 2]
    os.write(dumps, _START_OF_TASKS + text + _END_OF_ANSWER)


class Collector:
    """The keeper's side."""

    def __init__(self, worker: int, dumps: int, to_worker: socket.socket) -> None:
        self._worker, self._dumps, self._to_worker = worker, dumps, to_worker
        self._dump = bytearray()

    def read(self, patience: float = 0) -> bool:
        """Call whenever the pipe is readable: a dump that fills it blocks the worker. False at its end."""
        if not select.select([self._dumps], [], [], patience)[0]:
            return True
        data = os.read(self._dumps, 65536)
        self._dump += data
        del self._dump[:-_MAX_DUMP_BYTES]
        return bool(data)

    def of_crash(self) -> str:
        """What the worker wrote as a segmentation fault or the like ended it."""
        self.read()
        return stack_text.of_threads(bytes(self._dump).partition(_CRASH)[2])

    def capture(self) -> str:
        frozen = linux.is_stopped(self._worker)
        signals.send([self._worker], signal.SIGCONT)
        text = stack_text.of_live_worker(*self._ask())
        if frozen:
            signals.send([self._worker], signal.SIGSTOP)
            text = f"The process was stopped by a signal such as SIGSTOP.\n{text}"
        return text

    def _ask(self) -> tuple[bytes, bytes]:
        """The threads and the tasks."""
        self._forget()
        leash.write(self._to_worker, leash.DUMP_STACKS)
        give_up = time.monotonic() + _LONGEST_WAIT_FOR_A_TURN
        after = linux.thread_activity(self._worker)
        while not self._receive(_START_OF_ANSWER, _END_OF_ANSWER, _WINDOW):
            before, after = after, linux.thread_activity(self._worker)
            lately = {thread: now.since(before.get(thread)) for thread, now in after.items()}
            if time.monotonic() > give_up or not any(map(_may_run_python, lately.values())):
                computing = (thread for thread, activity in lately.items() if activity.cpu_seconds >= _TURN)
                return self._dump_by_signal(next(computing, self._worker)), b""
        answer = bytes(self._dump).partition(_START_OF_ANSWER)[2].partition(_END_OF_ANSWER)[0]
        threads, _, tasks = answer.partition(_START_OF_TASKS)
        return threads, tasks

    def _dump_by_signal(self, gil_holder: int) -> bytes:
        self._forget()
        # The kernel prefers the thread whose id is given, which then cannot give the GIL up meanwhile.
        signals.send([gil_holder], linux.STACK_SIGNAL)
        self._receive(b"", _END_OF_THREADS, _TIME_TO_WRITE)
        threads, end, _ = bytes(self._dump).partition(_END_OF_THREADS)
        return threads + end

    def _forget(self) -> None:
        self.read()
        if _CRASH not in self._dump:
            self._dump.clear()

    def _receive(self, start: bytes, end: bytes, patience: float) -> bool:
        """An end alone may be that of an earlier answer, which came late."""
        deadline = time.monotonic() + patience
        while not 0 <= self._dump.find(start) <= self._dump.rfind(end):
            left = deadline - time.monotonic()
            if left <= 0 or not self.read(left):
                return False
        return True


def _may_run_python(lately: linux.ThreadActivity) -> bool:
    computed = lately.cpu_seconds >= _TURN
    if lately.voluntary_switches:  # it waits for the GIL, unless it has had a turn or is having one
        return computed or lately.runnable
    return lately.runnable and not computed  # it has not had the CPU to show what it does

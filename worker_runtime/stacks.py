"""Python stacks of a worker, taken by a signal handler that needs no GIL, and made readable."""

import linecache
import os
import re
import select
import selectors
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import ipc
from worker_runtime import linux, signals

_PATIENCE = 1.0
_MAX_BYTES = 64 * 1024
_RUNTIME, _WIRE = os.path.dirname(__file__), os.path.dirname(ipc.__file__)
# faulthandler writes the main thread last, and this is that thread's outermost frame.
_END = b'"<string>", line 1 in <module>\n'
_MOST_TASKS = 50
_WRAPPER, _OF_A_PROGRAM = (
    b"/mop/builtins/command.py",
    "It runs another program, which has no Python stacks here.",
)
_RUNTIME_LOOPS = ("serve_worker", "serve_aside", "pump_events", "report_counts", "answer_aside")
_IDLE = "Main thread: idle, in none of the worker's code."
_IN_EVENT_LOOP = "Main thread: waiting in the event loop."
_Frame = tuple[str, int, str]
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def _waiting(dumps: int) -> bytes:
    return os.read(dumps, 65536) if select.select([dumps], [], [], 0)[0] else b""


def of_crash(dumps: int) -> str:
    """What the worker wrote as a segmentation fault or the like ended it."""
    return _readable(_waiting(dumps).partition(b"Fatal Python error")[2])


def capture(pid: int, dumps: int, ask_for_tasks: Callable[[], None]) -> str:
    _waiting(dumps)  # the rest of a dump that came late
    frozen = linux.is_stopped(pid)
    signals.send([pid], linux.STACK_SIGNAL, signal.SIGCONT)
    dump = _read_until(dumps, _END)
    text = _OF_A_PROGRAM if _WRAPPER in dump else _readable(dump)
    if _IN_EVENT_LOOP in text:  # a coroutine that waits is on no thread's stack
        ask_for_tasks()
        tasks = _read_until(dumps, b"\0").rstrip(b"\0").decode("ascii", "replace").split("\n\n")
        text = "\n".join([text, *(_format("Task", _frames(task)) for task in tasks if _frames(task))])
    if frozen:
        signals.send([pid], signal.SIGSTOP)
        text = f"The process was stopped by a signal such as SIGSTOP.\n{text}"
    return text[:_MAX_BYTES]


def write_tasks(loop: Any, dumps: int) -> None:
    """The worker's side: where each asyncio task waits, in faulthandler's form."""
    tasks = []
    for task in list(sys.modules["asyncio"].all_tasks(loop) if loop else ())[:_MOST_TASKS]:
        lines, coroutine = [], task.get_coro()
        while frame := getattr(coroutine, "cr_frame", None):
            code, coroutine = frame.f_code, coroutine.cr_await
            if not code.co_filename.startswith(_RUNTIME):
                lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}')
        tasks.append("\n".join(reversed(lines)))
    os.write(dumps, "\n\n".join(tasks).encode("ascii", "backslashreplace")[: _MAX_BYTES // 2] + b"\0")


def _read_until(dumps: int, end: bytes) -> bytes:
    dump, deadline = b"", time.monotonic() + _PATIENCE
    while not dump.endswith(end) and select.select([dumps], [], [], max(0, deadline - time.monotonic()))[0]:
        if not (data := os.read(dumps, 65536)):
            break
        dump += data
    return dump


def _frames(thread: str) -> list[_Frame]:
    """Innermost first."""
    return [(_unescape(path), int(line), _unescape(name)) for path, line, name in _FRAME.findall(thread)]


def _readable(dump: bytes) -> str:
    threads = filter(None, map(_frames, reversed(dump.decode("ascii", "replace").split("\n\n"))))
    parts = []
    for number, frames in enumerate(threads):
        shown = _without_runtime(frames)
        if number:
            parts.append(_format(f"Thread {number}", shown) if shown else "")
        elif shown and shown[0][0] == selectors.__file__ and "asyncio" in shown[-1][0]:
            parts.append(_IN_EVENT_LOOP)
        else:
            parts.append(_format("Main thread", shown) if shown else _IDLE)
    return "\n".join(part for part in parts if part)[:_MAX_BYTES]


def _format(title: str, frames: list[_Frame]) -> str:
    lines = [f"{title} (most recent call last):"]
    for path, line, name in reversed(frames):
        lines.append(f'  File "{path}", line {line}, in {name}')
        if source := linecache.getline(path, line).strip():
            lines.append(f"    {source[:200]}")
    return "\n".join(lines)


def _without_runtime(frames: list[_Frame]) -> list[_Frame]:
    """Keep a user's own thread whole. Of the runtime's threads, keep what is inside the call to a hook."""
    ours = [index for index, (path, _, _) in enumerate(frames) if path.startswith(_RUNTIME)]
    entries = [index for index in ours if frames[index][2] in ("enter_user_code", "run_tasks")]
    if entries:
        return frames[: entries[0]]
    inside = frames[: ours[0]] if ours and frames[ours[0]][2] == "serve_main" else []
    if inside and not inside[-1][0].startswith(_WIRE):
        return inside  # a signal handler, between calls
    if any(frames[index][2] in _RUNTIME_LOOPS for index in ours):
        return []
    return frames


def _unescape(text: str) -> str:
    return re.sub(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))", lambda found: chr(int(found[0][2:], 16)), text)

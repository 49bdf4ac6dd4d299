"""Python stacks of a worker, taken by a signal handler that needs no GIL, and made readable."""

import linecache
import os
import re
import select
import signal
import time

from worker_runtime import linux, signals

_PATIENCE = 1.0
_MAX_BYTES = 64 * 1024
_RUNTIME = os.path.dirname(__file__)
# faulthandler writes the main thread last, and this is that thread's outermost frame.
_END = b'"<string>", line 1 in <module>\n'
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def _waiting(dumps: int) -> bytes:
    return os.read(dumps, 65536) if select.select([dumps], [], [], 0)[0] else b""


def of_crash(dumps: int) -> str:
    """What the worker wrote as a segmentation fault or the like ended it."""
    return _readable(_waiting(dumps).partition(b"Fatal Python error")[2])


def capture(pid: int, dumps: int) -> str:
    _waiting(dumps)  # the rest of a dump that came late
    frozen = linux.is_stopped(pid)
    signals.send([pid], linux.STACK_SIGNAL, signal.SIGCONT)
    dump, deadline = b"", time.monotonic() + _PATIENCE
    while not dump.endswith(_END) and select.select([dumps], [], [], max(0, deadline - time.monotonic()))[0]:
        data = os.read(dumps, 65536)
        if not data:
            break
        dump += data
    if frozen:
        signals.send([pid], signal.SIGSTOP)
    note = "The process was stopped by a signal such as SIGSTOP.\n" if frozen else ""
    return note + _readable(dump)


def _readable(dump: bytes) -> str:
    threads = filter(None, map(_FRAME.findall, reversed(dump.decode("ascii", "replace").split("\n\n"))))
    lines = []
    for number, frames in enumerate(threads):
        frames = [(_unescape(path), int(line), _unescape(name)) for path, line, name in frames]
        shown = _inside_runtime(frames)
        if shown:
            lines.append(f"{f'Thread {number}' if number else 'Main thread'} (most recent call last):")
        elif frames and not number:
            lines.append("Main thread: idle, in none of the worker's code.")
        for path, line, name in reversed(shown):
            lines.append(f'  File "{path}", line {line}, in {name}')
            if source := linecache.getline(path, line).strip():
                lines.append(f"    {source[:200]}")
    linecache.clearcache()
    return "\n".join(lines)[:_MAX_BYTES]


def _inside_runtime(frames: list[tuple[str, int, str]]) -> list[tuple[str, int, str]]:
    """Keep a user's own thread whole. Of the runtime's threads, keep what is inside the call to a hook."""
    ours = [index for index, (path, _, _) in enumerate(frames) if path.startswith(_RUNTIME)]
    entries = [index for index in ours if frames[index][2] in ("enter_user_code", "run_tasks")]
    if entries:
        return frames[: entries[0]]
    if any(frames[index][2] in ("serve_worker", "serve_health") for index in ours):
        return []
    return frames


def _unescape(text: str) -> str:
    return re.sub(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))", lambda found: chr(int(found[0][2:], 16)), text)

"""Turns faulthandler's dumps into stacks that show the user's code, with its source lines."""

import linecache
import os
import re
import selectors

import ipc

MAX_BYTES = 64 * 1024
RUNTIME = os.path.dirname(__file__)
_WIRE = os.path.dirname(ipc.__file__)
_WRAPPER = b"/mop/builtins/command.py"
_OF_A_PROGRAM = "It runs another program, which has no Python stacks here."
_RUNTIME_LOOPS = (
    "serve_worker",
    "serve_aside",
    "check_aside_for_ever",
    "pump_events",
    "report_counts",
    "answer_aside",
)
_IDLE = "Main thread: idle, in none of the worker's code."
_IN_EVENT_LOOP = "Main thread: waiting in the event loop."
_Frame = tuple[str, int, str]
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def of_live_worker(threads: bytes, tasks: bytes) -> str:
    text = _OF_A_PROGRAM if _WRAPPER in threads else of_threads(threads)
    if _IN_EVENT_LOOP in text:  # a coroutine that waits is on no thread's stack
        text = "\n".join([text, *(_format("Task", frames) for frames in _stacks(tasks))])
    return text[:MAX_BYTES]


def of_threads(dump: bytes) -> str:
    parts = []
    for number, frames in enumerate(reversed(_stacks(dump))):
        shown = _without_runtime(frames)
        if number:
            parts.append(_format(f"Thread {number}", shown) if shown else "")
        elif shown and shown[0][0] == selectors.__file__ and "asyncio" in shown[-1][0]:
            parts.append(_IN_EVENT_LOOP)
        else:
            parts.append(_format("Main thread", shown) if shown else _IDLE)
    return "\n".join(part for part in parts if part)[:MAX_BYTES]


def _stacks(dump: bytes) -> list[list[_Frame]]:
    """Each has its innermost frame first."""
    return [
        [(_unescape(path), int(line), _unescape(name)) for path, line, name in frames]
        for stack in dump.decode("ascii", "replace").split("\n\n")
        if (frames := _FRAME.findall(stack))
    ]


def _format(title: str, frames: list[_Frame]) -> str:
    lines = [f"{title} (most recent call last):"]
    for path, line, name in reversed(frames):
        lines.append(f'  File "{path}", line {line}, in {name}')
        if source := linecache.getline(path, line).strip():
            lines.append(f"    {source[:200]}")
    return "\n".join(lines)


def _without_runtime(frames: list[_Frame]) -> list[_Frame]:
    """Keep a user's own thread whole. Of the runtime's threads, keep what is inside the call to a hook."""
    ours = [index for index, (path, _, _) in enumerate(frames) if path.startswith(RUNTIME)]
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

"""Turns dumps in faulthandler's form into stacks that show the user's code, with its source lines."""

import contextlib
import linecache
import os
import re
import selectors
import time

import ipc
import worker_runtime

MAX_BYTES = 64 * 1024
RUNTIME = os.path.dirname(worker_runtime.__file__)
MAIN, THREAD, TASK, GREENLET = "Main thread", "Thread", "Task", "Greenlet"
MORE_FRAMES, MORE_THREADS = "  ...", "...\n"
_WIRE = os.path.dirname(ipc.__file__)
_WRAPPER = "/mop/builtins/command.py"
_HUB = "/gevent/"
_EXPORTER = "/opentelemetry/sdk/"
OF_A_PROGRAM = "It runs another program, which has no Python stacks here."
STOPPED = "The process was stopped by a signal such as SIGSTOP."
FRAMES_AT_EACH_END = 50
_MOPS_OWN = (f"{RUNTIME}/", f"{_WIRE}/", f"{os.path.dirname(RUNTIME)}/mop/")
_RUNTIME_LOOPS = (
    "serve_worker",
    "serve_template",
    "serve_aside",
    "check_aside_for_ever",
    "pump_events",
    "report_counts",
    "answer_aside",
    "answer_scrapes",
    "_run_collectors",
)
_IDLE = "Main thread: idle, in none of the worker's code."
_IN_EVENT_LOOP = "Main thread: waiting in the event loop."
Frame = tuple[str, int, str]
_Stack = tuple[str, list[Frame]]
"""A title, and the frames from the innermost on."""
_FRAME = re.compile(r'(?m)^  (?:File "(.*)", line (\d+) in (.*)|\.\.\.)$')
_GAP = ("", 0, "")
_LEFT_OUT = "[the rest is left out]"


def of_answer(dump: bytes, started: float) -> str:
    return OF_A_PROGRAM if _WRAPPER.encode() in dump else _render(_parse(dump), dump, started)


def of_faulthandler(dump: bytes, started: float) -> str:
    """The thread that crashed or holds the GIL comes first. The main one is written last, if within 100."""
    stacks = _parse(dump)[::-1]
    has_main = not _is_cut(dump)
    titled = [
        ("Current thread" not in header, MAIN if has_main and not number else THREAD, frames)
        for number, (header, frames) in enumerate(stacks)
    ]
    return _render([stack[1:] for stack in sorted(titled, key=lambda stack: stack[0])], dump, started)


def of_frames(stacks: list[_Stack], started: float) -> str:
    return _render([(title, _shortened(frames)) for title, frames in stacks], b"", started)


def workers_own(frames: list[Frame]) -> list[Frame]:
    """With no frame of MOP's, not even one that the worker's code has called."""
    if any(path.endswith(_WRAPPER) for path, _, _ in frames):
        return []
    inside = _without_runtime([(path, line, name.rpartition(".")[2]) for path, line, name in frames])
    return _shortened([frame for frame in frames[: len(inside)] if not frame[0].startswith(_MOPS_OWN)])


def doubt_about(path: str, started: float) -> str:
    with contextlib.suppress(OSError):
        if started < os.stat(path).st_ctime <= time.time():
            return "  # the file has changed since this process started"
    return ""


def _shortened(frames: list[Frame]) -> list[Frame]:
    if len(frames) <= 2 * FRAMES_AT_EACH_END:
        return frames
    return [*frames[:FRAMES_AT_EACH_END], _GAP, *frames[-FRAMES_AT_EACH_END:]]


def _parse(dump: bytes) -> list[_Stack]:
    return [
        (
            stack.partition("\n")[0],
            [(_unescape(path), int(line or 0), _unescape(name)) for path, line, name in frames],
        )
        for stack in dump.decode("ascii", "replace").split("\n\n")
        if (frames := _FRAME.findall(stack))
    ]


def _is_cut(dump: bytes) -> bool:
    return f"\n{MORE_THREADS}".encode() in dump


def _render(stacks: list[_Stack], dump: bytes, started: float) -> str:
    parts, threads = [], 0
    for title, frames in stacks:
        shown = _without_runtime(frames)
        if title == MAIN and not shown:
            parts.append(_IDLE)
        elif title == MAIN and shown[0][0] == selectors.__file__ and "asyncio" in shown[-1][0]:
            parts.append(_IN_EVENT_LOOP)
        elif title == THREAD and shown:
            threads += 1
            parts.append(_format(f"{THREAD} {threads}", shown, started))
        elif (
            (title == GREENLET and shown and not all(_HUB in path for path, _, _ in shown))
            or title == MAIN
            or (title == TASK and _IN_EVENT_LOOP in parts)
        ):
            parts.append(_format(title, shown, started))
    text = "\n".join(parts + [_LEFT_OUT] * _is_cut(dump))
    if len(text) > MAX_BYTES:
        return text[: text.rfind("\n", 0, MAX_BYTES - len(_LEFT_OUT)) + 1] + _LEFT_OUT
    return text


def _format(title: str, frames: list[Frame], started: float) -> str:
    lines = [f"{title} (most recent call last):"]
    for frame in reversed(frames):
        path, line, name = frame
        place = f'File "{path}", line {line}' if line else f'File "{path}"'
        lines.append("  [frames left out]" if frame == _GAP else f"  {place}, in {name}")
        if line and (source := linecache.getline(path, line).strip()):
            lines.append(f"    {source[:200]}{doubt_about(path, started)}")
    return "\n".join(lines)


def _without_runtime(frames: list[Frame]) -> list[Frame]:
    """Keep a user's own thread whole. Of the runtime's threads, keep what is inside the call to a hook."""
    ours = [index for index, (path, _, _) in enumerate(frames) if path.startswith(RUNTIME)]
    entries = [index for index in ours if frames[index][2] in ("enter_user_code", "run_tasks")]
    if entries:
        return frames[: entries[0]]
    inside = frames[: ours[0]] if ours and frames[ours[0]][2] == "wait_for_calls" else []
    if inside and not inside[-1][0].startswith(_WIRE) and _HUB not in inside[-1][0]:
        return inside  # a signal handler, between calls
    is_an_exporter = any(name == "worker" and _EXPORTER in path for path, _, name in frames)
    if is_an_exporter or any(frames[index][2] in _RUNTIME_LOOPS for index in ours):
        return []
    return frames


def _unescape(text: str) -> str:
    return re.sub(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8}))", lambda found: chr(int(found[0][2:], 16)), text)

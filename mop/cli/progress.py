"""How far a run has come and what holds it up, as words and as a bar on the terminal."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import unicodedata
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from mop.cli.common import Failure
from mop.logs.text import first_line, one_line
from worker_runtime.errors import Error
from worker_runtime.units import format_duration

if TYPE_CHECKING:
    from ipc.replies import RunStory
    from worker_runtime.client.routes import Handle, Progress

_DRAW_EVERY, _BAR_CELLS, _USUAL_WIDTH = 0.2, 24, 80
_ASK_FIRST_AT, _ASK_AT_LEAST_EVERY = 0.5, 5.0


def how_far(done: int | None, total: int | None) -> str:
    if done is None or total is None:
        return ""
    return f"{done:,} of {total:,}" + (f" ({100 * done // total}%)" if total else "")


def holdups(story: RunStory) -> dict[object, str]:
    """Why a run does not get on. A key changes only with what is worth telling again."""
    found: dict[object, str] = dict(story["unserved"].items())
    if retry := story["retry"]:
        run_id, step, attempt = retry["run_id"], retry["step_id"], retry["attempt"]
        what = f"the step {step} is being retried"
        if run_id != story["id"]:
            what = f"parts are being retried, such as {run_id} at {step}"
        found[step, attempt] = f"{what}; attempt {attempt:,} failed: {first_line(retry['error'])}"
    return found


@contextlib.contextmanager
def following(handle: Handle, story: Callable[[], RunStory]) -> Iterator[None]:
    """From a thread, so that the caller's wait is unbroken: a MOP that stops serves only awaited runs."""
    follower = _Follower(handle, story)
    if sys.stderr:
        threading.Thread(target=follower.follow, daemon=True).start()
    try:
        yield
    finally:
        follower.end()


class _Follower:
    """Tells of each holdup once, and on a terminal draws a bar below them."""

    def __init__(self, handle: Handle, story: Callable[[], RunStory]) -> None:
        self._handle, self._story = handle, story
        self._has_bar = bool(sys.stderr and sys.stderr.isatty())
        self._drawing, self._ended = threading.Lock(), threading.Event()

    def follow(self) -> None:
        began, ask_at, told = time.monotonic(), _ASK_FIRST_AT, set[object]()
        while not self._ended.wait(_DRAW_EVERY if self._has_bar else began + ask_at - time.monotonic()):
            seconds, found = time.monotonic() - began, {}
            with contextlib.suppress(Error, Failure, OSError):  # the wait tells of whatever matters
                if seconds >= ask_at:
                    ask_at = seconds + min(seconds, _ASK_AT_LEAST_EVERY)
                    found = holdups(self._story())
                bar = _line(self._handle.progress(), seconds) if self._has_bar else ""
                with self._drawing:
                    if not self._ended.is_set():
                        self._show([text for key, text in found.items() if key not in told], bar)
                told.update(found)

    def end(self) -> None:
        with self._drawing, contextlib.suppress(OSError):
            self._ended.set()
            self._show([], "")

    def _show(self, notes: list[str], bar: str) -> None:
        for note in notes:
            self._show([], "")
            print(f"mop: {one_line(note)}", file=sys.stderr, flush=True)
        if self._has_bar:
            _draw(bar)


def _line(progress: Progress, seconds: float) -> str:
    bar = ""
    if progress.total:
        filled = max(0, min(_BAR_CELLS, _BAR_CELLS * progress.done // progress.total))
        bar = f"[{'#' * filled:-<{_BAR_CELLS}}]"
    step = one_line(progress.step or "running")
    return "  ".join(
        filter(None, [bar, how_far(progress.done, progress.total), step, format_duration(seconds)])
    )


def _draw(line: str) -> None:
    """Over the line before, and short of the edge, since a line that wraps cannot be drawn over."""
    room, shown = (os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_WIDTH) - 1, ""
    for character in line:
        if (cells := 2 if unicodedata.east_asian_width(character) in "WF" else 1) > room:
            break
        room, shown = room - cells, shown + character
    sys.stderr.write(f"\r{shown}{' ' * room}\r")
    sys.stderr.flush()

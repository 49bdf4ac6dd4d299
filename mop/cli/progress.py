"""How far a run has come, as words and as a bar on the terminal."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mop.logs.text import one_line
from worker_runtime.errors import Error
from worker_runtime.units import format_duration

if TYPE_CHECKING:
    from worker_runtime.client.routes import Handle, Progress

_DRAW_EVERY, _BAR_CELLS, _USUAL_WIDTH = 0.2, 24, 80


def how_far(done: int | None, total: int | None) -> str:
    if done is None or total is None:
        return ""
    return f"{done:,} of {total:,}" + (f" ({100 * done // total}%)" if total else "")


@contextlib.contextmanager
def progress_bar(handle: Handle) -> Iterator[None]:
    """From a thread, so that the caller's wait is unbroken: a MOP that stops serves only awaited runs."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    bar = _Bar()
    threading.Thread(target=bar.follow, args=(handle,), daemon=True).start()
    try:
        yield
    finally:
        bar.clear()


class _Bar:
    def __init__(self) -> None:
        self._drawing, self._ended = threading.Lock(), threading.Event()

    def follow(self, handle: Handle) -> None:
        began = time.monotonic()
        while not self._ended.wait(_DRAW_EVERY):
            with contextlib.suppress(Error, OSError):  # the wait tells of whatever matters
                line = _line(handle.progress(), time.monotonic() - began)
                with self._drawing:
                    if not self._ended.is_set():
                        _draw(line)

    def clear(self) -> None:
        with self._drawing, contextlib.suppress(OSError):
            self._ended.set()
            _draw("")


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

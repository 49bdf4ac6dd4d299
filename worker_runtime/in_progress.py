"""The step, the event or the trace that the calling code is part of."""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from worker_runtime.errors import Error
from worker_runtime.running_step import Step


class Event(NamedTuple):
    topic: str
    value: Any


class Attempt:
    """One go at a step. Its tasks share it, also those that outlive the step."""

    def __init__(self, step: Step, pid: int) -> None:
        self.step, self.pid = step, pid
        self.starts: Any = None
        """The client's count of the runs that it has started."""


events: ContextVar[Event] = ContextVar("event")
attempts: ContextVar[Attempt] = ContextVar("attempt")
batches: ContextVar[list[Step]] = ContextVar("batch")
on_a_calls_thread: ContextVar[int] = ContextVar("the thread of an overlapping call")


def trace() -> str:
    """Where the calling code is in a trace, if it is in one."""
    if "opentelemetry.trace" not in sys.modules:
        return ""
    return _reader_of_traces()()


@functools.cache
def _reader_of_traces() -> Callable[[], str]:
    from worker_runtime.traces import carrying

    return carrying.current


def _outside(what: str, mark: str) -> Error:
    return Error(
        f"mop.current_{what}() works only inside a method or function marked @mop.{mark}, and not in a "
        f"thread, pool or process that it hands work to; call it before, and pass the {what} as an argument"
    )


def current_step() -> Step:
    """The step that is running, with its ids, its `key`, and the means to report and to checkpoint."""
    if (found := attempts.get(None)) is None:
        if batches.get(None):
            raise Error("a batch has a step for each item; use mop.current_steps()")
        raise _outside("step", "step")
    return found.step


def current_steps() -> list[Step]:
    """The step of each item of a batch, in their order."""
    return [*batches.get([])] or [current_step()]


def current_event() -> Event:
    """The event that is being handled, with its real `topic`."""
    if (event := events.get(None)) is None:
        raise _outside("event", "on")
    return event

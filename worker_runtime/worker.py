"""The class that users extend."""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from worker_runtime import context
from worker_runtime.client import Client
from worker_runtime.context import Context
from worker_runtime.errors import Error

_T = TypeVar("_T")


class _Again(enum.Enum):
    AGAIN = "AGAIN"


AGAIN = _Again.AGAIN
"""Return this from `do_work` to run the next cycle at once."""


class _Provided(Generic[_T]):
    """A read-only view that, unlike a property, gives way to an attribute of the same name."""

    def __init__(self, read: Callable[[Context], _T]) -> None:
        self._read = read

    def __get__(self, worker: Worker | None, owner: type) -> _T:
        if worker is None:
            return self  # type: ignore[return-value]
        return self._read(context_of(worker))


class Worker:
    """A unit of work that runs in its own process. Every hook is optional, and may be `async def`."""

    name: _Provided[str] = _Provided(lambda here: here.name)
    replica: _Provided[int] = _Provided(lambda here: here.replica)
    settings: _Provided[dict[str, Any]] = _Provided(lambda here: here.settings)
    log: _Provided[logging.Logger] = _Provided(lambda here: here.log)
    stopping: _Provided[bool] = _Provided(lambda here: here.stopping.is_set)
    supervisor: _Provided[Client] = _Provided(lambda here: here.client)

    def wait(self, seconds: float) -> bool:
        """Sleep, but return as soon as the worker is stopping. Returns whether it is."""
        return context_of(self).stopping.wait(seconds)

    def initialize(self) -> Any:
        """Open what the worker needs. Called once per process, first."""

    def start(self) -> Any:
        """Called after `initialize`. Workers of a later priority wait for it to return."""

    def do_work(self) -> Any:
        """One cycle, called on the worker's schedule."""

    def stop(self) -> Any:
        """Called once, after the call in progress has ended, if `initialize` returned."""

    def is_healthy(self) -> Any:
        """Called at each health check. Too many false answers in a row restart the replica."""
        return True

    def get_stats(self) -> Any:
        """Called at each health check. Returns a dict whose keys join the standard stats."""
        return {}


def context_of(worker: Worker) -> Context:
    here: Context = worker.__dict__.get("_mop_context") or context.active()
    return here


def create(kind: type[Worker], here: Context) -> Worker:
    """Make the worker, with its attributes in place before its own `__init__` runs."""
    worker = here.worker = kind.__new__(kind)
    worker.__dict__["_mop_context"] = here
    kind.__init__(worker)
    return worker


def current() -> Worker:
    """The worker that this process runs; for plain functions and library code."""
    worker = context.active().worker
    if worker is None:
        raise Error("mop.current() has no worker yet while modules are imported; call it inside a function")
    return worker

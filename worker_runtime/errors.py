"""The exceptions that MOP raises in users' code."""

from collections.abc import Iterable


class Error(Exception):
    """The base of all MOP's errors."""

    run_id: str | None = None
    """From `routes.start`: the run, which may have been stored all the same."""
    run_ids: list[str] | None = None
    """The same, from `routes.start_many`."""
    index: int | None = None
    """From `map`: the item's place, from 0."""


class Timeout(Error):
    """The time allowed has passed."""


class Unavailable(Error):
    """What was asked for exists, but cannot serve now."""


class NotRunning(Unavailable):
    """No MOP is running on this state folder."""


class Full(Unavailable):
    """There is no room for the request at present, and nothing of it has been done."""


class NotFound(Error):
    """No such worker, action, script, route or run."""


class Refused(Error):
    """A failure whose message says it all, so that it is reported with no traceback."""


class NotRestarted(Refused):
    """A restart was refused before any replica was touched."""


class ProgramFailed(Refused):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Relayed(Exception):
    """Raised by a built-in worker's action, so that the caller gets the error inside as it is."""


class Invalid(Error, ValueError, TypeError):
    """An argument or a value that MOP cannot take."""


class RemoteError(Error):
    """Code in another process raised, or its process died. `traceback` is from there."""

    cut_short = False
    """The call never ended, so it may have done any part of its work."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message, traceback)
        self.message, self.traceback = message, traceback

    def __str__(self) -> str:
        return f"{self.message}\n\n{self.traceback}" if "\n" in self.traceback else self.message


class CutShort(RemoteError):
    """How the parent sends a RemoteError that is `cut_short`."""


class Deadlock(Error):
    """Every replica that could serve the call is itself waiting on the caller."""


class CircuitOpen(Error):
    """A circuit breaker is refusing calls."""


class RouteFailed(RemoteError):
    """A run has failed for good. `step_id` names the step, and `error` is what it raised."""

    def __init__(self, run_id: str, step_id: str, error: str, traceback: str = "") -> None:
        super().__init__(f"run {run_id} failed at step {step_id}: {error}", traceback)
        self.run_id, self.step_id, self.error = run_id, step_id, error
        self.args = run_id, step_id, error, traceback


class Cancelled(Error):
    """The run that was waited for has been cancelled."""


class Suspended(BaseException):
    """Ends a step at its checkpoint. It is no Exception, so that the step's own handlers let it through."""


class Abort(Error):
    """Raise this in a step to fail its run at once, with no further attempt."""


class Requeue(Error):
    """Raise this in a step to have it run again later, without spending an attempt."""


def named(name: str, arguments: Iterable[object]) -> Error:
    """As it has come from another process."""
    if name == CutShort.__name__:
        lost = RemoteError(*map(str, arguments))
        lost.cut_short = True
        return lost
    kind = Unavailable if name == Full.__name__ else globals().get(name, Error)
    error: Error = kind(*arguments)
    return error


for _public in (
    Error,
    Timeout,
    Unavailable,
    NotFound,
    Invalid,
    RemoteError,
    Deadlock,
    CircuitOpen,
    RouteFailed,
    Cancelled,
    Abort,
    Requeue,
):
    _public.__module__ = "mop"  # as tracebacks should name them

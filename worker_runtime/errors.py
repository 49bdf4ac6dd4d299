"""The exceptions that MOP raises in users' code."""


class Error(Exception):
    """The base of all MOP's errors."""

    def wire_arguments(self) -> tuple[object, ...]:
        """What it takes to make this error again in another process."""
        return self.args


class Timeout(Error):
    """The time allowed has passed."""


class Unavailable(Error):
    """What was asked for exists, but cannot serve now."""


class NotRunning(Unavailable):
    """No MOP is running on this state folder."""


class NotFound(Error):
    """No such worker, action, script, route or run."""


class Refused(Error):
    """A failure whose message says it all, so that it is reported with no traceback."""


class Invalid(Error, ValueError, TypeError):
    """An argument or a value that MOP cannot take."""


class RemoteError(Error):
    """Code in another process raised, or its process died. `traceback` is from there."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message, traceback)
        self.message, self.traceback = message, traceback

    def __str__(self) -> str:
        return f"{self.message}\n\n{self.traceback}".rstrip()


class Deadlock(Error):
    """Every replica that could serve the call is itself waiting on the caller."""


class CircuitOpen(Error):
    """A circuit breaker is refusing calls."""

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

"""What the parent asks of a worker's process, and the replies. Fields of type bytes hold encoded values."""

from typing import NamedTuple

from ipc.wire import message


@message
class Describe(NamedTuple):
    """Import the target, and report which of `options` it sets as class attributes."""

    target: str
    settings: bytes
    options: list[str]


@message
class Initialize(NamedTuple):
    options: bytes


@message
class Start(NamedTuple):
    pass


@message
class Work(NamedTuple):
    pass


@message
class Check(NamedTuple):
    pass


@message
class Stop(NamedTuple):
    pass


@message
class Description(NamedTuple):
    options: bytes
    has_do_work: bool


@message
class Started(NamedTuple):
    """`program_pid` is the program that this worker stands for, if it is only a wrapper."""

    program_pid: int | None


@message
class Done(NamedTuple):
    seconds: float = 0.0
    again: bool = False


@message
class Failed(NamedTuple):
    error: str
    traceback: str = ""
    seconds: float = 0.0


@message
class Checked(NamedTuple):
    """`healthy` is None when the process is alive but could give no verdict. `stats` is JSON."""

    healthy: bool | None
    detail: str = ""
    stats: str | None = None

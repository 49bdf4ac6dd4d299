"""What clients ask of the parent: workers, the command line and `mop.connect` alike.

A request travels as (id, caller, name, fields). Its reply is (id, error, result), where `error` is None or
the name of an exception, whose arguments are then the result. Fields of type bytes hold encoded values.
"""

from typing import NamedTuple


class GetStatus(NamedTuple):
    pass


class GetHealth(NamedTuple):
    pass


class GetRestarts(NamedTuple):
    worker: str


class GetStacks(NamedTuple):
    worker: str


class Shutdown(NamedTuple):
    """Answered with the parent's pid: at once or, with `wait`, when everything else has stopped."""

    wait: bool = False

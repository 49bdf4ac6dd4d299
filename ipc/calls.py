"""What the parent asks of a worker's process, and the replies. Bytes in them are encoded values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ipc.large import Value
from ipc.wire import Message, make, message

ONE_ITEM = "item"
"""The `form` of arguments that are not a dict, but the action's one argument."""
LONGEST_CHUNK, LONGEST_SERIES = 0.1, 0.001


@message
class Describe(NamedTuple):
    """Import the target, and report which of `options` it sets as class attributes."""

    target: str
    settings: bytes
    options: list[str]
    wraps: str | None
    """A second target, for a built-in worker that serves a user's object."""
    fresh: bool = False
    """Answer `Stale`, if what was preloaded may not be what is on disk."""
    watched: bool = False
    """Report each import of the user's code, from now on."""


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
class Action(NamedTuple):
    name: str
    arguments: Value
    deadline: float
    form: str | None
    trace: str = ""
    """The caller's place in a trace, as `worker_runtime.traces.carrying` writes it."""


@message
class Event(NamedTuple):
    topic: str
    value: bytes
    methods: list[str]
    later: Sequence[bytes] = ()
    """More values, to be handled in turn until one fails or LONGEST_SERIES has passed."""
    tray: Any = None
    """It gets an empty entry before each of those begins."""


@message
class Step(NamedTuple):
    method: str
    payload: bytes
    run_id: str
    route: str
    step_id: str
    attempt: int
    resume: bytes = b""
    trace: str = ""


@message
class Chunk(NamedTuple):
    """Items of a map, to be done in turn until one fails or LONGEST_CHUNK has passed. Answered with `Last`.

    The results before the last are added to the file `tray` as they come, so that a crash loses none of them.
    """

    name: str
    items: list[Value]
    deadline: float
    tray: Any
    trace: str = ""


@message
class ActionBatch(NamedTuple):
    members: list[Action]

    @classmethod
    def from_wire(cls, members: list[Any]) -> "ActionBatch":
        return cls([Action(*one) for one in members])


@message
class StepBatch(NamedTuple):
    members: list[Step]

    @classmethod
    def from_wire(cls, members: list[Any]) -> "StepBatch":
        return cls([Step(*one) for one in members])


class Enclosed(NamedTuple):
    """A message inside another."""

    name: str
    fields: Any

    @classmethod
    def of(cls, item: Message) -> "Enclosed":
        return cls(type(item).__name__, item)


def opened(enclosed: Any) -> Any:
    return make(*enclosed)


@message
class Overlapping(NamedTuple):
    """A call that begins at once, beside any others. An async one is cancelled after `timeout`."""

    request: Enclosed
    is_async: bool
    timeout: float | None


class Check(NamedTuple):
    """Never sent: a health lane asks with one byte."""


@message
class Drain(NamedTuple):
    """Let an EventWorker's threads finish their events. `Stop` does so too."""


@message
class Stop(NamedTuple):
    pass


class Manner(NamedTuple):
    """How a method takes its calls. Zero is for one that is not marked so."""

    batch: int = 0
    wait: float = 0.0
    concurrency: int = 0
    is_async: bool = False

    @property
    def at_once(self) -> int:
        """How many calls one replica can have in hand."""
        return (self.batch or 1) * (self.concurrency or 1)


class Parameter(NamedTuple):
    name: str
    type: str | None
    required: bool
    default: str | None
    """Its repr."""
    hint: str | None = None
    """The default, as it would be typed."""
    choices: list[str] | None = None
    takes_null: bool = False


class OfferedAction(NamedTuple):
    name: str
    help: str
    parameters: list[Parameter]
    manner: Manner = Manner()


class Subscription(NamedTuple):
    method: str
    pattern: str
    broadcast: bool


class OfferedStep(NamedTuple):
    method: str
    name: str
    attempts: int
    timeout: float | None
    backoff: float
    manner: Manner = Manner()
    spacing: float = 0.0
    """The seconds from one beginning to the next, by its `rate`."""


@message
class Description(NamedTuple):
    options: bytes
    has_do_work: bool
    is_event_worker: bool
    actions: list[OfferedAction]
    subscriptions: list[Subscription]
    steps: list[OfferedStep]
    prepares: bool = False
    tells_backlog: bool = False

    @property
    def needs_job_lane(self) -> bool:
        return bool(self.actions or self.subscriptions or self.steps)

    @classmethod
    def from_wire(cls, *fields: Any) -> "Description":
        plain = cls(*fields)
        return plain._replace(
            actions=[
                OfferedAction(name, help, [Parameter(*one) for one in parameters], Manner(*manner))
                for name, help, parameters, manner in plain.actions
            ],
            subscriptions=[Subscription(*one) for one in plain.subscriptions],
            steps=[OfferedStep(*one)._replace(manner=Manner(*one[5])) for one in plain.steps],
        )


@message
class Stale(NamedTuple):
    pass


@message
class Done(NamedTuple):
    seconds: float = 0.0
    again: bool = False


@message
class Result(NamedTuple):
    """A step that passes its payload on unchanged has no value."""

    value: Value | None


@message
class Results(NamedTuple):
    """A reply for each member of a batch."""

    replies: list[Enclosed]


@message
class Last(NamedTuple):
    """The reply to the last item of a chunk that was begun, and the number of those before it."""

    reply: Enclosed
    before: int


@message
class Declined(NamedTuple):
    """The error that the call's caller is to get: its name and its arguments."""

    kind: str
    arguments: list[str]


@message
class Interrupted(NamedTuple):
    """MOP signalled a descendant during the call, so its outcome cannot be trusted."""


@message
class Failed(NamedTuple):
    error: str
    traceback: str = ""
    seconds: float = 0.0
    verdict: str | None = None
    """From a step: "abort" or "requeue"."""
    exit_code: int | None = None
    """The call asked for its process to end."""
    program_status: int | None = None
    """Of the program that the cycle stands for."""


@message
class Checked(NamedTuple):
    """`healthy` is None when the process is alive but could give no verdict. `stats` is JSON."""

    healthy: bool | None
    detail: str = ""
    stats: str | None = None
    longest_event: float = 0.0
    """For how long an EventWorker's oldest `process_event` has been running."""
    deadlocked: bool = False
    traceback: str = ""


JOBS = frozenset({Work, Action, Chunk, ActionBatch, Step, StepBatch, Event})
"""The requests that are a worker's work, as against its hooks."""

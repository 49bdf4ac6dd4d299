"""What clients ask of the parent: workers, the command line and `mop.connect` alike.

A request travels as (id, caller, name, fields). Its reply is (id, error, result), where `error` is None or
the name of an exception, whose arguments are then the result. Bytes and each `Value` are encoded values.
"""

from typing import Any, NamedTuple

from ipc.large import Value


class GetStatus(NamedTuple):
    pass


class GetHealth(NamedTuple):
    pass


class GetRestarts(NamedTuple):
    worker: str


class GetHistory(NamedTuple):
    """Answered with HistoryEntry, newest first."""

    worker: str | None = None
    """A worker, even a removed one, NAME.REPLICA or `route/NAME`; None for all of them and MOP itself."""
    kinds: tuple[str, ...] = ()
    """None of them means all."""
    limit: int = 100
    """At most 500."""
    each: int | None = None
    """At most so many of each worker, kind and outcome, so that the common do not hide the rare."""
    after: float = 0.0
    """A Unix time."""
    without: tuple[str, ...] = ()
    """Outcomes to leave out."""


class GetStacks(NamedTuple):
    worker: str
    native: bool = False


class Profile(NamedTuple):
    """Of a worker or one replica. Answered with a Profile, at most 15 s later than `seconds` (1 to 300)."""

    worker: str
    seconds: float = 10.0


class Shutdown(NamedTuple):
    """Answered with the parent's pid or, with `wait`, with the harms once everything else has stopped."""

    wait: bool = False


class Restart(NamedTuple):
    worker: str
    force: bool = False
    wait: bool = True


class GetInstances(NamedTuple):
    pass


# Key-value spaces. Users know the first three; the client keeps its own records in the others.
SHARED, BUS, STORE = "shared", "bus", "store"
OFFSETS, STATES, BREAKERS = "offsets", "states", "breakers"
SCRIPTS, SCRIPT_SOURCES = "scripts", "script sources"

# With these texts, Unavailable says that nothing was changed, and that the client can carry on by itself.
MAKING_ROOM = "the space is full, and its expired keys are still being cleared away"
TOO_LARGE_TO_DECODE = "the value is too large for MOP itself to compare or add to"

KEYS_PER_PAGE = 500
Page = tuple[list[str], str | None]
"""Some keys, and the cursor of the next page if there is one. On Redis, keys may repeat and have no order."""


class Get(NamedTuple):
    space: str
    key: str


class Put(NamedTuple):
    space: str
    key: str
    value: Value
    ttl: float | None = None


class Delete(NamedTuple):
    space: str
    key: str


class Exists(NamedTuple):
    space: str
    key: str


class Keys(NamedTuple):
    """Answered with a Page. The parent keeps nothing between pages."""

    space: str
    key: str
    """The prefix."""
    cursor: str | None


class Increment(NamedTuple):
    space: str
    key: str
    by: bytes


class CompareAndSet(NamedTuple):
    space: str
    key: str
    expected: Value | None
    value: Value
    ttl: float | None = None
    keep_ttl: bool = False


SpaceRequest = Get | Put | Delete | Exists | Keys | Increment | CompareAndSet


class Publish(NamedTuple):
    topic: str
    value: bytes


class GetActions(NamedTuple):
    worker: str


class CallAction(NamedTuple):
    """`deadline` is on the machine's monotonic clock. `form` is "text" or "json" for arguments to convert."""

    worker: str
    action: str
    arguments: Any
    """A Value, which its handler can check faster."""
    deadline: float
    form: str | None = None
    trace: str = ""


class WithdrawCall(NamedTuple):
    """Its caller, on the same connection, has been cancelled."""

    worker: str
    request_id: int


class CallEach(NamedTuple):
    """Some items of a map. Answered with a Portion."""

    worker: str
    action: str
    items: list[Any]
    """Each is a Value, which is too slow to check one by one."""
    deadline: float
    trace: str = ""


class Portion(NamedTuple):
    """What became of the first few items. The rest have not begun. It arrives as a list."""

    tray: Any
    """A file with the results before the last, each after its length, or None."""
    error: str | None
    last: Any
    """The last item's result, or the arguments of its error."""
    seconds: float
    at_once: int
    """How many requests the worker can have in hand."""
    takes_chunks: bool


class Mask(NamedTuple):
    """Answered with the texts as the log would show them: as fields, if they have a name."""

    names_and_texts: list[tuple[str, str]]


class CountEvents(NamedTuple):
    """What an EventWorker's threads have done since its last report."""

    worker: str
    replica: int
    events: int
    processed: int
    errors: int
    seconds: float
    errors_in_a_row: int
    last_error: str
    last_traceback: str = ""


class StartRuns(NamedTuple):
    """`route` is a name or a built definition, and `runs` are (id, payload). `fresh` ids cannot be known yet.

    Answered with whether the route begins with steps that its caller waits for, and the ids that were known.
    """

    route: Any
    runs: list[tuple[str, Value]]
    fresh: bool
    priority: int = 0
    not_before: float = 0.0
    """A Unix time."""
    trace: str = ""


class AwaitRun(NamedTuple):
    run_id: str
    to_the_end: bool
    deadline: float


class GetResults(NamedTuple):
    """Answered with the results of the first few, as far as they are done and small."""

    run_ids: list[str]


class GetProgress(NamedTuple):
    """Answered with a step's id, how much is done and the total. Each may be None."""

    run_id: str


class CountTolerated(NamedTuple):
    """The failed parts that a run has gone on without, and that are still kept."""

    run_id: str


class CancelRuns(NamedTuple):
    """By one of the three. Answered with the number of runs that are known to have been cancelled."""

    run_id: str = ""
    route: str = ""
    step: str = ""


class ListRuns(NamedTuple):
    """Answered with a RunPage, the latest first. `search` is looked for in ids and errors."""

    route: str | None = None
    status: str | None = None
    search: str | None = None
    cursor: str | None = None
    most: int = 100
    followed: tuple[str, ...] = ()
    """The ids of runs to look up besides, whether or not they match."""
    step: str | None = None


class DescribeRun(NamedTuple):
    """Answered with a RunStory."""

    run_id: str


class OutlineRun(NamedTuple):
    """Answered with a RunOutline, of its payload or result."""

    run_id: str


class TellOfStep(NamedTuple):
    """From a running step, with its progress if it has any. Answered with whether its run is cancelled."""

    run_id: str
    step_id: str
    progress: tuple[int, int] | None


class SaveCheckpoint(NamedTuple):
    """Answered, once it is stored, with whether the step must end now."""

    run_id: str
    step_id: str
    value: Value


class ReadStored(NamedTuple):
    """The large payload for which a step was given this reference."""

    reference: bytes


class StoreResult(NamedTuple):
    """A running step's large result. Answered with the reference that the step is to give in its place."""

    run_id: str
    value: Value


class GetRun(NamedTuple):
    run_id: str


class GetRoutes(NamedTuple):
    pass


class GetFailedRuns(NamedTuple):
    pass


class RetryRuns(NamedTuple):
    """None is all of them."""

    run_id: str | None


class DiscardRun(NamedTuple):
    """None is all the tolerated parts."""

    run_id: str | None


class StopWorker(NamedTuple):
    worker: str


class StartWorker(NamedTuple):
    worker: str


class Scale(NamedTuple):
    worker: str
    replicas: int | None
    """None lets it follow its work again."""


class Trigger(NamedTuple):
    worker: str
    wait: bool


class Reload(NamedTuple):
    restart_all: bool = False


class Signal(NamedTuple):
    """Answered with the replicas that it was sent to."""

    worker: str
    number: int


class GetLogs(NamedTuple):
    """The recent lines or, given an earlier answer's `cursor`, the next ones as soon as there are any."""

    worker: str | None
    cursor: int | None = None


class GetSamples(NamedTuple):
    """Each replica's samples from monitoring rounds later than the one numbered `after`."""

    after: int


class GetFigures(NamedTuple):
    pass


class AwaitScrape(NamedTuple):
    """From a worker that has metrics of its own. It brings those for the scrape before."""

    incarnation: int
    collected: bytes | None


class GetAdmin(NamedTuple):
    pass

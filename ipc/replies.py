"""The replies to an operator's other requests: plain data, like the status, with keys in this order."""

from typing import Literal, NamedTuple, NotRequired, TypedDict

from ipc.states import Condition, ReplicaState
from ipc.status import CodeLine, Problem


class Health(TypedDict):
    state: str
    """The value of a State."""
    healthy: bool
    ready: bool
    unwell: list[str]


class RestartRecord(TypedDict):
    reason: str
    """The value of a Reason."""
    time: str
    detail: str
    replica: int
    pid: int | None
    stack: str | None
    exit_status: int | None
    last_lines: list[str]


HistoryKind = Literal["restart", "cycle", "slot", "job", "problem", "start", "end"]


class HistoryEntry(TypedDict):
    time: str
    kind: HistoryKind
    worker: str | None
    """`route/NAME` for a cron route, and None for MOP itself."""
    replica: int | None
    outcome: str
    """Of a restart, its Reason. Of a cycle, slot or job: succeeded, failed or interrupted; a slot may also be
    missed, and a route's started. Of a problem: opened or cleared. Of an end: stopped, error, failed_start
    or killed."""
    detail: str
    slot: str | None
    seconds: float | None
    stack: str | None
    last_lines: list[str]
    line: CodeLine | None
    pid: int | None
    exit_status: int | None
    count: int
    """Above 1, it is the latest of so many repeats, or stands for so many missed slots."""
    since: str | None
    """The time of the first of those repeats."""
    problems: list[Problem]
    """Of an end: those that were open."""


class ReplicaStacks(TypedDict):
    replica: int
    pid: int | None
    state: ReplicaState
    call_run: str | None
    stack: str
    line: CodeLine | None


class HotLine(TypedDict):
    file: str
    line: int
    function: str
    code: str
    samples: int
    """In which a thread was at work on this very line."""
    percent: float
    """Of all the profile's samples."""


class Profile(TypedDict):
    worker: str
    replicas: list[int]
    """Those that were sampled."""
    seconds: float
    samples: int
    """Of threads at work. With none, the worker was idle."""
    lines: list[HotLine]
    """The hottest first."""
    own_lines: list[HotLine]
    """The same, with the time of a library given to the user's line that called it."""
    notes: list[str]
    """Sentences on what is missing, and why."""
    flame_graph: str | None
    """An SVG document with a viewBox and no script, style or link. A page may parse it with DOMParser."""


class RunRecord(TypedDict):
    id: str
    route: str
    status: str
    step: str | None
    step_id: str | None
    attempt: int | None
    error: str | None
    traceback: str | None
    priority: str
    started: str | None
    held_until: str | None
    ended: str | None


class FailedTotals(TypedDict):
    runs: int
    """Those that can be retried."""
    tolerated: int


class RunPage(TypedDict):
    runs: list[RunRecord]
    cursor: str | None
    """Of the next page, if there may be one."""
    followed: list[RunRecord]
    totals: FailedTotals | None
    """In a listing of all the failed runs."""


class FailedAttempt(TypedDict):
    run_id: str
    step_id: str
    attempt: int
    time: str
    error: str
    traceback: str | None
    line: CodeLine | None
    is_last: bool


class RunProgress(TypedDict):
    done: int
    total: int
    failed: int | None
    """Of those that are done, if that is known."""
    of_parts: bool


class PartAtWork(TypedDict):
    run_id: str
    replica: str
    seconds: float


class Retry(TypedDict):
    """An attempt that has failed, and is not the last."""

    run_id: str
    step_id: str
    attempt: int
    error: str


class RunStory(RunRecord):
    line: CodeLine | None
    most_attempts: int | None
    at_work: str | None
    """The replica of this instance that has its step in hand."""
    parts_at_work: list[PartAtWork]
    """Some of those that this instance is running, the longest first."""
    retry: Retry | None
    """Of the run, or of one of its parts, if that has yet to get past the step."""
    unserved: dict[str, str]
    """By step, why one that it may need is not served."""
    ahead: list[str]
    """The ids of the steps and shapes that follow."""
    progress: RunProgress | None
    attempts: list[FailedAttempt]
    """Its own and its parts', the latest first."""
    parts: list[RunRecord]
    """Some of its parts and children, the failed ones first."""
    is_held: bool
    """It is a failed part that its run has not gone on without."""
    is_foreign: bool
    """Another instance started it, so it takes a scan of the broker to find."""


class RunOutline(TypedDict):
    is_result: bool
    text: str | None
    """None if the value is in the broker, or was dropped there."""


class RunWithPayload(RunRecord):
    payload: bytes | None
    """Encoded. Once the run is done, it is the result."""


class LogLines(TypedDict):
    cursor: int
    skipped: bool
    lines: list[tuple[str, str, str, str]]
    """Each is the time, level, origin and text."""


class Sample(NamedTuple):
    """It arrives as a list."""

    round: int
    time: float
    condition: Condition
    cpu_percent: float
    memory_bytes: int
    calls: int
    errors: int
    restarts: int
    """The last three are totals."""


class SampleRounds(TypedDict):
    round: int
    interval: float
    kept: int
    replicas: dict[str, list[Sample]]


class AdminAccess(TypedDict):
    listen: tuple[str, int]
    token: NotRequired[str]


class ChangeOutcome(TypedDict):
    """Of restarting, stopping, starting or scaling a worker."""

    stopped: bool
    harms: list[str]


class ParameterListing(TypedDict):
    name: str
    type: str | None
    required: bool
    default: str | None
    hint: str | None
    """The default, as it would be typed."""
    choices: list[str] | None
    takes_null: bool


class ActionListing(TypedDict):
    name: str
    help: str
    parameters: list[ParameterListing]

"""The status: what `mop status --json` prints, `Client.status` returns and other instances read on the bus.

It is plain data, with its keys in the order given here. An enum travels as its value, and a time as ISO 8601
text. Workers and `mop status` import this only under TYPE_CHECKING, so that they start no slower for it.
"""

from typing import Any, Literal, NotRequired, TypedDict, final

from ipc.states import BreakerState, CallKind, ReplicaState

ANY_STEP = "(any)"
"""Among the steps, it has the failed runs whose step this instance does not know."""


class CodeLine(TypedDict):
    """A place in the user's own code."""

    file: str
    line: int
    function: str
    code: str
    """Empty if the source could not be read."""


class Problem(TypedDict):
    id: str
    """The same for as long as it is open, and whenever it opens again."""
    kind: str
    severity: Literal["error", "warning"]
    since: str
    worker: str | None
    replica: int | None
    step: str | None
    message: str
    """One line, which names what it is about."""
    line: CodeLine | None


class LastRestart(TypedDict):
    reason: str
    """The value of a Reason."""
    time: str
    detail: str
    stack: str | None


class CallCounts(TypedDict):
    count: int
    errors: int
    seconds: float


class EventCounts(TypedDict):
    waiting: int
    dropped: int
    """For the whole worker."""
    errors: int


class SavedState(TypedDict):
    state: Any
    data: Any


class BreakerStatus(TypedDict):
    state: BreakerState
    failures: int


class ReplicaStatus(TypedDict):
    name: str
    replica: int
    pid: int | None
    state: ReplicaState
    healthy: bool
    problem: str | None
    crash_looping: bool
    failing: bool
    call_overdue: bool
    traceback: str | None
    restarts_by_reason: dict[str, int]
    restarts: int
    last_restart: LastRestart | None
    uptime_seconds: float | None
    cpu_percent: float | None
    cpu_seconds: float | None
    memory_bytes: int | None
    threads: int | None
    """The size of its fixed native pools, which is `self.threads`."""
    pool_threads: int | None
    """That of its largest resizable pool, as of its latest call."""
    template_pid: int | None
    call: str | None
    call_run: str | None
    """If the call is a step, the id of its run or part; of a batch, the first."""
    call_age_seconds: float | None
    calls: dict[CallKind, CallCounts]
    next_run: str | None
    has_cycles: bool
    events: EventCounts | None
    saved_state: SavedState | None
    breakers: dict[str, BreakerStatus]
    stats: dict[str, Any]
    """The worker's own, then StandardStats."""


class StateDirStatus(TypedDict):
    free_bytes: int
    problem: str | None


class SharedMemoryStatus(TypedDict):
    used_bytes: int
    limit_bytes: int


class Autoscaling(TypedDict):
    min: int
    max: int
    replicas: int
    pinned: bool


class BusStatus(TypedDict):
    engine: str
    connected: bool
    problem: str | None


class BrokerStatus(TypedDict):
    engine: str
    problem: str | None


class _Item(TypedDict):
    mode: str
    name: NotRequired[str]
    each: NotRequired[bool | str]
    tolerate: NotRequired[int]


@final
class StepItem(_Item):
    step: str


@final
class SubrouteItem(_Item):
    route: str


@final
class ShapeItem(_Item):
    shape: str
    """parallel, choose or split."""
    key: NotRequired[str]
    branches: "dict[str, RouteItem]"
    """By name or case."""
    shares: NotRequired[dict[str, float]]
    """Of a split's branches, from 0 to 1."""


RouteItem = StepItem | SubrouteItem | ShapeItem


class CronRouteStatus(TypedDict):
    cron: str
    timezone: str
    next_run: str | None
    """In the past while that slot waits."""


class StepStatus(TypedDict):
    worker: str | None
    waiting: int
    running: int
    failed: int
    consumers: int
    rate: float
    """Successes in each second, in this instance, over the last minute."""
    seconds: float | None
    """The mean time of an attempt here, in the latest minute that had any."""


class RoutesOverview(TypedDict):
    """The part of the status that is also the reply to GetRoutes."""

    broker: BrokerStatus
    routes: dict[str, list[RouteItem]]
    steps: dict[str, StepStatus]
    cron_routes: dict[str, CronRouteStatus]


class ScriptStatus(TypedDict):
    file: str
    from_folder: bool
    version: int
    digest: str | None
    kind: str | None
    broken: str | None
    last_error: str | None


class Status(TypedDict):
    """That of another instance may be from an older MOP, and lack the fields added since."""

    name: str
    instance: str
    state: str
    """The value of a State."""
    healthy: bool
    time: str
    host: str
    pid: int
    started: str
    """To the microsecond, which tells this MOP from an earlier one with the same pid."""
    uptime_seconds: float
    problems: list[Problem]
    """Errors first, and then the oldest."""
    state_dir: StateDirStatus
    shared_memory: SharedMemoryStatus
    log_lines_dropped: int
    bus: BusStatus
    broker: BrokerStatus
    routes: dict[str, list[RouteItem]]
    steps: dict[str, StepStatus]
    cron_routes: dict[str, CronRouteStatus]
    scripts: dict[str, ScriptStatus]
    autoscaling: dict[str, Autoscaling]
    stopped: list[str]
    """The workers that an operator has stopped."""
    without_replicas: list[str]
    workers: list[ReplicaStatus]

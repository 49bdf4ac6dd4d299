"""The status and the figures in Prometheus's text format. Users' names are only ever the values of labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from ipc.states import Reason, ReplicaState, State
from ipc.stats import StandardStats
from ipc.wire import unpack_plain
from mop.builtins.admin.own_metrics import OwnFamilies

if TYPE_CHECKING:
    from ipc.metrics import Buckets, Figures
    from ipc.status import Problem, ReplicaStatus, Status, StepStatus

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Samples = Iterable[tuple[dict[str, str], float | None]]

_OF_EACH_REPLICA: list[tuple[str, str, Callable[[ReplicaStatus], float | None]]] = [
    ("healthy", "Whether the replica is well.", lambda it: it["healthy"]),
    ("crash_looping", "Whether it keeps restarting.", lambda it: it["crash_looping"]),
    ("failing", "Whether its last three cycles raised.", lambda it: it["failing"]),
    ("call_overdue", "Whether a call is older than busy_timeout.", lambda it: it["call_overdue"]),
    ("call_age_seconds", "The age of the call in progress.", lambda it: it["call_age_seconds"] or 0),
    ("uptime_seconds", "The age of its process.", lambda it: it["uptime_seconds"]),
    ("memory_bytes", "The resident size of its process.", lambda it: it["memory_bytes"]),
    ("cpu_seconds_total", "CPU time of its process.", lambda it: it["cpu_seconds"]),
    ("dowork_total", "Cycles, with those that raised.", lambda it: it["calls"]["cycle"]["count"]),
    ("dowork_error_total", "Cycles that raised.", lambda it: it["calls"]["cycle"]["errors"]),
    ("dowork_seconds_total", "Time spent in cycles.", lambda it: it["calls"]["cycle"]["seconds"]),
    ("events_waiting", "Events that wait for it.", lambda it: it["events"] and it["events"]["waiting"]),
    (
        "events_dropped_total",
        "Events dropped, for its worker.",
        lambda it: it["events"] and it["events"]["dropped"],
    ),
    (
        "event_errors_total",
        "Events whose handler failed.",
        lambda it: it["events"] and it["events"]["errors"],
    ),
]
# A name, the label that splits it within a replica, its help, and its value for each of that label's.
_SPLIT_IN_EACH_REPLICA: list[tuple[str, str, str, Callable[[ReplicaStatus], Mapping[str, float]]]] = [
    (
        "state",
        "state",
        "1 for the replica's state.",
        lambda it: {one: one == it["state"] for one in get_args(ReplicaState)},
    ),
    (
        "restarts_total",
        "reason",
        "Restarts.",
        lambda it: {reason.value: 0 for reason in Reason} | it["restarts_by_reason"],
    ),
    ("calls_total", "kind", "Calls, with those that failed.", lambda it: _by_kind(it, "count")),
    ("call_errors_total", "kind", "Calls that failed.", lambda it: _by_kind(it, "errors")),
    ("stat", "stat", "Numbers from get_stats.", lambda it: dict(_numbers(it["stats"]))),
    (
        "breaker_open",
        "breaker",
        "Whether a breaker refuses calls.",
        lambda it: {name: one["state"] != "closed" for name, one in it["breakers"].items()},
    ),
]


def _family(name: str, help: str, samples: _Samples) -> Metric:
    family = Metric(
        f"mop_{name}".removesuffix("_total"), help, "counter" if name.endswith("_total") else "gauge"
    )
    for labels, value in samples:
        if value is not None:
            family.add_sample(f"mop_{name}", _encodable(labels), float(value))
    return family


def _histogram(
    name: str, help: str, bounds: list[float], series: Iterable[tuple[dict[str, str], Buckets]]
) -> Metric:
    family, edges = Metric(f"mop_{name}", help, "histogram"), [*map(str, bounds), "+Inf"]
    for own, (counts, total) in series:
        labels = _encodable(own)
        for edge, count in zip(edges, accumulate(counts), strict=True):
            family.add_sample(f"mop_{name}_bucket", labels | {"le": edge}, count)
        family.add_sample(f"mop_{name}_count", labels, sum(counts))
        family.add_sample(f"mop_{name}_sum", labels, total)
    return family


def _encodable(labels: dict[str, str]) -> dict[str, str]:
    return {key: text.encode(errors="backslashreplace").decode() for key, text in labels.items()}


def _numbers(stats: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in stats.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}.")
        elif isinstance(value, int | float) and prefix + key not in StandardStats.__annotations__:
            yield prefix + key, value


def _by_kind(replica: ReplicaStatus, key: Literal["count", "errors"]) -> dict[str, float]:
    return {kind: calls[key] for kind, calls in replica["calls"].items()}


class _Snapshot(NamedTuple):
    status: Status
    figures: Figures

    def collect(self) -> Iterator[Metric]:
        yield from _of_the_application(self.status)
        yield from _of_the_problems(self.status["problems"])
        yield from _of_the_replicas(self.status["workers"])
        yield from _of_the_steps(self.status["steps"])
        yield from _of_the_figures(self.figures)
        yield from _of_the_workers(self.figures)


def _of_the_application(status: Status) -> Iterator[Metric]:
    states = [({"state": state.value}, state == status["state"]) for state in State]
    yield _family("application_state", "1 for the application's state.", states)
    for name, help, value in [
        ("application_healthy", "Whether `mop health` succeeds.", status["healthy"]),
        ("bus_connected", "Whether the bus can be used.", status["bus"]["connected"]),
        ("broker_connected", "Whether runs can be stored.", not status["broker"]["problem"]),
        (
            "state_dir_writable",
            "Whether the state folder takes new work.",
            not status["state_dir"]["problem"],
        ),
        ("state_dir_free_bytes", "What is free on its volume.", status["state_dir"]["free_bytes"]),
        ("log_lines_dropped_total", "Lines that stdout did not take.", status["log_lines_dropped"]),
    ]:
        yield _family(name, help, [({}, value)])


def _of_the_problems(problems: list[Problem]) -> Iterator[Metric]:
    totals = [
        ({"severity": severity}, sum(it["severity"] == severity for it in problems))
        for severity in ("error", "warning")
    ]
    yield _family("problems", "Open problems.", totals)
    counts = Counter(
        (it["kind"], it["severity"], it["worker"] or "", it["step"] or "", _subject(it)) for it in problems
    )
    names = ("kind", "severity", "worker", "step", "subject")
    samples = [(dict(zip(names, key, strict=True)), count) for key, count in counts.items()]
    yield _family("problem_open", "Open problems, by what they are about.", samples)


def _of_the_replicas(replicas: list[ReplicaStatus]) -> Iterator[Metric]:
    named = [({"worker": it["name"], "replica": str(it["replica"])}, it) for it in replicas]
    for name, help, read in _OF_EACH_REPLICA:
        yield _family(f"worker_{name}", help, [(labels, read(it)) for labels, it in named])
    for name, label, help, split in _SPLIT_IN_EACH_REPLICA:
        samples = [(labels | {label: key}, value) for labels, it in named for key, value in split(it).items()]
        yield _family(f"worker_{name}", help, samples)


def _of_the_steps(steps: dict[str, StepStatus]) -> Iterator[Metric]:
    for key in ("waiting", "running", "failed", "consumers"):
        samples = [({"step": name}, step[key]) for name, step in steps.items()]
        yield _family(f"route_step_{key}", f"The step's {key} count, as in `mop routes`.", samples)


def _of_the_figures(figures: Figures) -> Iterator[Metric]:
    bounds, steps, schedules = figures["bounds"], figures["steps"], figures["schedules"]
    calls = [
        ({"worker": worker, "kind": kind, "name": name}, buckets)
        for worker, kind, name, buckets in figures["calls"]
    ]
    yield _histogram("call_seconds", "How long calls took.", bounds, calls)
    waits = [({"step": step}, it["waits"]) for step, it in steps.items()]
    yield _histogram("route_step_wait_seconds", "How long attempts were queued.", bounds, waits)
    outcomes = [
        ({"step": step, "outcome": outcome}, count)
        for step, it in steps.items()
        for outcome, count in it["outcomes"].items()
    ]
    yield _family("route_step_outcomes_total", "Attempts, by how they ended.", outcomes)
    successes = [({"schedule": name}, it["last_success"]) for name, it in schedules.items()]
    yield _family("schedule_last_success_timestamp_seconds", "When it last succeeded.", successes)
    missed = [({"schedule": name}, it["missed"]) for name, it in schedules.items()]
    yield _family("schedule_missed_slots_total", "Cron slots that were skipped.", missed)


def _of_the_workers(figures: Figures) -> Iterator[Metric]:
    own, stale, left_out = OwnFamilies(), [], []
    for it in figures["own"]:
        labels = {"worker": it["worker"], "replica": str(it["replica"])}
        families, count = unpack_plain(it["collected"]) if it["collected"] else ([], not it["is_stale"])
        left_out.append((labels, count + own.add(labels, families)))
        stale.append((labels, it["is_stale"]))
    yield _family("worker_metrics_stale", "Whether its own metrics are from an earlier scrape.", stale)
    yield _family("worker_metrics_left_out", "Its own metrics and collectors that are missing.", left_out)
    yield from own.families


def _subject(problem: Problem) -> str:
    """What no other label names, such as a cron route or a script."""
    subject = problem["id"].partition(":")[2]
    is_named = problem["replica"] is not None or subject in (problem["worker"], problem["step"])
    return "" if is_named else subject


def render(status: Status, figures: Figures) -> bytes:
    return generate_latest(_Snapshot(status, figures))

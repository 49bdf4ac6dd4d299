"""Starting and following runs."""

import math
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from ipc import requests
from ipc.large import DURABLE, Value
from worker_runtime import in_progress, values
from worker_runtime.client import run_ids as ids
from worker_runtime.client.items import each_of
from worker_runtime.client.transport import DEFAULT_TIMEOUT, Exchanges, Then, Transport
from worker_runtime.errors import Error, Invalid, Timeout
from worker_runtime.route import CHILD_SEPARATOR, PRIORITIES, Priority, Route, check_name
from worker_runtime.values import Duration

RUNS_PER_BATCH = 1000
_BYTES_PER_BATCH = 16 * 1024 * 1024
_LONGEST_DELAY = 366 * 86400


def _given_id(run_id: str) -> str:
    # A file's name may hold bytes that are no text.
    return values.name("run id", run_id).encode(errors="backslashreplace").decode()


def _new_id(run_id: str) -> str:
    if not (run_id := _given_id(run_id)) or CHILD_SEPARATOR in run_id:
        raise Invalid(f"a run id cannot be empty or contain {CHILD_SEPARATOR}, which marks child runs")
    return run_id


class _Terms(NamedTuple):
    priority: int
    not_before: float


def _terms(delay: Duration | None, at: datetime | None, priority: str) -> _Terms:
    if not isinstance(priority, str) or priority not in PRIORITIES:
        raise Invalid(f"priority must be high, normal or low, not {priority!r}")
    if at is not None and delay is not None:
        raise Invalid("give either delay or at, not both")
    if at is not None and not isinstance(at, datetime):
        raise Invalid(f"at must be a datetime, not {at!r:.100}; for a length of time, use delay")
    now = time.time()
    seconds = _unix_time(at) - now if at else values.seconds("delay", delay) or 0.0
    if seconds > _LONGEST_DELAY:
        raise Invalid("a run can be held for a year at most")
    return _Terms(PRIORITIES[priority], now + seconds if seconds > 0 else 0.0)


def _unix_time(at: datetime) -> float:
    try:
        return at.timestamp()
    except (OverflowError, OSError, ValueError):  # at an end of the calendar
        return math.inf if at.year > 1970 else 0.0


class Progress(dict[str, Any]):
    """A run's `step`, and `done` and `total` there, as keys and as attributes. What is not known is None."""

    step = property(lambda self: self["step"])
    done = property(lambda self: self["done"])
    total = property(lambda self: self["total"])


def _route(route: str | Route) -> Any:
    if callable(route):
        check_name("step", route)
    return route.definition() if isinstance(route, Route) else values.name("route's name", route)


class Handle:
    """One run. `is_new` is whether the call that gave this handle stored it."""

    def __init__(self, transport: Transport, id: str, is_new: bool = False) -> None:
        self._transport, self.id, self.is_new = transport, id, is_new

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    def status(self) -> str:
        """`running`, `done`, `failed` or `cancelled`."""
        return self._transport.request(requests.GetRun(self.id), then=lambda run: run["status"])

    def progress(self) -> Progress:
        """The step that it is at, with the count of its parts, or what that step has reported."""
        return self._transport.request(
            requests.GetProgress(self.id),
            then=lambda found: Progress(zip(("step", "done", "total"), found, strict=True)),
        )

    def cancel(self) -> bool:
        """Let no further step, part or child of it begin. Returns whether any of it was still running."""
        return self._transport.request(requests.CancelRuns(self.id), then=bool)

    def wait(self, timeout: Duration | None = None, *, type: Any = None) -> Any:
        """The last step's result, or RouteFailed or Cancelled. A timeout cancels nothing."""
        seconds = values.seconds("timeout", timeout)
        return self._transport.run(_wait(self._transport, self.id, seconds, values.decoder(type)))


def _wait(transport: Transport, run_id: str, timeout: float | None, decode: Then | None) -> Exchanges:
    """With nothing to `decode` the result, it waits only for the `sync` steps."""
    try:
        if timeout == 0 and (yield transport.request(requests.GetRun(run_id)))["status"] != "running":
            timeout = DEFAULT_TIMEOUT  # fetching the outcome is no waiting, but takes a moment
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        result = yield transport.request(requests.AwaitRun(run_id, bool(decode), deadline), timeout)
    except Error as error:
        failure = (
            Timeout(f"run {run_id} is still going after {timeout:g} s") if type(error) is Timeout else error
        )
        failure.run_id = run_id
        raise failure from None
    return decode and decode(result)


class Routes:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def start(
        self,
        route: str | Route,
        payload: object = None,
        *,
        run_id: str | None = None,
        timeout: Duration | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: Priority = "normal",
    ) -> Handle:
        """Store a run, and wait for the `sync` steps that it begins with. Errors carry `run_id`."""
        seconds, terms = values.seconds("timeout", timeout), _terms(delay, at, priority)
        return self._transport.run(self._start(route, payload, run_id, seconds, terms))

    def start_many(
        self,
        route: str | Route,
        payloads: Iterable[object],
        *,
        run_ids: Iterable[str] | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: Priority = "normal",
    ) -> list[Handle]:
        """Store a run for each payload, and wait for no step."""
        terms = _terms(delay, at, priority)
        return self._transport.run(self._start_many(_route(route), payloads, run_ids, terms))

    def get(self, run_id: str) -> Handle:
        request = requests.GetRun(_given_id(run_id))
        return self._transport.request(request, then=lambda run: Handle(self._transport, run["id"]))

    def wait_all(
        self, handles: Iterable[Any], timeout: Duration | None = None, *, type: Any = None
    ) -> list[Any]:
        """The results, in order. It raises as `wait` would, for the first in order that has none."""
        seconds, handles = values.seconds("timeout", timeout), list(handles)
        for handle in handles:
            if not isinstance(handle, Handle):
                raise Invalid(f"wait_all takes the handles of runs, not {handle!r:.100}")
        return self._transport.run(self._wait_all([one.id for one in handles], seconds, values.decoder(type)))

    def _wait_all(self, run_ids: list[str], timeout: float | None, decode: Then) -> Exchanges:
        results: list[Any] = []
        deadline, most = math.inf if timeout is None else time.monotonic() + timeout, RUNS_PER_BATCH
        while wanted := run_ids[len(results) : len(results) + most]:
            at_hand = yield self._transport.request(requests.GetResults(wanted))
            results += map(decode, at_hand)
            most = min(4 * len(at_hand) + 16, RUNS_PER_BATCH)
            if len(at_hand) < len(wanted):
                run_id = wanted[len(at_hand)]
                left = None if timeout is None else max(0.0, deadline - time.monotonic())
                try:
                    results.append((yield from _wait(self._transport, run_id, left, decode)))
                except Timeout as error:
                    error.args = (f"run {run_id} is still going after {timeout:g} s",)
                    raise
        return results

    def _start(
        self, route: str | Route, payload: object, given: str | None, timeout: float | None, terms: _Terms
    ) -> Exchanges:
        run_id = ids.fresh_id() if given is None else _given_id(given)
        starts = ids.current_starts()
        try:
            _new_id(run_id)
            definition = _route(route)
            if starts and given is None:
                runs = _derived_runs(starts, definition, [self._encode(payload)])
                run_id = runs[0][0]
            else:
                runs = [(run_id, self._encode(payload))]
            if starts and given:
                starts.keep(run_id)
            request = requests.StartRuns(definition, runs, given is None and not starts, *terms)
            begins_with_sync, known = yield from self._store(request, starts if given is None else None)
        except Error as error:
            error.run_id = run_id
            raise
        if begins_with_sync:
            yield from _wait(self._transport, run_id, timeout, None)
        return Handle(self._transport, run_id, is_new=not known)

    def _start_many(
        self, route: Any, payloads: Iterable[object], given: Iterable[str] | None, terms: _Terms
    ) -> Exchanges:
        # All are encoded first, so that one bad payload stores none.
        encoded, starts = list(map(self._encode, each_of("payloads", payloads))), ids.current_starts()
        if given is not None:
            runs = _named_runs(given, encoded, starts)
        elif starts:
            runs = _derived_runs(starts, route, encoded)
        else:
            runs = [(ids.fresh_id(), payload) for payload in encoded]
        try:
            request = requests.StartRuns(route, runs, given is None and not starts, *terms)
            _, known = yield from self._store(request, starts if given is None else None)
        except Error as error:
            error.run_ids = [run_id for run_id, _ in runs]
            raise
        return [Handle(self._transport, run_id, is_new=run_id not in known) for run_id, _ in runs]

    def _encode(self, payload: object) -> Value:
        return values.encode_large(payload, DURABLE, self._transport.hold)

    def _store(self, request: requests.StartRuns, ids_from: ids.Starts | None) -> Exchanges:
        """Returns whether the route begins with `sync` steps, and the ids that were known."""
        begins_with_sync, all_known, trace = False, set(), in_progress.trace()
        try:
            for batch in _batches(request.runs):
                begins_with_sync, known = yield self._transport.request(
                    request._replace(runs=batch, trace=trace)
                )
                all_known.update(known)
        except Error:
            if ids_from:
                ids_from.give_back(run_id for run_id, _ in request.runs)
            raise
        return begins_with_sync, all_known


def _named_runs(
    given: Iterable[str], payloads: list[Value], starts: ids.Starts | None
) -> list[tuple[str, Value]]:
    if len(run_ids := list(map(_new_id, each_of("run_ids", given)))) != len(payloads):
        raise Invalid(f"there are {len(run_ids):,} run_ids for {len(payloads):,} payloads")
    runs: dict[str, Value] = {}
    for run_id, payload in zip(run_ids, payloads, strict=True):
        if run_id in runs:
            raise Invalid(f"the id {run_id!r} is in run_ids twice")
        runs[run_id] = payload
        if starts:
            starts.keep(run_id)
    return list(runs.items())


def _derived_runs(starts: ids.Starts, route: Any, payloads: list[Value]) -> list[tuple[str, Value]]:
    encoded_route = values.encode(route)
    return [(starts.take(starts.stem(encoded_route, payload)), payload) for payload in payloads]


def _batches(runs: list[tuple[str, Value]]) -> Iterator[list[tuple[str, Value]]]:
    start = size = 0
    for index, (_, payload) in enumerate(runs, 1):
        size += len(payload)
        if size >= _BYTES_PER_BATCH or index - start == RUNS_PER_BATCH or index == len(runs):
            yield runs[start:index]
            start, size = index, 0

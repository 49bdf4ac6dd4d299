"""Starting and following runs."""

import math
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ipc import requests
from worker_runtime import values
from worker_runtime.client.connection import DEFAULT_TIMEOUT, Steps, Transport
from worker_runtime.errors import Error, Invalid, Timeout
from worker_runtime.route import CHILD_SEPARATOR, Route
from worker_runtime.values import Duration

RUNS_PER_BATCH = 1000
_BYTES_PER_BATCH = 16 * 1024 * 1024


def _new_id() -> str:
    """In order of time, which keeps the index that holds them compact."""
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"


def _given_id(run_id: str) -> str:
    # A file's name may hold bytes that are no text.
    return values.name("run id", run_id).encode(errors="backslashreplace").decode()


def _route(route: str | Route) -> Any:
    return route.definition() if isinstance(route, Route) else values.name("route's name", route)


class Handle:
    """One run."""

    def __init__(self, transport: Transport, id: str) -> None:
        self._transport, self.id = transport, id

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    def status(self) -> str:
        """`running`, `done` or `failed`."""
        return self._transport.request(requests.GetRun(self.id), then=lambda run: run["status"])

    def wait(self, timeout: Duration | None = None) -> Any:
        """The last step's result, or RouteFailed. A timeout cancels nothing."""
        seconds = values.seconds("timeout", timeout)
        return self._transport.run(_wait(self._transport, self.id, seconds, to_the_end=True))


def _wait(transport: Transport, run_id: str, timeout: float | None, to_the_end: bool) -> Steps:
    try:
        if timeout == 0 and (yield transport.request(requests.GetRun(run_id)))["status"] != "running":
            timeout = DEFAULT_TIMEOUT  # fetching the outcome is no waiting, but takes a moment
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        result = yield transport.request(requests.AwaitRun(run_id, to_the_end, deadline), timeout)
    except Error as error:
        failure = (
            Timeout(f"run {run_id} is still going after {timeout:g} s") if type(error) is Timeout else error
        )
        failure.run_id = run_id
        raise failure from None
    return result and values.decode(result)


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
    ) -> Handle:
        """Store a run, and wait for the `sync` steps that it begins with. Errors carry `run_id`."""
        return self._transport.run(self._start(route, payload, run_id, values.seconds("timeout", timeout)))

    def start_many(self, route: str | Route, payloads: Iterable[object]) -> list[Handle]:
        """Store a run for each payload, and wait for no step."""
        return self._transport.run(self._start_many(_route(route), payloads))

    def get(self, run_id: str) -> Handle:
        request = requests.GetRun(_given_id(run_id))
        return self._transport.request(request, then=lambda run: Handle(self._transport, run["id"]))

    def _start(self, route: str | Route, payload: object, given: str | None, timeout: float | None) -> Steps:
        run_id = _new_id() if given is None else _given_id(given)
        try:
            if not run_id or CHILD_SEPARATOR in run_id:
                raise Invalid(
                    f"a run id cannot be empty or contain {CHILD_SEPARATOR}, which marks child runs"
                )
            request = requests.StartRuns(_route(route), [(run_id, values.encode(payload))], given is None)
            begins_with_sync = yield self._transport.request(request)
        except Error as error:
            error.run_id = run_id
            raise
        if begins_with_sync:
            yield from _wait(self._transport, run_id, timeout, to_the_end=False)
        return Handle(self._transport, run_id)

    def _start_many(self, route: Any, payloads: Iterable[object]) -> Steps:
        runs = [
            (_new_id(), values.encode(payload)) for payload in payloads
        ]  # so that one bad payload stores none
        try:
            for batch in _batches(runs):
                yield self._transport.request(requests.StartRuns(route, batch, fresh=True))
        except Error as error:
            error.run_ids = [run_id for run_id, _ in runs]
            raise
        return [Handle(self._transport, run_id) for run_id, _ in runs]


def _batches(runs: list[tuple[str, bytes]]) -> Iterator[list[tuple[str, bytes]]]:
    start = size = 0
    for index, (_, payload) in enumerate(runs, 1):
        size += len(payload)
        if size >= _BYTES_PER_BATCH or index - start == RUNS_PER_BATCH or index == len(runs):
            yield runs[start:index]
            start, size = index, 0

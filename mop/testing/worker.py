"""One worker in the test's own process, against services in memory."""

import asyncio
import contextlib
import inspect
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ipc import calls, requests
from ipc.wire import Message
from mop.config.file import ConfigError
from mop.config.workers import OPTIONS, WorkerConfig
from mop.crew.history import History
from mop.services.memory import MemoryTable
from mop.services.operations import apply
from worker_runtime import context, failures, marks
from worker_runtime.client.connection import DEFAULT_TIMEOUT, Steps, Then, Transport, await_steps, run_steps
from worker_runtime.errors import Deadlock, Error, Invalid, NotFound, RemoteError, Unavailable
from worker_runtime.host import Host
from worker_runtime.values import decode, encode
from worker_runtime.worker import AGAIN


class StartedRun(NamedTuple):
    route: str
    payload: Any
    id: str


class _LocalTransport:
    def __init__(self, serve: Callable[[Message], Any]) -> None:
        self._serve = serve

    def request(
        self, request: Message, timeout: float | None = DEFAULT_TIMEOUT, then: Then | None = None
    ) -> Any:
        result = self._serve(request)
        return then(result) if then else result

    def run(self, steps: Steps) -> Any:
        return run_steps(steps)

    @property
    def aio(self) -> Transport:
        return _AsyncLocalTransport(self._serve)

    def close(self) -> None:
        pass


class _AsyncLocalTransport(_LocalTransport):
    async def request(
        self, request: Message, timeout: float | None = DEFAULT_TIMEOUT, then: Then | None = None
    ) -> Any:
        return super().request(request, timeout, then)

    def run(self, steps: Steps) -> Any:
        return await_steps(steps)


def _call_stand_in(name: str, stand_in: Callable[..., Any], arguments: dict[str, Any]) -> bytes:
    """It fails as a real action does, unless it raises one of MOP's own errors."""
    try:
        result = stand_in(**arguments)
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as elsewhere:  # this thread may be inside the worker's loop
                result = elsewhere.submit(asyncio.run, result).result()
    except Error:
        raise
    except Exception as error:
        summary = f"{name} raised {failures.summarize(error)}"
        raise RemoteError(summary, failures.format_traceback(error)) from error
    return encode(result)


class Harness:
    """Each method makes one call as MOP would, with values copied on the way, and lets exceptions through."""

    def __init__(
        self, target: Callable[..., Any], here: context.Context, actions: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._here, self._host, self._others = here, Host(here), actions
        self._tables: dict[str, MemoryTable] = {}
        self._one_at_a_time = threading.Lock()
        self._history, self._began = History(), time.monotonic()
        self.published: list[marks.Event] = []
        """Every event that the worker has published."""
        self.started: list[StartedRun] = []
        """Every run that the worker has started. None of them is carried out."""
        here.transport = _LocalTransport(self._serve)
        self._description = self._host.describe(target, list(OPTIONS))
        try:
            self._policy = WorkerConfig(here.name, here.name).policy(self._description, UTC)
        except ConfigError as error:
            raise Invalid(str(error)) from None

    @property
    def worker(self) -> Any:
        return self._here.worker

    def cycle(self) -> object:
        """Run `do_work` once. Returns `mop.AGAIN` if it did."""
        began, failure = time.monotonic(), None
        try:
            return AGAIN if self._host.perform(calls.Work()).again else None
        except Exception as error:
            failure = repr(error)
            raise
        finally:
            self._history.count_cycle(time.time(), time.monotonic() - began, failure)

    def healthy(self) -> bool:
        return bool(self._host.perform(calls.Check()).healthy)

    def stats(self) -> dict[str, Any]:
        self._history.own_stats = self._host.perform(calls.Check()).stats or "{}"
        return self._history.stats(
            running=not self._here.stopping.is_set,
            schedule=self._policy.schedule,
            lifetime=time.monotonic() - self._began,
            pulls_events=self._description.is_event_worker,
            show_time=lambda instant: datetime.fromtimestamp(instant, UTC).isoformat(),
        )

    def call(self, action: str, arguments: Mapping[str, Any] | None = None, /, **keywords: Any) -> Any:
        if action not in [offered["name"] for offered in self._description.actions]:
            raise NotFound(f"{self._here.name} has no action named {action!r}")
        request = calls.Action(action, encode({**(arguments or {}), **keywords}), math.inf, None)
        if isinstance(reply := self._host.perform(request), calls.Declined):
            raise Invalid(*reply.arguments)
        return decode(reply.value)

    def step(self, name: str, payload: object = None, *, attempt: int = 1, run_id: str = "test") -> Any:
        """Run a step, and return the payload that the next one would get."""
        methods = {step[1]: step[0] for step in self._description.steps}
        if name not in methods:
            raise NotFound(f"{self._here.name} has no step named {name!r}")
        request = calls.Step(methods[name], encode(payload), run_id, "test", name, attempt)
        return decode(self._host.call_step(request) or request.payload)

    def publish(self, topic: str, value: object = None) -> None:
        """Deliver an event to each of the worker's methods that subscribe to it."""
        methods = [
            name for name, pattern, _ in self._description.subscriptions if marks.matches(pattern, topic)
        ]
        for method in dict.fromkeys(methods):
            self._host.call_handler(method, topic, encode(value))

    def _run(self) -> Iterator["Harness"]:
        options = {
            "health_interval": 0,
            "concurrency": self._policy.concurrency if self._policy.enabled else 0,
        }
        try:
            self._host.perform(calls.Initialize(encode(options)))
            self._host.perform(calls.Start())
            yield self
        finally:
            self._host.perform(calls.Stop())

    def _serve(self, request: Message) -> Any:
        match request:
            case requests.Publish(topic, value):
                self.published.append(marks.Event(topic, decode(value)))
            case requests.StartRuns(route, runs):
                name, known = route if isinstance(route, str) else route[0], {run.id for run in self.started}
                self.started += [StartedRun(name, decode(data), id) for id, data in runs if id not in known]
            case requests.CountEvents():
                self._history.count_events(time.time(), request)
            case requests.CallAction(worker, action, arguments):
                if stand_in := self._others.get(f"{worker}.{action}"):
                    return _call_stand_in(f"{worker}.{action}", stand_in, decode(arguments))
                if worker == self._here.name:
                    raise Deadlock(f"{worker} has one replica in a harness, so it cannot call itself")
                raise NotFound(f'the harness has no stand-in; pass actions={{"{worker}.{action}": function}}')
            case _ if isinstance(request, requests.SpaceRequest):
                with self._one_at_a_time:
                    return apply(self._tables.setdefault(request[0], MemoryTable(request[0])), request)
            case _:
                raise Unavailable("a harness has no supervisor; use mop.testing.running")
        return None


@contextlib.contextmanager
def harness(
    target: Callable[..., Any],
    settings: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    replica: int = 0,
    actions: Mapping[str, Callable[..., Any]] | None = None,
) -> Iterator[Harness]:
    """Initialize and start a worker, and stop it at the end of the block.

    `actions` maps "worker.action" to a function that stands in for another worker's action.
    """
    here = context.Context(name or getattr(target, "__name__", "worker").lower(), replica, "", 0)
    here.settings = decode(encode(dict(settings or {})))
    outer = context.activate(here)
    try:
        yield from Harness(target, here, actions or {})._run()
    finally:
        context.activate(outer)
        here.stopping.set()
        here.stopping.close()

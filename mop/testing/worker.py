"""The harness: a test's calls on one worker in its own process."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, cast

from ipc import calls
from ipc.large import DURABLE, IN_MEMORY, Value
from ipc.states import CallKind
from mop.testing import stand_ins
from mop.testing.alone import Alone
from mop.testing.held import Held, as_bytes
from mop.testing.hosted import Hosted, Reply, StartedRun, Target
from worker_runtime import errors, failures, in_progress, values
from worker_runtime.api.worker import AGAIN
from worker_runtime.client import action_request
from worker_runtime.client.items import each_of
from worker_runtime.errors import Abort, Cancelled, Invalid, Suspended
from worker_runtime.values import decode, encode, encode_large

_Outcome = Value | BaseException | None


def _outcome(reply: Reply) -> _Outcome:
    if isinstance(reply, BaseException):
        return reply
    if isinstance(reply, calls.Declined):
        return errors.named(reply.kind, reply.arguments)
    if isinstance(reply, calls.Failed):
        return Abort(reply.error) if reply.verdict else Invalid(reply.error.removeprefix("Invalid: "))
    return cast(calls.Result, reply).value


def _raised(outcome: _Outcome) -> Value:
    if isinstance(outcome, BaseException):
        raise outcome
    assert outcome is not None
    return outcome


def _is_a_suspension(error: BaseException) -> bool:
    return all(isinstance(member, Suspended) for member in failures.members(error))


class Harness:
    """Each method makes one call as MOP would, with values copied on the way, and lets exceptions through."""

    def __init__(self, hosted: Hosted, actions: stand_ins.StandIns) -> None:
        self._hosted, self._alone = hosted, Alone(actions)
        self._here, self._history, self._began = hosted.here, hosted.history, time.monotonic()
        hosted.surroundings = self._alone
        self.published: list[in_progress.Event] = hosted.published
        """Every event that the worker has published."""
        self.started: list[StartedRun] = hosted.started
        """Every run that the worker has started. Only `run_route` carries them out."""
        self.reports: list[tuple[int, int]] = hosted.watch.reports
        """Every (done, total) that its steps have reported."""
        self.checkpoints: list[Any] = hosted.watch.checkpoints
        """Every value that its steps have given to `checkpoint`."""

    @property
    def worker(self) -> Any:
        return self._here.worker

    def cycle(self) -> object:
        """Run `do_work` once. Returns `mop.AGAIN` if it did."""
        began, failure = time.monotonic(), None
        try:
            return AGAIN if self._hosted.perform(calls.Work()).again else None
        except Exception as error:
            failure = repr(error)
            raise
        finally:
            self._history.count_cycle(time.time(), time.monotonic() - began, failure)

    def healthy(self) -> bool:
        return bool(self._hosted.perform(calls.Check()).healthy)

    def stats(self) -> dict[str, Any]:
        self._history.own_stats = self._hosted.perform(calls.Check()).stats or "{}"
        return self._history.stats(
            running=not self._here.stopping.is_set,
            schedule=self._hosted.policy.schedule,
            lifetime=time.monotonic() - self._began,
            pulls_events=self._hosted.description.is_event_worker,
            show_time=lambda instant: datetime.fromtimestamp(instant, UTC).isoformat(),
        )

    def call(self, action: str, arguments: Mapping[str, Any] | None = None, /, **keywords: Any) -> Any:
        if keywords and isinstance(arguments or {}, Mapping):
            arguments = {**(arguments or {}), **keywords}
        request = action_request(self._here.name, action, arguments, None, hold=Held)
        call = calls.Action(action, request.arguments, request.deadline, None)
        manner = self._hosted.action(action).manner
        return decode(_raised(next(self._perform("action", manner, iter([call])))))

    def map(
        self, action: str, items: Iterable[Any], *, type: Any = None, return_errors: bool = False
    ) -> list[Any]:
        """Run an action on each item, in full batches if it takes them."""
        manner, read = self._hosted.action(action).manner, values.decoder(type)
        each = (
            calls.Action(action, encode_large(it, IN_MEMORY, Held), math.inf, calls.ONE_ITEM)
            for it in each_of("items", items)
        )
        return [
            outcome if return_errors and isinstance(outcome, Exception) else read(_raised(outcome))
            for outcome in self._perform("action", manner, each)
        ]

    def step(
        self,
        name: str,
        payload: object = None,
        *,
        attempt: int = 1,
        run_id: str = "test",
        resume: object = None,
        cancelled: bool = False,
    ) -> Any:
        """Run a step, and return the payload that the next one would get.

        `resume` is the checkpoint of an earlier attempt. With `cancelled`, its run is so from the start.
        """
        return decode(_raised(self._steps(name, {run_id: payload}, attempt, resume, cancelled)[0]))

    def cancel(self) -> None:
        """Cancel the run of the step in progress. Call it from a stand-in, a mock or another thread."""
        self._hosted.watch.cancelled = True

    def steps(self, name: str, payloads: Iterable[object], *, attempt: int = 1) -> list[Any]:
        """The same for several runs, in full batches. An exception takes the place of a run that fails."""
        runs = {f"test-{number}": payload for number, payload in enumerate(payloads)}
        return [
            it if isinstance(it, Exception) else decode(_raised(it))
            for it in self._steps(name, runs, attempt)
        ]

    def publish(self, topic: str, value: object = None) -> None:
        """Deliver an event to each of the worker's methods that subscribe to it."""
        topic, data = values.name("topic", topic), encode(value)
        methods = self._hosted.handlers(topic)
        began, failed = time.monotonic(), True
        try:
            for method in methods:
                self._hosted.as_current(self._hosted.host.call_handler, method, topic, data)
            failed = False
        finally:
            self._history.count("event", time.time(), time.monotonic() - began, failed, bool(methods))

    def _steps(
        self,
        name: str,
        payloads: dict[str, object],
        attempt: int,
        resume: object = None,
        cancelled: bool = False,
    ) -> list[_Outcome]:
        offered, watch = self._hosted.step(name), self._hosted.watch
        saved = b"" if resume is None else as_bytes(encode_large(resume, DURABLE, Held))
        encoded = {run: as_bytes(encode_large(it, DURABLE, Held)) for run, it in payloads.items()}
        each = (
            calls.Step(offered.method, data, run, "test", name, attempt, saved)
            for run, data in encoded.items()
        )
        watch.cancelled = cancelled
        try:
            outcomes = list(self._perform("step", offered.manner, each))
            for place, (run, data) in enumerate(encoded.items()):
                if (outcome := outcomes[place]) is None:
                    outcomes[place] = data
                elif watch.cancelled and isinstance(outcome, BaseException) and _is_a_suspension(outcome):
                    outcomes[place] = Cancelled(f"run {run} was cancelled")
            return outcomes
        finally:
            watch.cancelled = False

    def _perform(self, kind: CallKind, manner: calls.Manner, each: Iterator[Any]) -> Iterator[_Outcome]:
        while members := list(itertools.islice(each, manner.batch or 1)):
            replies, in_doubt = self._hosted.call(kind, manner, members)
            if kind == "step" and in_doubt:
                yield from self._perform(kind, manner._replace(batch=1), iter(members))
            else:
                yield from map(_outcome, replies)


@contextlib.contextmanager
def harness(
    target: Target,
    settings: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    replica: int = 0,
    actions: stand_ins.StandIns | None = None,
) -> Iterator[Harness]:
    """Initialize and start a worker, and stop it at the end of the block.

    `target` is a class, a function, a module, or the text that names one in mop.toml. `actions` maps
    "worker.action" to a function that stands in for another worker's action.
    """
    hosted = Hosted(target, settings, name, replica)
    opened = Harness(hosted, actions or {})
    with hosted.running():
        yield opened

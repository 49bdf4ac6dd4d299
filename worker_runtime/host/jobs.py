"""Actions and steps, one or a batch: from a request to the call of a method, and from its result to a reply.

The call itself is left to others, since it may be made in turn, on a thread or on the loop.
"""

import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from ipc import calls, requests
from ipc.large import DURABLE, IN_A_CALL, IN_MEMORY, Large, Value, reference_in
from ipc.wire import Message
from worker_runtime import failures, in_progress, values
from worker_runtime.api.context import Context
from worker_runtime.errors import Invalid, Refused, Relayed
from worker_runtime.host import arguments
from worker_runtime.host.signatures import Intake
from worker_runtime.running_step import Step

if TYPE_CHECKING:
    from worker_runtime.host.wrapping import Wrapping

_NO_ARGUMENTS, _NO_RESULT = values.encode({}), calls.Result(values.encode(None))


class Invocation(NamedTuple):
    call: Callable[[], Any]
    finish: Callable[[Any], Message]
    variable: ContextVar[Any] | None = None
    """It is to hold `value` during the call."""
    value: Any = None
    batch: Message | None = None
    """With only the members that the method gets."""


class Jobs:
    def __init__(self, here: Context, method: Callable[[str], Callable[..., Any]]) -> None:
        self._here, self._method, self._pid = here, method, os.getpid()
        self.intakes: dict[str, Intake] = {}
        self.wrapping: Wrapping | None = None
        self.step_names: dict[str, list[str]] = {}
        """By their methods."""
        self.reply_for_item: Callable[[BaseException], Message] = failure_of
        self.make_step: Callable[[calls.Step, Context], Step] = Step
        self.prepare: dict[type, Callable[[Any], Invocation | Message]] = {
            calls.Action: self._action,
            calls.Step: self._step,
            calls.ActionBatch: partial(self._batch, self._item_of_action, self._reply_of_action),
            calls.StepBatch: partial(self._batch, self._item_of_step, self._reply_of_step),
        }
        """Each gives the reply itself, if there is nothing to call."""

    def do_action(self, call: Callable[..., Any], request: calls.Action) -> Message:
        """As `prepare` would have it done, without the cost of putting the call off."""
        try:
            given, method = self._arguments(request), self._method(request.name)
        except _Refusal as refusal:
            return refusal.reply
        if self.wrapping:
            method = self.wrapping.wrap(request, method)
        try:
            result = call(method, given) if request.form == calls.ONE_ITEM else call(method, **given)
        except Relayed as relayed:
            return calls.Declined(type(relayed.args[0]).__name__, relayed.args[0].args)
        return self._reply_of_action(request, result)

    def do_item(self, first: calls.Action, call: Callable[..., Any], item: Value) -> Message:
        """A later item of the chunk that `first` began. It skips what `first` has checked."""
        try:
            given, intake = values.decode(item), self.intakes[first.name]
            given = intake.of_one(given) if intake.conversions else given
        except Invalid as error:
            return self._invalid(first, error)
        return self._reply_of_action(first, call(given))

    def name_of(self, request: calls.Step) -> str:
        names = self.step_names[request.method]
        return request.step_id if request.step_id in names else names[0]

    def log_failure(self, request: Message, error: BaseException) -> None:
        """Of an action or a step. To give way, or to ask for a later turn, is none."""
        members: list[Any] = getattr(request, "members", [request])
        first, fields = members[0], dict[str, object]()
        if not isinstance(first, calls.Step):
            what = f"the action {first.name}"
        elif failures.verdict(error) == "requeue":
            return
        else:
            what = f"the step {self.name_of(first)}"
            fields = {"run_id": first.run_id, "attempt": first.attempt}
        failures.log(
            self._here.log, error, f"{what} failed", **{"batch": len(members)} if members[1:] else fields
        )

    def _action(self, request: calls.Action) -> Invocation | Message:
        method = self._method(request.name)
        try:
            given = self._arguments(request)
        except _Refusal as refusal:
            return refusal.reply
        call = partial(method, given) if request.form == calls.ONE_ITEM else partial(method, **given)
        return Invocation(call, partial(self._reply_of_action, request))

    def _step(self, request: calls.Step) -> Invocation | Message:
        try:
            call = partial(self._method(request.method), self._item_of_step(request))
        except _Refusal as refusal:
            return refusal.reply
        attempt = in_progress.Attempt(self.make_step(request, self._here), self._pid)
        return Invocation(call, partial(self._reply_of_step, request), in_progress.attempts, attempt)

    def _batch(
        self,
        item_of: Callable[[Any], Any],
        reply_of: Callable[[Any, Any], Message],
        request: calls.ActionBatch | calls.StepBatch,
    ) -> Invocation | Message:
        """A member that is refused has its reply at once, and the method never sees it."""
        members, items, places, replies = request.members, [], [], {}
        name, of_steps = members[0][0], isinstance(request, calls.StepBatch)
        for place, member in enumerate(members):
            try:
                items.append(item_of(member))
                places.append(place)
            except _Refusal as refusal:
                replies[place] = refusal.reply

        def finish(results: Any) -> Message:
            results = [None] * len(places) if results is None and of_steps else results
            if mistake := _mistake_in(results, len(places)):
                self.log_failure(request, Refused(f"{name} {mistake}"))
                return calls.Failed(f"Invalid: {name} {mistake}")
            logged = set()
            for place, result in zip(places, results, strict=True):
                if (is_error := isinstance(result, BaseException)) and id(result) not in logged:
                    logged.add(id(result))
                    self.log_failure(members[place], result)
                replies[place] = self.reply_for_item(result) if is_error else reply_of(members[place], result)
            return calls.Results([calls.Enclosed.of(replies[place]) for place in range(len(members))])

        if not items:
            return finish([])
        steps = [self.make_step(cast(calls.Step, members[place]), self._here) for place in places if of_steps]
        accepted = request._replace(members=cast(Any, [members[place] for place in places]))
        return Invocation(partial(self._method(name), items), finish, in_progress.batches, steps, accepted)

    def _arguments(self, request: calls.Action) -> Any:
        if time.monotonic() >= request.deadline:
            raise _Refusal(calls.Declined("Timeout", [f"{self._named(request)} did not begin in time"]))
        intake, form = self.intakes[request.name], request.form
        try:
            given = {} if request.arguments == _NO_ARGUMENTS else values.decode(request.arguments)
            if form is None:
                return intake.of_named(given) if intake.conversions else given
            if form == calls.ONE_ITEM:
                return intake.of_one(given) if intake.conversions else given
            method = self._method(request.name)
            return arguments.convert(method, given, from_text=form == "text", in_batch=intake.in_batches)
        except Invalid as error:
            raise _Refusal(self._invalid(request, error)) from None

    def _item_of_action(self, request: calls.Action) -> Any:
        given, name = self._arguments(request), self.intakes[request.name].first
        if request.form == calls.ONE_ITEM:
            return given
        if given.keys() != {name}:
            problem = (
                f"it takes one argument, {name!r}, and was given: {', '.join(map(str, given)) or 'none'}"
            )
            raise _Refusal(self._invalid(request, problem))
        return given[name]

    def _reply_of_action(self, request: calls.Action, result: object) -> Message:
        if result is None:
            return _NO_RESULT
        limit = IN_MEMORY if request.form == calls.ONE_ITEM else IN_A_CALL  # a file would end a map's chunk
        try:
            return calls.Result(values.encode_large(result, limit, self._here.transport.hold))
        except Invalid as error:
            self.log_failure(request, Refused(f"its result: {error}"))
            return calls.Declined("RemoteError", [f"the result of {self._named(request)}: {error}"])

    def _invalid(self, request: calls.Action, problem: object) -> Message:
        return calls.Declined("Invalid", [f"{self._named(request)}: {problem}"])

    def _named(self, request: calls.Action) -> str:
        return f"{self._here.name}.{request.name}"

    def _item_of_step(self, request: calls.Step) -> Any:
        data: Value = request.payload
        if reference_in(data):
            data = self._here.transport.request(requests.ReadStored(request.payload), None)
        try:
            return self.intakes[request.method].of_one(values.decode(data))
        except Invalid as error:
            raise _Refusal(self._abort(request, f"the step cannot take its payload: {error}")) from None

    def _reply_of_step(self, request: calls.Step, result: object) -> Message:
        if result is None:
            return calls.Result(None)
        transport = self._here.transport
        try:
            data = values.encode_large(result, DURABLE, transport.hold)
            if isinstance(data, Large):  # waiting for the disk here keeps results from piling up in memory
                data = transport.request(requests.StoreResult(request.run_id, data), None)
        except Invalid as error:  # another attempt would only repeat the step's effects
            return self._abort(request, f"the step's result cannot be passed on: {error}")
        return calls.Result(data)

    def _abort(self, request: calls.Step, why: str) -> Message:
        self.log_failure(request, Refused(why))
        return calls.Failed(why, verdict="abort")


class _Refusal(Exception):
    def __init__(self, reply: Message) -> None:
        self.reply = reply


def failure_of(error: BaseException) -> calls.Failed:
    summary, traceback = failures.summarize(error), failures.format_traceback(error)
    return calls.Failed(summary, traceback, verdict=failures.verdict(error))


def _mistake_in(results: Any, count: int) -> str | None:
    name = type(results).__name__
    if isinstance(results, list | tuple) or (name in ("ndarray", "Series") and results.shape):
        return None if len(results) == count else f"returned {len(results)} results for a batch of {count}"
    found = {"Tensor": "a Tensor; use .numpy()", "ndarray": "one number"}.get(name, name)
    return f"must return a list or a numpy array with a result for each item of its batch, not {found}"

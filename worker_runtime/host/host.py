"""Carries out calls on one worker. Exceptions come through, as a harness wants them."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from time import monotonic
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from ipc import calls, codec, trays
from ipc.wire import Message
from worker_runtime import failures, in_progress, values
from worker_runtime.api import decorators, wrappers
from worker_runtime.api.context import Context
from worker_runtime.api.event_worker import EventWorker
from worker_runtime.api.worker import AGAIN, Worker, bound, create
from worker_runtime.errors import Refused
from worker_runtime.failures import enter_user_code
from worker_runtime.host import checks, loader, preparing, signatures
from worker_runtime.host.checks import Checker
from worker_runtime.host.event_threads import EventThreads
from worker_runtime.host.jobs import Invocation, Jobs
from worker_runtime.host.runner import Runner

if TYPE_CHECKING:
    from worker_runtime.host.wrapping import Wrapping

_DONE = calls.Done()


class Host:
    def __init__(self, here: Context) -> None:
        self.context, self.runner, self.pid = here, Runner(here.log), os.getpid()
        self._kind: type[Worker] = Worker
        self._holder: type = Worker
        """Of the marked methods."""
        self._module: ModuleType | None = None
        """That of a target which is no class."""
        self._hooks: dict[str, Callable[..., Any]] = {}
        self._methods: dict[str, Callable[..., Any]] = {}
        self.jobs = Jobs(here, self._method)
        self._of_events: dict[str, signatures.Intake] = {}
        self._checker = Checker(self.runner, here.log, {}, 0)
        self._event_threads: EventThreads | None = None
        self._initialized = False
        self._handlers: dict[type, Callable[[Any], Message]] = {
            calls.Initialize: self._initialize,
            calls.Start: self._start,
            calls.Work: self._work,
            **dict.fromkeys(self.jobs.prepare, self._job),
            calls.Action: lambda request: self.jobs.do_action(self.runner.call, request),
            calls.Chunk: self._chunk,
            calls.Event: self._events,
            calls.Check: lambda request: self._check(aside=False),
            calls.Drain: self._drain,
            calls.Stop: self._stop,
        }

    def perform(self, request: Message) -> Any:
        return self._handlers[type(request)](request)

    def describe(self, target: object, options: list[str]) -> calls.Description:
        self._kind, self._holder = kind, holder = loader.as_classes(target, options)
        if not isinstance(target, type):
            is_module = isinstance(target, ModuleType)
            self._module = (
                cast(ModuleType, target) if is_module else sys.modules.get(getattr(target, "__module__", ""))
            )
        actions = [
            (name, self._receive(name, mark.manner))
            for name, mark in decorators.marked(holder, decorators.ActionMark)
        ]
        steps = [
            (name, mark._replace(manner=self._receive(name, mark.manner)))
            for name, mark in decorators.marked(holder, decorators.StepMark)
        ]
        for name, mark in steps:
            self.jobs.step_names.setdefault(name, []).append(mark.name or name)
        handlers = list(decorators.marked(holder, decorators.EventMark))
        self._of_events = {name: signatures.intake(holder, name, calls.Manner()) for name, _ in handlers}
        return calls.Description(
            options=codec.encode(loader.class_options(kind, options)),
            has_do_work=loader.overrides(kind, "do_work"),
            is_event_worker=issubclass(kind, EventWorker),
            actions=[signatures.describe(holder, name, manner) for name, manner in actions],
            subscriptions=[calls.Subscription(name, *mark) for name, mark in handlers],
            steps=[calls.OfferedStep(name, mark.name or name, *mark[1:]) for name, mark in steps],
            prepares=preparing.prepares(kind),
            tells_backlog=loader.overrides(kind, "get_backlog"),
        )

    def call_handler(self, method: str, topic: str, value: bytes) -> None:
        event = in_progress.Event(topic, self._of_events[method].of_one(values.decode(value)))
        token = in_progress.events.set(event)
        try:
            handler = self._method(method)
            if wrapping := self.jobs.wrapping:
                handler = wrapping.wrap(calls.Event(topic, value, [method]), handler)
            self.runner.call(handler, event.value)
        finally:
            in_progress.events.reset(token)

    def _receive(self, name: str, manner: calls.Manner) -> calls.Manner:
        """Work out how a marked method takes its calls."""
        intake = signatures.intake(self._holder, name, manner)
        if self.jobs.intakes.setdefault(name, intake).in_batches != intake.in_batches:
            raise Refused(
                f"{self._holder.__name__}.{name} has two marks, so both must have a batch, or neither"
            )
        return (
            manner._replace(is_async=signatures.is_async(self._holder, name))
            if manner.concurrency
            else manner
        )

    def _initialize(self, request: calls.Initialize) -> Message:
        self.context.options = codec.decode(request.options)
        self.runner.new_loop = getattr(self._kind, "_new_event_loop", None)  # `http` has its own
        preparing.prepare(self._kind, self.context, self.runner)
        worker = enter_user_code(create, self._kind, self.context)
        hooks = {name: self._hook(name) for name in checks.HOOKS[:2] if loader.overrides(self._kind, name)}
        if isinstance(worker, EventWorker):
            hooks["get_backlog"] = self._hook("get_backlog")
        self._checker = Checker(self.runner, self.context.log, hooks, self.context.options["health_interval"])
        self._find_around()
        self.runner.call(self._hook("initialize"))
        self._initialized = True
        return calls.Done()

    def _find_around(self) -> None:
        module = self._module
        if "around" not in (vars(module) if module else dict(wrappers.definitions(self._kind))):
            return
        from worker_runtime.host import around

        if written := around.of_module(module) if module else around.of_class(self._kind):
            self._wrapping().use(module.around if module else self._hook("around"), written)

    def _wrapping(self) -> "Wrapping":
        from worker_runtime.host.wrapping import Wrapping

        self.jobs.wrapping = self.jobs.wrapping or Wrapping(self.runner, self.context, self.jobs.name_of)
        return self.jobs.wrapping

    def _start(self, request: calls.Start) -> Message:
        self.runner.call(self._hook("start"))
        if isinstance(self.context.worker, EventWorker):
            self._event_threads = EventThreads(
                self.context.worker, self.context, self.runner, self._thread_ended
            )
            if self.context.options["concurrency"]:
                self._event_threads.start(self.context.options["concurrency"], self.jobs.wrapping)
        return calls.Done()

    def _work(self, request: calls.Work) -> Message:
        began, cycle, wrapping = time.perf_counter(), self._hook("do_work"), self.jobs.wrapping
        try:
            result = self.runner.call(wrapping.wrap(request, cycle) if wrapping else cycle)
        except SystemExit as ending:  # as a script's `main` or a click command ends
            if failures.exit_code(ending):
                raise
            result = None
        return calls.Done(time.perf_counter() - began, result is AGAIN)

    def _job(self, request: Message) -> Message:
        begun = self.jobs.prepare[type(request)](request)
        if type(begun) is not Invocation:
            return begun
        call, finish, variable, value, batch = begun
        if self.jobs.wrapping:
            call = self.jobs.wrapping.wrap(batch or request, call)
        token = variable.set(value) if variable else None
        try:
            result = self.runner.call(call)
        finally:
            if variable and token:
                variable.reset(token)
        return finish(result)

    def _chunk(self, request: calls.Chunk) -> Message:
        name, items, deadline, tray, trace = request
        ends = min(deadline, monotonic() + calls.LONGEST_CHUNK)
        first, method = calls.Action(name, items[0], deadline, calls.ONE_ITEM, trace), self._method(name)
        call = partial(
            self.runner.call, self.jobs.wrapping.wrap(first, method) if self.jobs.wrapping else method
        )
        reply, before = self.perform(first), 0
        for item in items[1:]:
            if (
                type(reply) is not calls.Result
                or type(result := reply.value) is not bytes
                or self._must_break_off(ends)
                or not trays.add(tray, result)
            ):
                break
            reply, before = self.jobs.do_item(first, call, item), before + 1
        return calls.Last(calls.Enclosed.of(reply), before)

    def _must_break_off(self, ends: float) -> bool:
        here = self.context
        return bool(monotonic() > ends or here.stopping.is_set or here.interrupted or os.getpid() != self.pid)

    def _events(self, request: calls.Event) -> Message:
        ends = monotonic() + calls.LONGEST_SERIES
        reply = self._event(request, request.value)
        for value in request.later:
            if reply is not _DONE or self._must_break_off(ends) or not trays.add(request.tray, b""):
                break
            reply = self._event(request, value)
        return reply

    def _event(self, request: calls.Event, value: bytes) -> Message:
        reply: Message = _DONE
        for method in request.methods:
            try:
                self.call_handler(method, request.topic, value)
            except SystemExit:
                raise
            except BaseException as error:
                failures.log(self.context.log, error, f"{method} failed on {request.topic}")
                reply = calls.Failed(failures.summarize(error))
        return reply

    def _check(self, *, aside: bool) -> calls.Checked:
        checked = self._checker.check(aside=aside)
        return (
            checked._replace(longest_event=self._event_threads.longest_call())
            if self._event_threads
            else checked
        )

    def _thread_ended(self, error: BaseException) -> None:
        """One of an EventWorker's has raised SystemExit, or MOP has a bug."""
        self.context.stopping.set()
        raise error

    def _drain(self, request: calls.Drain) -> Message:
        self.context.stopping.set()
        if self._event_threads:
            self._event_threads.stop()
        return calls.Done()

    def _stop(self, request: calls.Stop) -> Message:
        with contextlib.ExitStack() as then:  # each part runs, whatever the one before raises
            then.callback(self.runner.close)
            if self._initialized:
                then.callback(self.runner.call, self._hook("stop"))
            then.callback(self._before_stop_hook)
            self._drain(calls.Drain())
        return calls.Done()

    def _before_stop_hook(self) -> None:
        pass

    def _hook(self, name: str) -> Callable[..., Any]:
        if name not in self._hooks:
            assert self.context.worker is not None
            self._hooks[name] = bound(self.context.worker, name)
        return self._hooks[name]

    def _method(self, name: str) -> Callable[..., Any]:
        """A marked one, whose name in a module may be that of a hook."""
        if name not in self._methods:
            self._methods[name] = (
                self._hook(name) if self._holder is self._kind else bound(self._holder(), name)
            )
        return self._methods[name]

"""Carries out the parent's calls on one worker."""

import time
from collections.abc import Callable
from typing import Any

from ipc import calls, codec
from ipc.wire import Message
from worker_runtime import failures, loader
from worker_runtime.checks import Checker
from worker_runtime.context import Context
from worker_runtime.runner import Runner, enter_user_code
from worker_runtime.worker import AGAIN, Worker, create


class Host:
    def __init__(self, here: Context) -> None:
        self.context = here
        self.runner = Runner()
        self._kind: type[Worker] = Worker
        self._hooks: dict[str, Callable[[], Any]] = {}
        self._checker = Checker(self.runner, here.log, None, None)
        self._initialized = False
        self._in_long_call = False
        # The text is the hook whose failure is logged here; the parent reports the others.
        self._handlers: dict[type, tuple[Callable[[Any], Message], str | None]] = {
            calls.Describe: (self._describe, None),
            calls.Initialize: (self._initialize, None),
            calls.Start: (self._start, None),
            calls.Work: (self._work, "do_work"),
            calls.Check: (self._check, "the health check"),
            calls.Stop: (self._stop, "stop"),
        }

    def handle(self, request: Message) -> Message:
        """Lets SystemExit through, and turns any other exception into a reply."""
        handler, hook = self._handlers[type(request)]
        self._in_long_call = type(request) not in (calls.Check, calls.Stop)
        began = time.perf_counter()
        try:
            return handler(request)
        except SystemExit:
            raise
        except BaseException as error:
            seconds = time.perf_counter() - began
            if hook:
                self.context.log.error("%s failed\n%s", hook, failures.explain(error))
            return calls.Failed(failures.summarize(error), failures.format_traceback(error), seconds)
        finally:
            self._in_long_call = False

    def check_aside(self) -> calls.Checked:
        # If the call has ended since the parent asked, the main thread is about to be asked.
        return self._checker.check(aside=True) if self._in_long_call else calls.Checked(None)

    def _describe(self, request: calls.Describe) -> Message:
        self.context.settings = codec.decode(request.settings)
        target = enter_user_code(loader.load_attribute, request.target)
        self._kind = kind = loader.as_worker_class(target, request.options)
        options = codec.encode(loader.class_options(kind, request.options))
        return calls.Description(options, loader.overrides(kind, "do_work"))

    def _initialize(self, request: calls.Initialize) -> Message:
        self.context.options = codec.decode(request.options)
        worker = enter_user_code(create, self._kind, self.context)
        # Found through the class, so that `self.start = ...` in a worker replaces no hook.
        self._hooks = {
            name: _bound(worker, name) for name in loader.HOOKS if loader.overrides(self._kind, name)
        }
        self._checker = Checker(
            self.runner, self.context.log, self._hooks.get("is_healthy"), self._hooks.get("get_stats")
        )
        self._call_hook("initialize")
        self._initialized = True
        return calls.Done()

    def _start(self, request: calls.Start) -> Message:
        self._call_hook("start")
        return calls.Started(self.context.program_pid)

    def _work(self, request: calls.Work) -> Message:
        began = time.perf_counter()
        result = self._call_hook("do_work")
        return calls.Done(time.perf_counter() - began, result is AGAIN)

    def _check(self, request: calls.Check) -> Message:
        return self._checker.check(aside=False)

    def _stop(self, request: calls.Stop) -> Message:
        self.context.stopping.set()
        try:
            if self._initialized:
                self._call_hook("stop")
        finally:
            self.runner.close()
        return calls.Done()

    def _call_hook(self, name: str) -> Any:
        hook = self._hooks.get(name)
        return self.runner.call(hook) if hook else None


def _bound(worker: Worker, name: str) -> Callable[..., Any]:
    kind = type(worker)
    found = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
    method: Callable[..., Any] = found.__get__(worker, kind) if hasattr(found, "__get__") else found
    return method

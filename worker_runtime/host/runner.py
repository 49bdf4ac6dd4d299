"""Calls user code, sync or async. asyncio is imported only once a hook needs it."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import logging
import sys
import threading
import time
from _thread import get_ident  # now, before gevent can replace it
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

from worker_runtime import failures
from worker_runtime.failures import enter_user_code

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

_SIDE_PATIENCE = 0.02
_TIME_TO_AWAIT_A_TASK = 1.0
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, list, tuple, dict})
"""To find that a class lacks an attribute takes an exception, which is slow."""
_calls_task: contextvars.ContextVar[list[asyncio.Task[Any]]] = contextvars.ContextVar("the call's task")


class NoAnswerYet(Exception):
    """A hook that the side thread asked for has not ended. `stuck_for` is 0 if it may not have had a turn."""

    def __init__(self, stuck_for: float) -> None:
        self.stuck_for = stuck_for


async def _await(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


class Runner:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._runner: asyncio.Runner | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self.new_loop: Callable[[], asyncio.AbstractEventLoop] | None = None
        self.hook_task: asyncio.Task[Any] | None = None
        self.main_thread = get_ident()
        greenlet = sys.modules.get("greenlet")
        self.preloaded_greenlet = greenlet and greenlet.getcurrent()
        """Made before the fork, so the collector does not list it."""
        self._asked_aside: dict[Callable[[], Any], tuple[Future[Any], float]] = {}

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = enter_user_code(function, *arguments, **keywords)
        if type(result) not in _PLAIN and hasattr(type(result), "__await__"):
            self.hook_task = self.begin(_await(result))
            try:
                return self._finish(self.hook_task.get_loop(), self.hook_task)
            finally:
                self.hook_task = None  # its result may be large
        return result

    def begin(self, call: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """The tasks that it starts can find it, while it lasts."""
        inherited, held = contextvars.copy_context(), list["asyncio.Task[Any]"]()
        inherited.run(_calls_task.set, held)
        held.append(task := self.own_loop().create_task(call, context=inherited))
        task.add_done_callback(lambda task: held.clear())  # or the cycle would keep its result
        return task

    def _finish(self, loop: asyncio.AbstractEventLoop, task: asyncio.Task[Any]) -> Any:
        """asyncio stops its loop for these two, in whichever task they are raised."""
        while True:
            try:
                return enter_user_code(loop.run_until_complete, task)
            except KeyboardInterrupt:
                if task.done():
                    raise
            except SystemExit:
                if task.cancel():
                    with contextlib.suppress(BaseException):
                        loop.run_until_complete(task)
                raise

    def hook_awaits_this_task(self) -> bool:
        """Directly, or through gather, wait_for or a TaskGroup, which all leave a callback on the task."""
        if not (held := _calls_task.get(None)) or held[0].done():
            return False
        if (task := sys.modules["asyncio"].current_task()) is held[0]:
            return True
        for callback, _ in reversed(getattr(task, "_callbacks", None) or ()):
            callback = getattr(callback, "func", callback)
            if getattr(callback, "__name__", "") == "task_wakeup" or str(callback.__module__).startswith(
                "asyncio"
            ):
                return True
        return False

    def prepare_for(self, *functions: Callable[..., Any]) -> None:
        """Other threads are about to call these, so start the loop if any is async."""
        if any(map(inspect.iscoroutinefunction, functions)):
            self.own_loop()

    def call_from_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result = enter_user_code(function, *arguments)
        if not hasattr(type(result), "__await__"):
            return result
        import asyncio

        if self.loop is None:
            return enter_user_code(asyncio.run, _await(result))
        return asyncio.run_coroutine_threadsafe(_await(result), self.loop).result()

    def join(self, threads: list[threading.Thread]) -> None:
        """The loop runs meanwhile, since the threads may be waiting for it."""
        for thread in threads:
            if self.loop:
                self.loop.run_until_complete(self.loop.run_in_executor(None, thread.join))
            thread.join()

    def call_aside(self, function: Callable[[], Any], *, may_block: bool) -> Any:
        """Call a hook from the side thread, while the main thread is inside another."""
        pending, since = self._asked_aside.pop(function, (None, time.monotonic()))
        if pending is None and may_block and not inspect.iscoroutinefunction(function):
            return self._call_beside_loop(function)
        pending = pending or self._begin_aside(function)
        try:
            pending.exception(_SIDE_PATIENCE)
        except TimeoutError:
            self._asked_aside[function] = pending, since  # the next check collects it
            raise NoAnswerYet(0 if self._loop_is_blocked() else time.monotonic() - since) from None
        return pending.result()

    def _begin_aside(self, function: Callable[[], Any]) -> Future[Any]:
        from concurrent.futures import Future

        future: Future[Any] = Future()

        def answer_aside() -> None:
            future.set_running_or_notify_cancel()
            try:
                future.set_result(self._call_beside_loop(function))
            except BaseException as error:
                future.set_exception(error)

        if self.loop and self.loop.is_running() and inspect.iscoroutinefunction(function):
            return sys.modules["asyncio"].run_coroutine_threadsafe(function(), self.loop)  # type: ignore[no-any-return]
        threading.Thread(target=answer_aside, daemon=True).start()
        return future

    def _call_beside_loop(self, function: Callable[[], Any]) -> Any:
        result = enter_user_code(function)
        if hasattr(type(result), "__await__"):  # the worker's own loop stands still during a sync call
            import asyncio

            return enter_user_code(asyncio.run, _await(result))
        return result

    def _loop_is_blocked(self) -> bool:
        if self.loop is None or not self.loop.is_running():
            return False
        turned = threading.Event()
        self.loop.call_soon_threadsafe(turned.set)
        return not turned.wait(_SIDE_PATIENCE)

    def _watched_task(self, loop: Any, coroutine: Any, **options: Any) -> Any:
        """asyncio reports a failed task only when it is collected, and one kept on `self` never is."""
        task = sys.modules["asyncio"].Task(coroutine, loop=loop, **options)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: Any) -> None:
        if getattr(task, "_log_traceback", False):
            task.get_loop().call_later(_TIME_TO_AWAIT_A_TASK, self._report_task, task)

    def _report_task(self, task: Any) -> None:
        if getattr(task, "_log_traceback", False):
            failures.log(self._log, task.exception(), "a task failed, and nothing awaited it")

    def forget_side_calls(self) -> None:
        while self._asked_aside:
            self._asked_aside.popitem()[1][0].cancel()

    def run_tasks(self, descriptor: int) -> None:
        """Keep the worker's tasks going until `descriptor` is readable."""
        loop = self.own_loop()

        def stop() -> None:
            loop.remove_reader(descriptor)  # uvloop would keep a second stop for its next run
            loop.stop()

        loop.add_reader(descriptor, stop)
        try:
            loop.run_forever()
        except KeyboardInterrupt:  # a task raised it, and is reported like any that fails
            pass
        finally:
            loop.remove_reader(descriptor)

    def close(self) -> None:
        """Cancel the tasks that are left, and let them tidy up."""
        if self._runner:
            enter_user_code(self._runner.close)

    def own_loop(self) -> asyncio.AbstractEventLoop:
        import asyncio

        if self.loop is None:
            self._runner = asyncio.Runner(loop_factory=self.new_loop)
            self.loop = self._runner.get_loop()
            self.loop.set_task_factory(self._watched_task)
        asyncio.set_event_loop(self.loop)  # an `asyncio.run` in a sync hook unsets it
        return self.loop

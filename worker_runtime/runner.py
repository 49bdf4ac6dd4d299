"""Calls user code, sync or async. asyncio is imported only once a hook needs it."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

_SIDE_PATIENCE = 0.02


class NoAnswerYet(Exception):
    """The event loop has not got round to an async hook that the side thread asked for."""


def enter_user_code(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Stack dumps and tracebacks are cut at this frame."""
    return function(*arguments, **keywords)


async def _await(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


class Runner:
    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self._hook_task: asyncio.Task[Any] | None = None
        self._asked_aside: dict[Callable[[], Any], Future[Any]] = {}

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = enter_user_code(function, *arguments, **keywords)
        if hasattr(type(result), "__await__"):
            loop = self._own_loop()
            self._hook_task = loop.create_task(_await(result))
            return enter_user_code(loop.run_until_complete, self._hook_task)
        return result

    def in_hook_task(self) -> bool:
        import asyncio

        return asyncio.current_task() is self._hook_task

    def prepare_for(self, *functions: Callable[..., Any]) -> None:
        """Other threads are about to call these, so start the loop if any is async."""
        if any(map(inspect.iscoroutinefunction, functions)):
            self._own_loop()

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

    def call_aside(self, function: Callable[[], Any]) -> Any:
        """Call a hook from the side thread, while the main thread is inside another."""
        pending = self._asked_aside.pop(function, None)
        if pending is None:
            result = enter_user_code(function)
            if not hasattr(type(result), "__await__"):
                return result
            import asyncio

            if self.loop is None or not self.loop.is_running():
                return enter_user_code(asyncio.run, _await(result))
            pending = asyncio.run_coroutine_threadsafe(_await(result), self.loop)
        try:
            pending.exception(_SIDE_PATIENCE)
        except TimeoutError:
            self._asked_aside[function] = pending  # the next check collects it
            raise NoAnswerYet from None
        return pending.result()

    def forget_side_calls(self) -> None:
        while self._asked_aside:
            self._asked_aside.popitem()[1].cancel()

    def run_tasks(self, descriptor: int) -> None:
        """Keep the worker's tasks going until `descriptor` is readable."""
        loop = self._own_loop()
        loop.add_reader(descriptor, loop.stop)
        try:
            loop.run_forever()
        finally:
            loop.remove_reader(descriptor)

    def close(self) -> None:
        """Cancel the tasks that are left, and let them tidy up."""
        if self._runner:
            enter_user_code(self._runner.close)

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        import asyncio

        if self.loop is None:
            self._runner = asyncio.Runner()
            self.loop = self._runner.get_loop()
        asyncio.set_event_loop(self.loop)  # an `asyncio.run` in a sync hook unsets it
        return self.loop

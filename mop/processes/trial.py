"""Imports targets in children, and calls no hook."""

from collections.abc import Callable

from ipc import calls, link
from mop.config.application import Config
from mop.config.file import ConfigError
from mop.config.tables import join
from mop.config.workers import WorkerConfig
from mop.core.policy import Policy
from mop.processes.nursery import Nursery
from worker_runtime.units import format_duration

_AT_ONCE = 8


class Trials:
    def __init__(
        self, nursery: Nursery, config: Config, workers: list[WorkerConfig], on_over: Callable[[], None]
    ) -> None:
        self.nursery, self.config, self._on_over = nursery, config, on_over
        self.workers: dict[str, tuple[Policy, calls.Description]] = {}
        self.mistakes: list[str] = []
        self.import_failures: list[str] = []
        self._waiting, self._running = workers[::-1], 0
        for _ in workers[:_AT_ONCE]:
            self._begin_next()

    @property
    def over(self) -> bool:
        return not self._running

    def one_ended(self) -> None:
        self._running -= 1
        if self._waiting:
            self._begin_next()
        elif self.over:
            self.workers = {name: self.workers[name] for name in self.config.workers if name in self.workers}
            self._on_over()

    def _begin_next(self) -> None:
        self._running += 1
        _Trial(self, self._waiting.pop())


class _Trial:
    def __init__(self, trials: Trials, worker: WorkerConfig) -> None:
        self._trials, self._worker = trials, worker
        self._path = worker.name if worker.built_in else join("workers", worker.name)
        self._last_words, self._answered = "", False
        self._process = trials.nursery.launch(worker, 0, 0, self, listening=False)
        limit = worker.policy_before_import().start_timeout
        self._timer = trials.nursery.loop.timer(
            lambda: self._fail(f"took longer than {format_duration(limit)}")
        )
        self._timer.after(limit)

    def on_output(self, level: int, text: str, one_record: bool) -> None:
        self._last_words = f"{self._last_words}\n{text}"[-4000:]

    def on_listening(self) -> None:
        self._process.ask(self._worker.describe_request(), self._on_described)

    def on_signalled(self) -> None:
        pass

    def on_exit(self, how: str, status: int | None, stacks: str) -> None:
        self._fail(f"the process {how}{self._last_words}\n{stacks}".rstrip())

    def on_gone(self) -> None:
        self._trials.one_ended()

    def _on_described(self, reply: calls.Description | calls.Failed) -> None:
        if isinstance(reply, calls.Failed):
            self._fail(f"{reply.error}\n{reply.traceback}".rstrip())
            return
        try:
            self._trials.workers[self._worker.name] = (
                self._worker.policy(reply, self._trials.config.timezone),
                reply,
            )
        except ConfigError as error:
            self._trials.mistakes += [f"{self._path}: {mistake}" for mistake in error.mistakes]
        self._end()

    def _fail(self, why: str) -> None:
        if not self._answered:
            self._trials.import_failures.append(f"{self._path}: import failed: {why}".replace("\n", "\n    "))
            self._end()

    def _end(self) -> None:
        self._answered = True
        self._timer.set(None)
        self._process.tell_keeper(link.KillAll())

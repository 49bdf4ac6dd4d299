"""A process that imports one worker and, if that is to be shared, prepares it and forks its replicas."""

from __future__ import annotations

from collections import deque
from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol

from ipc import calls, link
from ipc.records import Details
from ipc.templates import Prepare, Prepared
from mop.config.file import ConfigError
from mop.config.workers import WorkerConfig
from mop.core.effects import Cause, Reason
from mop.core.policy import Policy
from mop.events.origin import Origin
from mop.events.workers import TemplateNotShared, TemplateReady
from mop.processes.fork_server import TIME_TO_FINALIZE, ForkServer
from worker_runtime.units import format_duration

if TYPE_CHECKING:
    from mop.processes.factory import ProcessFactory

_MOST_HELD_RECORDS, _MOST_LAST_WORDS = 100, 4000


class Purpose(Enum):
    CHECK = auto()
    """Only to import it."""
    SHARE_IF_ASKED = auto()
    SHARE = auto()


class Owner(Protocol):
    def on_built(self, template: Template) -> None:
        """Once: when it is ready to fork, or else when nothing of its process is left."""

    def on_lost(self, template: Template, how: str) -> None:
        """It was ready, and has died."""


class Template:
    def __init__(
        self,
        factory: ProcessFactory,
        worker: WorkerConfig,
        purpose: Purpose,
        owner: Owner,
        *,
        server: ForkServer | None = None,
        fresh: bool = False,
        logs: bool = False,
    ) -> None:
        """With `fresh`, it is `stale` if the modules that `server` has preloaded may have changed.

        Without `logs`, what the import prints is shown only if it goes on to prepare, or dies.
        """
        self._factory, self.worker, self.owner = factory, worker, owner
        self._purpose, self._fresh = purpose, fresh
        self.building, self.stale, self.retired = True, False, False
        self.described: tuple[Policy, calls.Description] | None = None
        self.mistakes: list[str] = []
        """In the class's options. They are a `failure` too."""
        self.failure: Cause | None = None
        self.obstacles: list[str] = []
        self.server: ForkServer | None = None
        """While it can fork."""
        self._origin, self._began = Origin(worker.name), factory.loop.now
        self._held_back: deque[tuple[int, str, Details | None]] = deque(maxlen=_MOST_HELD_RECORDS)
        self._ending, self._logs = False, logs
        self._timer = factory.loop.timer(self._on_time)
        policy = worker.policy_before_import()
        self._begin("import", policy)
        self._process = factory.launch_template(worker, policy, self, server)
        factory.templates.alive.add(self)

    @property
    def pid(self) -> int | None:
        return self._process.pid

    def retire(self) -> None:
        """It ends after its last replica."""
        self.retired = True
        if self.server:
            self.server.retire()
        elif self.building:
            self._fail("it was called off")

    # The process's events

    def on_output(self, level: int, text: str, details: Details | None) -> None:
        if self._logs:
            self._factory.journal.output(self._origin, level, text, details)
        else:
            self._held_back.append((level, text, details))

    def on_listening(self) -> None:
        request = self.worker.describe_request(fresh=self._fresh)._replace(watched=self._factory.config.watch)
        self._process.ask(request, self._on_described)

    def on_signalled(self) -> None:
        pass

    def on_exit(self, how: str, status: int | None, stacks: str) -> None:
        if server := self.server:
            self.server, server.alive = None, False
            server.close()
            if not self.retired:
                self.failure = Cause(self._process.exit_reason, f"the template {how}")
                self.owner.on_lost(self, how)
        elif self.building:
            last_words = "".join(f"\n{text}" for _, text, _ in self._held_back)[-_MOST_LAST_WORDS:]
            self._fail(f"the process {how}{last_words}", stacks, self._process.exit_reason)

    def on_gone(self) -> None:
        self._factory.templates.alive.discard(self)
        if self.building:
            self._built()

    # Its stages

    def _begin(self, stage: str, policy: Policy) -> None:
        self._stage, self._limit = stage, policy.start_timeout
        self._timer.after(self._limit)

    def _on_described(self, reply: calls.Description | calls.Failed | calls.Stale) -> None:
        if isinstance(reply, calls.Failed):
            self._fail(reply.error, reply.traceback)
        elif isinstance(reply, calls.Stale):
            self.stale = True
            self._end()
        else:
            try:
                policy = self.worker.policy(reply, self._factory.config.timezone)
            except ConfigError as error:
                self.mistakes = error.mistakes
                self._fail(str(error))
                return
            self.described = policy, reply
            asked = self._purpose is Purpose.SHARE_IF_ASKED and self.worker.wants_template(reply.prepares)
            if asked or self._purpose is Purpose.SHARE:
                self._prepare(policy)
            else:
                self._end()

    def _prepare(self, policy: Policy) -> None:
        if not self._ending:
            self._logs = True
            while self._held_back:
                self.on_output(*self._held_back.popleft())
            self._begin("prepare", policy)
            self._process.ask(
                Prepare(self._factory.cpus.threads(self.worker, policy).limit), self._on_prepared
            )

    def _on_prepared(self, reply: Prepared | calls.Failed) -> None:
        if self._ending:
            return
        self._process.catch_up()
        if isinstance(reply, calls.Failed):
            self._fail(reply.error, reply.traceback)
        elif reply.obstacles:
            self.obstacles, self._ending = reply.obstacles, True
            self._factory.events.emit(TemplateNotShared(self._origin, reply.obstacles))
            self._timer.after(TIME_TO_FINALIZE)
        elif server := self._process.as_fork_server():
            self.server = server
            took = format_duration(self._factory.loop.now - self._began)
            self._factory.events.emit(TemplateReady(self._origin, server.pid, took))
            self._built()

    def _built(self) -> None:
        self.building = False
        self._timer.set(None)
        self.owner.on_built(self)

    def _on_time(self) -> None:
        if self._ending:
            self._end()
            return
        why = f"took longer than {format_duration(self._limit)}"
        self.failure, self._ending = Cause(Reason.TIMEOUT, f"{self._stage} failed: {why}"), True
        self._timer.after(TIME_TO_FINALIZE)
        self._process.kill_fork_server_if_stuck()
        self._process.dump_stacks(self._end_with)

    def _end_with(self, stacks: str) -> None:
        self.failure = self.failure and self.failure._replace(traceback=stacks)
        self._end()

    def _fail(self, why: str, traceback: str = "", reason: Reason = Reason.EXITED) -> None:
        if not self._ending:
            self.failure = Cause(reason, f"{self._stage} failed: {why}", traceback)
            self._end()

    def _end(self) -> None:
        self._ending = True
        self._timer.set(None)
        self._process.tell_keeper(link.KillAll())

"""Imports every target in a child, and calls no hook: the working part of `mop check`."""

import os
import signal
import tempfile
from dataclasses import dataclass, field

from ipc import calls, link
from mop.config.application import Config
from mop.config.file import ConfigError
from mop.config.tables import join
from mop.config.workers import WorkerConfig
from mop.core.policy import Policy
from mop.crew.driver import describe_request
from mop.loop import Loop
from mop.processes.nursery import Nursery
from mop.routes import offers
from mop.state.folder import StateFolder
from mop.supervisor import open_journal
from worker_runtime.units import format_duration

_AT_ONCE = 32


@dataclass
class Findings:
    policies: dict[str, Policy] = field(default_factory=dict)
    descriptions: dict[str, calls.Description] = field(default_factory=dict)
    mistakes: list[str] = field(default_factory=list)
    import_failures: list[str] = field(default_factory=list)


class _Import:
    def __init__(self, nursery: Nursery, config: Config, worker: WorkerConfig, findings: Findings) -> None:
        self._config, self._worker, self._findings = config, worker, findings
        self._path = worker.name if worker.built_in else join("workers", worker.name)
        self._last_words, self._answered, self.gone = "", False, False
        self._process = nursery.launch(worker, 0, 0, self)
        limit = worker.policy_before_import().start_timeout
        self._timer = nursery.loop.timer(lambda: self._fail(f"took longer than {format_duration(limit)}"))
        self._timer.after(limit)

    def on_output(self, level: int, text: str, one_record: bool) -> None:
        self._last_words = f"{self._last_words}\n{text}"[-4000:]

    def on_listening(self) -> None:
        self._process.ask(describe_request(self._worker), self._on_described)

    def on_signalled(self) -> None:
        pass

    def on_exit(self, how: str, status: int | None, stacks: str) -> None:
        self._fail(f"the process {how}{self._last_words}\n{stacks}".rstrip())

    def on_gone(self) -> None:
        self.gone = True

    def _on_described(self, reply: calls.Description | calls.Failed) -> None:
        if isinstance(reply, calls.Failed):
            self._fail(f"{reply.error}\n{reply.traceback}".rstrip())
            return
        try:
            policy = self._worker.policy(reply, self._config.timezone)
            self._findings.policies[self._worker.name] = policy
            self._findings.descriptions[self._worker.name] = reply
        except ConfigError as error:
            self._findings.mistakes += [f"{self._path}: {mistake}" for mistake in error.mistakes]
        self._end()

    def _fail(self, why: str) -> None:
        if not self._answered:
            self._findings.import_failures.append(f"{self._path}: import failed: {why}")
            self._end()

    def _end(self) -> None:
        self._answered = True
        self._process.tell_keeper(link.KillAll())


def _raise(error: Exception) -> None:
    raise error


def rehearse(config: Config) -> Findings:
    findings, loop, journal = Findings(), Loop(_raise), open_journal(config, descriptor=2)
    waiting, running = list(config.workers.values()), list[_Import]()
    # On a read-only root, nothing else may be writable.
    writable = config.state_dir if os.access(config.state_dir, os.W_OK, effective_ids=True) else None
    with tempfile.TemporaryDirectory(prefix="check-", dir=writable) as scratch:
        nursery = Nursery(loop, config, StateFolder(scratch), journal)
        loop.on_signals({signal.SIGCHLD: nursery.children.reap})

        def any_left() -> bool:
            running[:] = [one for one in running if not one.gone]
            while waiting and len(running) < _AT_ONCE:
                running.append(_Import(nursery, config, waiting.pop(0), findings))
            return bool(running)

        try:
            loop.run(any_left)
        finally:
            nursery.children.finish()
            journal.sink.flush()
    if len(findings.policies) == len(config.workers):
        workers = {name: (findings.policies[name], findings.descriptions[name]) for name in config.workers}
        offered, mistakes = offers.collect(workers, config.broker)
        findings.mistakes += mistakes + (
            [] if config.broker.urls else offers.unoffered(config.routes, offered)
        )
    findings.import_failures = sorted(map(journal.secrets.mask, findings.import_failures))
    findings.policies = {
        name: findings.policies[name] for name in config.workers if name in findings.policies
    }
    return findings

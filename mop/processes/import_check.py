"""Imports targets in children, and builds the templates that are asked for.

What they prove is what later launches get.
"""

from collections.abc import Callable, Collection

from ipc import calls
from mop.config.application import Config
from mop.config.environment import Surroundings
from mop.config.tables import join
from mop.config.workers import WorkerConfig
from mop.core.policy import Policy
from mop.processes.factory import ProcessFactory
from mop.processes.fork_server import ForkServer
from mop.processes.template import Purpose, Template

_AT_ONCE = 8


class ImportChecks:
    def __init__(
        self,
        factory: ProcessFactory,
        config: Config,
        workers: list[WorkerConfig],
        on_over: Callable[[], None],
        *,
        fresh: bool = True,
        renewed: Collection[str] = (),
    ) -> None:
        """With `fresh`, preloaded modules that may have changed are imported anew too.

        The workers in `renewed` get new templates, if they want any. Those last until `adopt` or `close`.
        """
        self._factory, self._config, self._on_over = factory, config, on_over
        self.workers: dict[str, tuple[Policy, calls.Description]] = {}
        self.mistakes: list[str] = []
        factory.release.follow()
        self.import_failures = [mistake for one in workers for mistake in one.missing_programs(config.folder)]
        self.import_failures += filter(None, [factory.release.problem])
        self._fresh, self._renewed = fresh, renewed
        self._new_servers: dict[Surroundings, ForkServer] = {}
        self._served_before: set[Surroundings] | None = factory.launcher.served
        """Until `adopt`."""
        self._templates: dict[str, Template] = {}
        self._waiting, self._running = workers[::-1], 0
        for _ in workers[:_AT_ONCE]:
            self._begin_next()

    @property
    def over(self) -> bool:
        return not self._running

    @property
    def problems(self) -> list[str]:
        return self.mistakes + self.import_failures

    def adopt(self) -> None:
        """Replicas come from the new templates from now on."""
        for name in self._templates.keys() & self._renewed:
            self._factory.templates.adopt(self._templates.pop(name))
        self._served_before = None
        self._factory.launcher.keep_only({worker.surroundings for worker in self._config.workers.values()})

    def close(self) -> None:
        self._waiting.clear()
        for template in self._templates.values():
            template.retire()
        if self._served_before is not None:
            self._factory.launcher.keep_only(self._served_before)

    def on_built(self, template: Template) -> None:
        self._running -= 1
        self._note(template)
        if template.stale and not template.retired:
            try:
                if (surroundings := template.worker.surroundings) not in self._new_servers:
                    self._new_servers[surroundings] = self._factory.launcher.start_server(surroundings)
                self._waiting.append(template.worker)
            except OSError as error:
                self.import_failures.append(f"cannot start a fork server: {error.strerror}")
        if self._waiting:
            self._begin_next()
        elif self.over:
            for surroundings, server in self._new_servers.items():
                if self.problems or template.retired:
                    server.retire()
                else:
                    self._factory.launcher.adopt(surroundings, server)
            self.workers = {name: self.workers[name] for name in self._config.workers if name in self.workers}
            self._on_over()

    def on_lost(self, template: Template, how: str) -> None:
        self.import_failures.append(f"{_path(template.worker)}: its new template {how}")

    def _note(self, template: Template) -> None:
        path = _path(template.worker)
        if template.mistakes:
            self.mistakes += [f"{path}: {mistake}" for mistake in template.mistakes]
        elif failure := template.failure:
            text = f"{path}: {failure.detail}\n{failure.traceback}"
            self.import_failures.append(text.rstrip().replace("\n", "\n    "))
        elif template.described:
            self.workers[template.worker.name] = template.described

    def _begin_next(self) -> None:
        self._running += 1
        factory, worker = self._factory, self._waiting.pop()
        purpose = (
            factory.templates.purpose_of_a_trial(worker) if worker.name in self._renewed else Purpose.CHECK
        )
        new_server = self._new_servers.get(worker.surroundings)
        server, fresh = None if worker.interpreter_env(0) else new_server, self._fresh and not new_server
        self._templates[worker.name] = Template(factory, worker, purpose, self, server=server, fresh=fresh)


def _path(worker: WorkerConfig) -> str:
    return worker.name if worker.built_in else join("workers", worker.name)

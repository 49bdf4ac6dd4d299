"""All that it takes to make workers' processes, for a run or for `mop check`."""

import itertools

from ipc.channels import allow_sockets
from ipc.link import Launch
from ipc.records import Details
from mop.config.application import Config
from mop.config.values import MAX_REPLICAS
from mop.config.workers import WorkerConfig
from mop.core.policy import Policy
from mop.events.application import ForkServerExited
from mop.events.origin import PARENT
from mop.events.stream import EventStream
from mop.logs.journal import Journal
from mop.loop.loop import Loop
from mop.processes.children import Children
from mop.processes.cpus import Cpus
from mop.processes.fork_server import ForkServer
from mop.processes.interpreter import Interpreter
from mop.processes.launcher import Launcher, raise_descriptor_limit
from mop.processes.oom_kills import OomKills
from mop.processes.ports import Ports
from mop.processes.process import Listener, Place, WorkerProcess
from mop.processes.release import Release
from mop.processes.templates import Templates
from mop.state.folder import StateFolder
from worker_runtime.system.signals import describe_exit


class ProcessFactory:
    def __init__(
        self,
        loop: Loop,
        config: Config,
        folder: StateFolder,
        events: EventStream,
        journal: Journal,
        early: Interpreter | None = None,
    ) -> None:
        self.loop, self.config, self._folder, self.journal = loop, config, folder, journal
        self.events, self.short_state_dir = events, folder.short_path
        self._descriptor_limit = raise_descriptor_limit()
        allow_sockets(2 * MAX_REPLICAS)
        self._incarnations = itertools.count(1)
        self.release = Release(config, folder, events)
        self.cpus, self.oom_kills = Cpus(), OomKills()
        self.launcher = Launcher(loop, config, self.release, folder, self.cpus, self._on_output, early)
        self.ports, self.templates = Ports(), Templates(self)
        self.children = Children(loop, self.launcher, self._on_server_exit)

    def launch(
        self, worker: WorkerConfig, replica: int, policy: Policy, listener: Listener, place: Place
    ) -> WorkerProcess:
        memory_limit = worker.options.get("memory_limit", policy.memory_limit)  # the table may be newer
        launch = self._describe(worker, replica, policy.stop_timeout)._replace(memory_limit=memory_limit)
        return WorkerProcess(self, launch, worker, listener, place)

    def launch_template(
        self, worker: WorkerConfig, policy: Policy, listener: Listener, server: ForkServer | None
    ) -> WorkerProcess:
        launch = self._describe(worker, 0, 0)._replace(is_template=True)
        limit = self.cpus.threads(worker, policy).limit
        return WorkerProcess(self, launch, worker, listener, lambda process: process.fork(server, limit))

    def _describe(self, worker: WorkerConfig, replica: int, grace: float) -> Launch:
        self.release.follow()
        return Launch(
            application=self.config.name,
            worker=worker.name,
            replica=replica,
            incarnation=next(self._incarnations),
            state_dir=self._folder.path,
            log_level=self.config.log_level,
            descriptor_limit=self._descriptor_limit,
            grace=grace,
            program_signal=int(worker.stop_signal),
            directory=worker.directory,
        )

    def _on_output(self, level: int, text: str, details: Details | None) -> None:
        self.journal.output(PARENT, level, text, details)

    def _on_server_exit(self, status: int) -> None:
        self.events.emit(ForkServerExited(describe_exit(status)))

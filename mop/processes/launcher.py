"""Starts fork servers, and asks them for keepers."""

import contextlib
import os
import resource
import socket
from collections.abc import Collection

from ipc.link import Instructions
from ipc.stream import frame
from ipc.wire import pack_plain
from mop.config.application import Config
from mop.config.environment import Surroundings
from mop.logs.lines import Deliver
from mop.loop.loop import Loop
from mop.processes import interpreter
from mop.processes.cpus import Cpus
from mop.processes.fork_server import ForkServer
from mop.processes.interpreter import Interpreter
from mop.processes.output import OutputPipe
from mop.processes.release import Release
from mop.state.finding import variables_to_find
from mop.state.folder import StateFolder

_DESCRIPTORS_PER_REPLICA, _DESCRIPTORS_BESIDES = 10, 64


def raise_descriptor_limit() -> int:
    """Returns the limit that was set before, which workers get back."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**20)), hard))
    return soft


def descriptor_shortage(replicas: int) -> str | None:
    needed = replicas * _DESCRIPTORS_PER_REPLICA + _DESCRIPTORS_BESIDES
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if needed <= allowed:
        return None
    return f"{replicas} replicas need {needed} open files, but the hard limit is {allowed}; raise `ulimit -n`"


class Launcher:
    def __init__(
        self,
        loop: Loop,
        config: Config,
        release: Release,
        state: StateFolder,
        cpus: Cpus,
        deliver: Deliver,
        early: Interpreter | None,
    ) -> None:
        self._early, self._cpus = early, cpus
        self._loop, self._config, self._release, self._state = loop, config, release, state
        self.forks = config.start_method == "forkserver"
        self.output = OutputPipe(loop, deliver)
        self._current: dict[Surroundings, ForkServer] = {}
        self._servers: dict[int, ForkServer] = {}

    @property
    def server_pids(self) -> set[int]:
        return {*self._servers, *([self._early.pid] if self._early else [])}

    @property
    def has_servers(self) -> bool:
        return bool(self._servers)

    @property
    def served(self) -> set[Surroundings]:
        return set(self._current)

    def warm_up(self) -> None:
        if self.forks:
            self._server_for(self._config.surroundings)

    def start_server(self, surroundings: Surroundings) -> ForkServer:
        """It serves only those who name it, until it is adopted. One that is not must be retired."""
        server = self._spawn(self._config.preload, surroundings, {}, once=False)
        self._servers[server.pid] = server
        return server

    def adopt(self, surroundings: Surroundings, server: ForkServer) -> None:
        self.keep_only(self.served - {surroundings})
        if server.alive:
            self._current[surroundings] = server

    def keep_only(self, wanted: Collection[Surroundings]) -> None:
        for surroundings in self.served.difference(wanted):
            self._current.pop(surroundings).retire()

    def launch(
        self,
        descriptors: list[int],
        surroundings: Surroundings,
        env: dict[str, str],
        thread_limit: int,
        server: ForkServer | None,
    ) -> ForkServer | int:
        """Takes over the descriptors. Returns the server that was asked, or the pid of a spawned keeper."""
        try:
            if not server and self.forks and not env:
                server = self._server_for(surroundings)
            if server:
                server.send(descriptors, thread_limit)
                return server
            keeper = self._spawn([] if env else self._config.preload, surroundings, env, once=True)
        except OSError:
            for descriptor in descriptors:
                os.close(descriptor)
            raise
        keeper.send(descriptors, thread_limit)
        keeper.close()
        return keeper.pid

    def child_ended(self, pid: int) -> bool:
        """Returns whether it was a current fork server. The next launch starts another."""
        if self._early and pid == self._early.pid:
            self._early.requests.close()
            self._early = None
        if (server := self._servers.pop(pid, None)) is None:
            return False
        self.output.catch_up()
        server.alive = False
        server.close()
        was_current = server in self._current.values()
        self._current = {key: other for key, other in self._current.items() if other is not server}
        return was_current

    def end_servers(self) -> None:
        self._current.clear()
        for server in self._servers.values():
            server.end()

    def _server_for(self, surroundings: Surroundings) -> ForkServer:
        server = self._current.get(surroundings)
        if server is None or server.release != self._release.number:
            self.adopt(surroundings, server := self.start_server(surroundings))
        return server

    def _spawn(
        self, preload: list[str], surroundings: Surroundings, own_env: dict[str, str], *, once: bool
    ) -> ForkServer:
        env = dict(surroundings.variables) | own_env
        if self._early and not env:
            (pid, requests), self._early = self._early, None
        else:
            pid, requests = interpreter.start(env, self._release.name)
        descriptors = [self._state.keepers_lock, self.output.writer, self._cpus.board_descriptor]
        ways_back = variables_to_find(self._config.path, self._state.path)
        instructions = Instructions(
            preload,
            once,
            self._state.mark,
            self._cpus.limit_alone,
            list(surroundings.pythonpath),
            {name: value for name, value in ways_back.items() if name not in env},
        )
        with contextlib.suppress(ConnectionError):  # its launches will tell that it has died
            socket.send_fds(requests, [b"!"], descriptors)
            requests.sendall(frame(pack_plain(instructions)))
        return ForkServer(self._loop, pid, requests, self._release.number, bool(preload))

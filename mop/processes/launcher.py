"""Starts fork servers, and asks them for keepers."""

import contextlib
import os
import resource
import signal
import socket
from collections import deque
from collections.abc import Callable

from ipc.stream import frame
from ipc.wire import pack_plain
from mop.loop import Loop
from mop.processes import interpreter
from mop.processes.interpreter import Interpreter
from mop.processes.output import OutputPipe
from worker_runtime import signals

_DESCRIPTORS_PER_REPLICA, _DESCRIPTORS_BESIDES = 9, 64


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


class _Server:
    def __init__(self, loop: Loop, pid: int, requests: socket.socket) -> None:
        self._loop, self.pid, self._requests = loop, pid, requests
        requests.setblocking(False)
        self._waiting: deque[list[int]] = deque()

    def send(self, descriptors: list[int]) -> None:
        """Takes over the descriptors. If the server has died, their closing tells their other ends."""
        self._waiting.append(descriptors)
        if len(self._waiting) == 1 and not self._send_waiting():
            self._loop.watch(self._requests.fileno(), self._send_waiting, read=False, write=True)

    def _send_waiting(self) -> bool:
        while self._waiting:
            try:
                socket.send_fds(self._requests, [b"!"], self._waiting[0])
            except BlockingIOError:
                return False
            except OSError:
                pass
            self._release_first()
        self._loop.forget(self._requests.fileno())
        return True

    def _release_first(self) -> None:
        for descriptor in self._waiting.popleft():
            os.close(descriptor)

    def close(self) -> None:
        self._loop.forget(self._requests.fileno())
        self._requests.close()
        while self._waiting:
            self._release_first()


class Launcher:
    def __init__(
        self,
        loop: Loop,
        folder: str,
        preload: list[str],
        start_method: str,
        lock: int,
        deliver: Callable[[int, str, bool], None],
        early: Interpreter | None,
    ) -> None:
        self._early = early
        self._loop, self._folder, self._preload, self._lock = loop, folder, preload, lock
        self._forks = start_method == "forkserver"
        self._output = OutputPipe(loop, deliver)
        self._server: _Server | None = None

    @property
    def server_pid(self) -> int | None:
        return self._server.pid if self._server else self._early and self._early.pid

    def warm_up(self) -> None:
        if self._forks and self._server is None:
            self._server = self._spawn(self._preload, {}, once=False)

    def launch(self, descriptors: list[int], env: dict[str, str]) -> int | None:
        """Takes over the descriptors. Returns the keeper's pid if it is known already."""
        try:
            if self._forks and not env:
                self.warm_up()
                server = self._server
            else:
                server = self._spawn([] if env else self._preload, env, once=True)
        except OSError:
            for descriptor in descriptors:
                os.close(descriptor)
            raise
        assert server is not None
        server.send(descriptors)
        if server is self._server:
            signals.send([server.pid], signal.SIGCONT)
            return None
        server.close()
        return server.pid

    def child_ended(self, pid: int) -> bool:
        """Returns whether it was the fork server. The next launch starts another."""
        if self._early and pid == self._early.pid:
            self._early.requests.close()
            self._early = None
        if self._server is None or pid != self._server.pid:
            return False
        self._output.catch_up()
        self._server.close()
        self._server = None
        return True

    def kill_server(self) -> None:
        if self._server:
            signals.send([self._server.pid], signal.SIGKILL)
        self._output.finish()

    def _spawn(self, preload: list[str], env: dict[str, str], *, once: bool) -> _Server:
        if self._early and not env:
            (pid, requests), self._early = self._early, None
        else:
            pid, requests = interpreter.start(env, self._folder)
        with contextlib.suppress(ConnectionError):  # its launches will tell that it has died
            socket.send_fds(requests, [b"!"], [self._lock, self._output.writer])
            requests.sendall(frame(pack_plain((self._folder, preload, once))))
        return _Server(self._loop, pid, requests)

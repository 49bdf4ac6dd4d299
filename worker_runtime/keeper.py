"""The keeper: the parent of one worker, and the adopter of all that the worker orphans.

It runs no user code, so it can always signal, and it ends only when every descendant has gone. If MOP's
parent dies, it carries out the stop by itself.
"""

import contextlib
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from ipc import calls
from ipc import link as messages
from ipc.channels import Requester, lane_path
from ipc.link import Link
from worker_runtime import forking, leash, linux, process, signals, stacks

_KILL_AGAIN_AFTER = 0.05  # a process may fork between being listed and being killed
_POOL_MARKS = (b"multiprocessing.", b"multiprocess.", b"loky.")


def main(lock: int, output_reader: int, output_writer: int, link_fd: int, *for_worker: int) -> None:
    with contextlib.suppress(PermissionError):  # under `spawn` it leads a session already
        os.setsid()
    linux.outlive_parent()
    linux.adopt_orphans()
    os.dup2(output_writer, 1)
    os.dup2(output_writer, 2)
    os.close(output_writer)
    link = Link(socket.socket(fileno=link_fd))
    received: list[Any] | None = []
    while received == []:
        received = link.receive()
    if received:
        Keeper(link, received[0], lock, output_reader, for_worker).run()


class Keeper:
    def __init__(
        self, link: Link, launch: messages.Launch, lock: int, output: int, for_worker: tuple[int, ...]
    ) -> None:
        self._link, self._launch, self._output = link, launch, output
        self._grace = launch.grace
        self._kill_at: float | None = None
        self._stopping = self._worker_exited = self._listening = self._orphaned = False
        self._signalled: set[int] = set()

        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._leash, workers_leash = socket.socketpair()
        self._dumps, dump_writer = os.pipe()
        keepers_own = (lock, output, link.fileno(), self._leash.fileno(), self._dumps)
        self._worker = forking.start(
            process.serve_worker, launch, os.getpid(), workers_leash, dump_writer, keepers_own, *for_worker
        )
        workers_leash.close()
        for descriptor in (dump_writer, *for_worker):
            os.close(descriptor)
        self._stacks = stacks.Collector(self._worker, self._dumps, self._leash)
        link.send(messages.Forked(os.getpid(), self._worker))
        process.set_title("mop-keeper", launch)

        self._wakeups, wakeup_writer = os.pipe()
        os.set_blocking(wakeup_writer, False)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, signals.do_nothing)
        self._readers: dict[int, Callable[[], None]] = {
            link.fileno(): self._read_link,
            self._leash.fileno(): self._read_leash,
            self._dumps: self._read_dumps,
            self._wakeups: lambda: self._discard(self._wakeups),
        }

    def run(self) -> None:
        while self._reap():
            timeout = None
            if self._kill_at is not None:
                timeout = self._kill_at - time.monotonic()
                if timeout <= 0:
                    signals.send(linux.descendants(os.getpid()), signal.SIGKILL)
                    timeout = _KILL_AGAIN_AFTER
            for descriptor in select.select(list(self._readers), [], [], timeout)[0]:
                self._readers[descriptor]()
        self._link.send(messages.Cleared())
        with contextlib.suppress(OSError):
            os.unlink(lane_path(self._launch.state_dir, self._launch.incarnation))

    def _reap(self) -> bool:
        ended, any_left = signals.reap()
        self._signalled.difference_update(ended)
        if not self._worker_exited and self._worker in ended:
            self._worker_exited = True
            self._link.send(messages.Exited(ended[self._worker], self._stacks.of_crash()))
            if any_left:
                self._signal_descendants(list(linux.descendants(os.getpid())))
        elif self._worker_exited and ended and any_left:
            self._signal_descendants(linux.children(os.getpid()))
        return any_left

    def _read_link(self) -> None:
        received = self._link.receive()
        if received is None:
            self._stop_alone()
        for item in received or ():
            match item:
                case messages.SetGrace(seconds):
                    self._grace = seconds
                case messages.Terminate(at_once):
                    self._terminate(at_once)
                case messages.KillAll():
                    self._kill_at = 0.0
                case messages.DumpStacks():
                    text = self._stacks.capture() if self._listening and not self._worker_exited else ""
                    self._link.send(messages.Stacks(text))

    def _read_leash(self) -> None:
        notes = leash.read(self._leash)
        if not notes:
            del self._readers[self._leash.fileno()]
        if leash.LISTENING in notes:
            self._listening = True
            self._link.send(messages.Listening())
            self._call_stop()
        if not self._stopping and (signal.SIGTERM in notes or signal.SIGINT in notes):
            leash.write(self._leash, leash.STOPPING)
            self._link.send(messages.Signalled())
        if leash.FINISHED in notes:
            self._signal_descendants(list(linux.descendants(os.getpid())))

    def _read_dumps(self) -> None:
        if not self._stacks.read():
            del self._readers[self._dumps]

    def _discard(self, descriptor: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(descriptor, 65536)

    def _stop_alone(self) -> None:
        del self._readers[self._link.fileno()]
        # With no reader, a `print` in `stop` would block.
        self._readers[self._output] = lambda: self._discard(self._output)
        self._terminate(at_once=False)
        self._orphaned = True
        self._call_stop()
        if self._kill_at is None:
            self._kill_at = time.monotonic() + self._grace

    def _call_stop(self) -> None:
        """Make the parent's last call for it."""
        if self._orphaned and self._listening and not self._worker_exited:
            with contextlib.suppress(OSError):
                folder = linux.short_path(linux.open_folder(self._launch.state_dir))
                self._lane = Requester(lane_path(folder, self._launch.incarnation))
                self._lane.send(calls.Stop())

    def _terminate(self, at_once: bool) -> None:
        if self._stopping or self._worker_exited:
            return
        self._stopping = True
        # Listed first, so that whatever `stop` itself starts is left to finish.
        others = [pid for pid in linux.descendants(os.getpid()) if pid != self._worker]
        leash.write(self._leash, leash.STOPPING)
        signals.send([self._worker], signal.SIGKILL if at_once else signal.SIGTERM, signal.SIGCONT)
        self._signal_descendants([pid for pid in others if not self._is_pool_process(pid)])

    def _is_pool_process(self, pid: int) -> bool:
        """A pool that loses a process hangs the call that uses it, so these are signalled after `stop`."""
        line = linux.command_line(pid)
        return line == linux.command_line(self._worker) or any(mark in line for mark in _POOL_MARKS)

    def _signal_descendants(self, pids: list[int]) -> None:
        fresh = set(pids) - self._signalled - {self._worker}
        self._signalled |= fresh
        signals.send(fresh, self._launch.descendants_signal, signal.SIGCONT)

"""The keeper: the parent of one worker, and the adopter of all that the worker orphans.

It runs no user code, so it can always signal, and it ends only when every descendant has gone. If MOP's
parent dies, it carries out the stop by itself. A template has a keeper too, which answers for its descendants
only until it begins to fork other keepers.
"""

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ipc import calls
from ipc import link as messages
from ipc.channels import Requester, lane_path
from ipc.link import Link
from worker_runtime.process import preloading, startup
from worker_runtime.spawn.memory_watch import MemoryWatch
from worker_runtime.stacks import collector
from worker_runtime.system import keeper_notes, linux, signals, unpatched
from worker_runtime.units import SHARE_BEFORE_DESCENDANTS

if TYPE_CHECKING:
    from worker_runtime.spawn.looks import Looks

_KILL_AGAIN_AFTER = 0.05  # a process may fork between being listed and being killed

Serve = Callable[..., None]


def main(
    serve_template: Serve, lock: int, output_reader: int, output_writer: int, link_fd: int, *for_worker: int
) -> None:
    with contextlib.suppress(PermissionError):  # under `spawn` it leads a session already
        os.setsid()
    linux.outlive_parent()
    linux.adopt_orphans()
    os.dup2(output_writer, 1)
    os.dup2(output_writer, 2)
    os.close(output_writer)
    link = Link(unpatched.socket(fileno=link_fd))
    received: list[Any] | None = []
    while received == []:
        received = link.receive()
    if received:
        serve = serve_template if received[0].is_template else startup.serve_worker
        Keeper(serve, link, received[0], lock, output_reader, for_worker).run()


def _fork(serve: Serve, *arguments: object) -> int:
    if pid := os.fork():
        return pid
    try:
        vars(threading.main_thread())["_native_id"] = os.getpid()  # older Pythons leave the fork server's
        serve(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class Keeper:
    def __init__(
        self,
        serve: Serve,
        link: Link,
        launch: messages.Launch,
        lock: int,
        output: int,
        for_worker: tuple[int, ...],
    ) -> None:
        # By descriptor, since the folder moves with a link to a release.
        launch = launch._replace(state_dir=linux.short_path(linux.open_folder(launch.state_dir)))
        self._link, self._launch, self._output = link, launch, output
        self._grace = launch.grace
        self._signal_at: float | None = None
        self._kill_at: float | None = None
        self._stopping = self._worker_exited = self._listening = self._orphaned = self._forks_keepers = False
        self._memory: MemoryWatch | None = None
        if launch.memory_limit:
            self._limit_memory(launch.memory_limit)
        self._program_stays = False
        """A stop signals such a program at once. One that is a cycle gets its time to end first."""
        self._signalled: set[int] = set()
        self._looks: Looks | None = None
        self._onlookers: set[int] = set()

        unpatched.signal(signal.SIGCHLD, signals.DEFAULT)
        self._notes, workers_end = (unpatched.socket(fileno=end.detach()) for end in unpatched.socketpair())
        self._board = keeper_notes.make_board()
        self._dumps, dump_writer = os.pipe()
        keepers_own = [output, link.fileno(), self._notes.fileno(), self._dumps]
        if not launch.is_template:  # which hands it to the keepers that it forks
            keepers_own.append(lock)
        ends = workers_end, self._board, dump_writer, keepers_own, *for_worker
        self._worker = _fork(serve, launch, os.getpid(), *ends)
        workers_end.close()
        for descriptor in (dump_writer, *for_worker):
            os.close(descriptor)
        self._stacks = collector.Collector(self._worker, self._dumps, self._notes)
        link.send(messages.Forked(os.getpid(), self._worker, preloading.size))
        startup.set_title("mop-keeper", launch)

        self._wakeups, wakeup_writer = os.pipe()
        os.set_blocking(wakeup_writer, False)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        unpatched.signal(signal.SIGCHLD, signals.do_nothing)
        self._readers: dict[int, Callable[[], None]] = {
            link.fileno(): self._read_link,
            self._notes.fileno(): self._read_notes,
            self._dumps: self._read_dumps,
            self._wakeups: lambda: self._discard(self._wakeups),
        }

    def run(self) -> None:
        while self._reap():
            for descriptor in unpatched.select(list(self._readers), [], [], self._meet_deadlines())[0]:
                self._readers[descriptor]()
        self._link.send(messages.Cleared())
        with contextlib.suppress(OSError):
            os.unlink(lane_path(self._launch.state_dir, self._launch.incarnation))

    def _meet_deadlines(self) -> float | None:
        """Returns the time to the next."""
        if (
            self._memory
            and self._memory.due <= time.monotonic()
            and (size := self._memory.excess(self._onlookers))
        ):
            self._kill_for_memory(size, self._memory.limit)
        to_the_stop = self._meet_deadlines_of_the_stop()
        if self._memory is None and self._looks is None:
            return to_the_stop
        waits = [
            to_the_stop,
            max(0.0, self._memory.due - time.monotonic()) if self._memory else None,
            self._looks.advance() if self._looks else None,
        ]
        return min((wait for wait in waits if wait is not None), default=None)

    def _limit_memory(self, size: int | None) -> None:
        self._memory = MemoryWatch(size, preloading.size) if size else None

    def _kill_for_memory(self, size: int, limit: int) -> None:
        signals.send((pid for pid in self._descendants() if self._could_grow(pid)), signal.SIGSTOP)
        stacks = self._stacks.capture_before_a_kill() if self._has_stacks else ""
        self._link.send(messages.OverMemoryLimit(size, limit, stacks))
        self._memory, self._kill_at = None, time.monotonic()

    def _could_grow(self, pid: int) -> bool:
        """While the worker writes its stacks."""
        return pid != self._worker and not signals.is_resource_tracker(pid)

    def _meet_deadlines_of_the_stop(self) -> float | None:
        now = time.monotonic()
        if self._signal_at is not None and self._signal_at <= now:
            self._signal_at = None
            self._signal_descendants(0)
        if self._kill_at is None:
            return None
        if now < self._kill_at:
            return (self._signal_at or self._kill_at) - now
        if not self._worker_exited:  # first, or it could return the result of a program that was killed
            signals.send([self._worker], signal.SIGKILL)
        signals.kill(self._descendants(), since=self._kill_at)
        return _KILL_AGAIN_AFTER

    def _reap(self) -> bool:
        ended, any_left = signals.reap()
        self._signalled.difference_update(ended)
        if self._looks:
            self._looks.reaped(ended)
        if not self._worker_exited and self._worker in ended:
            self._worker_exited = True
            if self._looks:
                self._looks.wind_up()
            self._link.send(messages.Exited(ended[self._worker], self._stacks.of_crash()))
            if any_left:
                self._signal(self._descendants())
        elif self._worker_exited and ended and any_left:
            self._signal(linux.children(os.getpid()))
        return any_left

    def _read_link(self) -> None:
        received = self._link.receive()
        if received is None:
            self._stop_alone()
        for item in received or ():
            match item:
                case messages.SetGrace(seconds):
                    self._grace = seconds
                case messages.SetMemoryLimit(size):
                    self._limit_memory(size)
                case messages.Terminate(at_once):
                    self._terminate(at_once)
                case messages.SignalDescendants(instant):
                    self._signal_descendants(instant)
                case messages.SignalTop(number, to_program):
                    top = self._board[keeper_notes.PROGRAM] if to_program else self._worker
                    signals.send((pid for pid in self._descendants() if pid == top), number)
                case messages.KillAll():
                    self._kill_at = time.monotonic()
                case messages.DumpStacks():
                    text = self._stacks.capture_before_a_stop() if self._has_stacks else ""
                    self._link.send(messages.Stacks(text))
                case messages.Look():
                    self._look(item)
                case messages.CallOffLook(number) if self._looks:
                    self._looks.call_off(number)

    @property
    def _has_stacks(self) -> bool:
        return self._listening and not self._worker_exited

    def _look(self, look: messages.Look) -> None:
        with contextlib.suppress(ImportError):  # MOP's own files may have gone with an old release
            from worker_runtime.spawn.looks import Looks

            self._looks = self._looks or Looks(self._worker, self._stacks, self._link.send, self._onlookers)
        if self._looks and self._has_stacks:
            program = self._board[keeper_notes.PROGRAM]
            self._looks.begin(look, program if program in self._descendants() else 0)
        else:
            self._link.send(messages.Seen(look.number, b""))

    def _read_notes(self) -> None:
        notes = keeper_notes.read(self._notes)
        if not notes:
            del self._readers[self._notes.fileno()]
        if keeper_notes.LISTENING in notes:
            self._listening = True
            self._link.send(messages.Listening())
            self._call_stop()
        if keeper_notes.RUNS_PROGRAM in notes:
            self._program_stays = True
            self._link.send(messages.RunsProgram(self._board[keeper_notes.PROGRAM]))
            self._stop_program()
        if not self._stopping and any(number in notes for number in signals.STOP):
            keeper_notes.write(self._notes, keeper_notes.STOPPING)
            self._link.send(messages.Signalled())
        if keeper_notes.FORKING in notes:
            self._forks_keepers, self._listening = True, False
            linux.adopt_no_more_orphans()  # the keepers of a template that dies go to the parent
            keeper_notes.write(self._notes, keeper_notes.FORKING)
        if keeper_notes.FINISHED in notes:
            self._signal(self._descendants())
            self._board[keeper_notes.FINISH_HEARD] = True

    def _read_dumps(self) -> None:
        if not self._stacks.read():
            del self._readers[self._dumps]

    def _discard(self, descriptor: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(descriptor, 65536)

    def _stop_alone(self) -> None:
        del self._readers[self._link.fileno()]
        if self._launch.is_template:  # it has no `stop` to call
            self._kill_at = time.monotonic()
            return
        # With no reader, a `print` in `stop` would block.
        self._readers[self._output] = lambda: self._discard(self._output)
        self._terminate(at_once=False)
        self._orphaned = True
        self._call_stop()
        if self._kill_at is None:
            self._signal_at = time.monotonic() + self._grace * SHARE_BEFORE_DESCENDANTS
            self._kill_at = time.monotonic() + self._grace

    def _call_stop(self) -> None:
        """Make the parent's last call for it."""
        if self._orphaned and self._listening and not self._worker_exited:
            with contextlib.suppress(OSError):
                self._lane = Requester(lane_path(self._launch.state_dir, self._launch.incarnation))
                self._lane.send(calls.Stop())

    def _terminate(self, at_once: bool) -> None:
        if self._stopping or self._worker_exited:
            return
        self._stopping = True
        keeper_notes.write(self._notes, keeper_notes.STOPPING)
        signals.send([self._worker], signal.SIGKILL if at_once else signal.SIGTERM, signal.SIGCONT)
        self._stop_program()

    def _stop_program(self) -> None:
        if self._stopping and self._program_stays:
            self._signal(pid for pid in self._descendants() if pid == self._board[keeper_notes.PROGRAM])

    def _descendants(self) -> list[int]:
        if self._forks_keepers:
            return linux.children(os.getpid())
        return list(linux.descendants(os.getpid(), self._onlookers))

    def _signal_descendants(self, started_after: float) -> None:
        self._board[keeper_notes.ALL_SIGNALLED] |= not started_after
        self._signal(pid for pid in self._descendants() if linux.started_after(pid, started_after))

    def _signal(self, pids: Iterable[int]) -> None:
        """Each gets one signal only, since many programs take a second as an order to quit at once."""
        program = self._board[keeper_notes.PROGRAM]
        for pid in pids:
            if pid != self._worker and pid not in self._signalled and pid not in self._onlookers:
                self._signalled.add(pid)
                number = self._launch.program_signal if pid == program else signal.SIGTERM
                if linux.would_feel(pid, number):
                    self._board[keeper_notes.INTERRUPTED] = True
                signals.send([pid], number, signal.SIGCONT)

"""Reaps the parent's children, and clears up after a keeper that was killed."""

import os
import signal
import time
from collections.abc import Callable, Container

from mop.loop.loop import Loop
from mop.processes.fork_server import TIME_TO_FINALIZE
from mop.processes.launcher import Launcher
from worker_runtime.system import linux, signals

_LOOK_AGAIN_AFTER = 0.02
_PATIENCE_AT_EXIT = 5.0


class Children:
    def __init__(self, loop: Loop, launcher: Launcher, on_server_exit: Callable[[int], None]) -> None:
        self._launcher, self._on_server_exit = launcher, on_server_exit
        self.keepers: set[int] = set()
        self.on_reaped: list[Callable[[dict[int, int]], None]] = []
        """Each gets the statuses, by pid."""
        # A shell that ran `exec mop` may have left us children; they and their kind are not ours to kill.
        self._inherited_session = os.getsid(0)
        self._inherited = set(linux.children(os.getpid())) - launcher.server_pids
        self._waiting: list[tuple[int, Callable[[], None]]] = []
        self._killing_since = 0.0
        self._timer = loop.timer(self._kill_strays)
        linux.adopt_orphans()

    def reap(self) -> bool:
        """Returns whether any child lives on."""
        ended, any_left = signals.reap()
        self._inherited.difference_update(ended)
        for listener in self.on_reaped:
            listener(ended)
        for pid, status in ended.items():
            if self._launcher.child_ended(pid):
                self._on_server_exit(status)
        return any_left

    def clear_after(self, keeper: int, done: Callable[[], None]) -> None:
        """What a dead keeper held has come to the parent. Kill it, then call `done`."""
        self._waiting.append((keeper, done))
        self._killing_since = time.monotonic()
        self._timer.after(0)

    def finish(self) -> None:
        """Leave no process behind, not even a zombie."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        self._launcher.end_servers()
        deadline = time.monotonic() + TIME_TO_FINALIZE
        while self.reap() and self._launcher.has_servers and time.monotonic() < deadline:
            self._launcher.output.catch_up()
            signal.sigtimedwait([signal.SIGCHLD], 0.002)
        self._launcher.output.finish()
        self._killing_since = time.monotonic()
        deadline = self._killing_since + _PATIENCE_AT_EXIT
        while signals.reap()[1] and time.monotonic() < deadline:
            ours = self._own_children()
            if not ours:
                return
            self._kill_trees(ours)
            signal.sigtimedwait([signal.SIGCHLD], 0.002)

    def _kill_strays(self) -> None:
        # A process closes its descriptors before it hands over its children.
        handed_over = not any(linux.children(keeper) for keeper, _ in self._waiting)
        self.reap()
        known = self.keepers | self._launcher.server_pids
        strays = [pid for pid in self._own_children() if pid not in known]
        self._kill_trees(strays, sparing=self.keepers)  # a dying template's replicas run on
        if strays or not handed_over:
            self._timer.after(_LOOK_AGAIN_AFTER)
            return
        waiting, self._waiting = self._waiting, []
        for _, done in waiting:
            done()

    def _own_children(self) -> list[int]:
        children = set(linux.children(os.getpid())) - self._inherited
        return [pid for pid in children if os.getsid(pid) not in (self._inherited_session, 0)]

    def _kill_trees(self, roots: list[int], sparing: Container[int] = ()) -> None:
        trees = [pid for root in roots for pid in (root, *linux.descendants(root, sparing))]
        signals.kill(trees, self._killing_since)

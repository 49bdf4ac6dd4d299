"""The parent's one loop: descriptors, signals, calls from other threads, and the nearest deadline."""

import contextlib
import heapq
import itertools
import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from ipc.watch import Watch
from mop.loop.pauses import Pauses
from worker_runtime.system import linux

Callback = Callable[[], object]

_STALE_AFTER, _HELD_UP_AFTER, _TIME_TO_CATCH_UP = 0.01, 0.1, 0.05
_LONGEST_SLEEP = 86400.0
_MOST_EVENTS, _FEW_TIMERS = 32, 32


class Timer:
    """One deadline that can be moved. Moving it later costs nothing until the earlier time comes."""

    def __init__(self, loop: "Loop", callback: Callback) -> None:
        self._loop, self._callback = loop, callback
        self.due: float | None = None
        self._queued: float | None = None

    def set(self, due: float | None) -> None:
        self.due = due
        if due is not None and (self._queued is None or due < self._queued):
            self._queued = due
            self._loop.queue_timer(due, self)

    def after(self, seconds: float) -> None:
        self.set(self._loop.now + seconds)

    def is_queued_at(self, time: float) -> bool:
        return self._queued == time

    def expire(self, now: float) -> None:
        self._queued = None
        if self.due is not None and self.due <= now:
            self.due = None
            self._callback()
        else:
            self.set(self.due)

    def worth_keeping(self, time: float) -> bool:
        if self._queued == time and self.due is None:
            self._queued = None
        return self._queued == time


class Loop:
    """`now` is monotonic, and stands still while this process is paused."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.report = on_error
        self._poller = linux.Poller()
        self._look = Watch(partial(self._poller.poll, 0, _MOST_EVENTS)).look
        self.expects_more = False
        """Set in a turn after which the next message may come within microseconds."""
        self._forgotten: set[int] = set()
        self._watched: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._tidy_at = _FEW_TIMERS
        self._order = itertools.count()
        self._soon: deque[Callback] = deque()
        self._wakeups, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self.watch(self._wakeups, lambda: os.read(self._wakeups, 4096))
        self.now = self._woke_at = time.monotonic()
        self._is_asleep = False
        self._pauses = Pauses(lambda: self._is_asleep * (time.monotonic() - self._woke_at))
        self._catching_up_until = 0.0
        """After a hold-up, timers wait for the answers that it kept back."""

    def watch(self, descriptor: int, callback: Callback, *, read: bool = True, write: bool = False) -> None:
        change = self._poller.modify if descriptor in self._watched else self._poller.register
        change(descriptor, read * select.POLLIN | write * select.POLLOUT)
        self._watched[descriptor] = callback

    def forget(self, descriptor: int) -> None:
        if self._watched.pop(descriptor, None):
            self._poller.unregister(descriptor)
            self._forgotten.add(descriptor)

    def soon(self, callback: Callback) -> None:
        self._soon.append(callback)

    def soon_from_thread(self, *callbacks: Callback) -> None:
        self._soon.extend(callbacks)
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def timer(self, callback: Callback) -> Timer:
        return Timer(self, callback)

    def queue_timer(self, due: float, timer: Timer) -> None:
        if len(self._timers) > self._tidy_at:  # cancelled timers would keep their owners until their time
            self._timers = [entry for entry in self._timers if entry[2].worth_keeping(entry[0])]
            heapq.heapify(self._timers)
            self._tidy_at = _FEW_TIMERS + 2 * len(self._timers)
        heapq.heappush(self._timers, (due, next(self._order), timer))

    def on_signals(self, callbacks: dict[int, Callback]) -> None:
        def note(number: int, frame: object) -> None:
            self.soon_from_thread(callbacks[number])

        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in callbacks:
            signal.signal(number, note)
        signal.signal(signal.SIGCONT, lambda number, frame: setattr(self._pauses, "continued", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, callbacks)

    def call(self, callback: Callback) -> None:
        try:
            callback()
        except Exception as error:
            self.report(error)

    def run(self, settle: Callable[[], bool]) -> None:
        """`settle` runs before each sleep, and ends the loop by returning False."""
        while True:
            try:
                if not settle():
                    return
            except Exception as error:
                self.report(error)
            try:
                self._turn()
            except Exception as error:  # whatever the turn did not get to is still ready in the next
                self.report(error)

    def _turn(self) -> None:
        soon, forgotten, monotonic = self._soon, self._forgotten, time.monotonic
        if monotonic() - self._woke_at > _STALE_AFTER:
            self._tick()
        due = self._timers[0][0] if self._timers else self.now + _LONGEST_SLEEP
        timeout = (self._catching_up_until or due) - self.now
        timeout = 0.0 if soon or timeout < 0 else timeout if timeout < _LONGEST_SLEEP else _LONGEST_SLEEP
        if not (ready := self._look() if self.expects_more and timeout else None):
            self._is_asleep = True
            ready = self._poller.poll(timeout, _MOST_EVENTS)
        self._is_asleep = self.expects_more = False
        self._tick(timeout)
        # Timers go by the time of the poll, so that none judges a worker whose answer is waiting unread.
        polled_at = self.now
        if due <= polled_at and len(ready) == _MOST_EVENTS:
            ready = self._poller.poll(0, len(self._watched))
        caught_up = self._catching_up_until <= polled_at
        forgotten.clear()
        if soon:
            for _ in range(len(soon)):
                soon.popleft()()
                if monotonic() - self._woke_at > _STALE_AFTER:  # or the next deadline would be set too early
                    self._tick()
        for descriptor, _ in ready:
            if descriptor not in forgotten:  # an earlier callback may have closed it, and opened another
                try:
                    self._watched[descriptor]()
                except Exception as error:  # it may stay ready, and must not starve the rest
                    self.report(error)
                if monotonic() - self._woke_at > _STALE_AFTER:
                    self._tick()
        if caught_up:
            if self._catching_up_until <= polled_at:
                self._catching_up_until = 0.0
            while self._timers and self._timers[0][0] <= polled_at:
                due, _, timer = heapq.heappop(self._timers)
                if timer.is_queued_at(due):
                    timer.expire(polled_at)
                    if monotonic() - self._woke_at > _STALE_AFTER:
                        self._tick()

    def _tick(self, sleep: float = 0.0) -> None:
        since, self._woke_at = self._woke_at, time.monotonic()
        elapsed = self._woke_at - since
        if elapsed < _HELD_UP_AFTER:
            self.now += elapsed
            return
        self.now += max(0.0, elapsed - self._pauses.seconds_between(since, self._woke_at, sleep))
        if elapsed > sleep + _HELD_UP_AFTER and not self._catching_up_until:
            self._catching_up_until = self.now + _TIME_TO_CATCH_UP

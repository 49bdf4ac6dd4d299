"""Lets pika run on the parent's own loop. Its sockets never block, and it resolves names on a thread."""

import contextlib
import os
import socket
from collections.abc import Callable
from functools import partial

from mop.loop.loop import Loop, Timer

_GATHER_FOR = 0.008


class PikaLoop:
    READ, WRITE, ERROR = 1, 4, 8

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._handlers: dict[int, Callable[[int, int], None]] = {}
        self._events: dict[int, int] = {}
        self._paused = False
        self.busy = False
        """More frames are about to follow."""
        self._requests = 0
        self._gathered: Callable[[], None] = lambda: None
        self._gathering = loop.timer(lambda: self._gathered())

    def add_handler(self, descriptor: int, handler: Callable[[int, int], None], events: int) -> None:
        self._handlers[descriptor] = handler
        self.update_handler(descriptor, events)

    def update_handler(self, descriptor: int, events: int) -> None:
        handler, self._events[descriptor] = self._handlers[descriptor], events
        read, write = bool(events & self.READ) and not self._paused, bool(events & self.WRITE)
        self._gathering.set(None)
        if read and write and self.busy and not self._requests:
            # One write of many frames is far cheaper, for the broker too.
            self._gathered = partial(self._watch, descriptor, handler, read, write)
            self._gathering.after(_GATHER_FOR)
        else:
            self._watch(descriptor, handler, read, write)

    def note_requests(self, count: int) -> None:
        """Or with a negative count, their answers. One waits for another, so they are not gathered."""
        self._requests += count
        if self._requests and self._gathering.due is not None:
            self._gathering.set(None)
            self._gathered()

    def pause_reading(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            for descriptor, events in self._events.items():
                self.update_handler(descriptor, events)

    def _watch(self, descriptor: int, handler: Callable[[int, int], None], read: bool, write: bool) -> None:
        # With neither, only an error wakes it, and pika learns of that by reading.
        events = read * self.READ | write * self.WRITE or self.READ
        self._loop.watch(descriptor, partial(handler, descriptor, events), read=read, write=write)

    def remove_handler(self, descriptor: int) -> None:
        self._gathering.set(None)
        del self._handlers[descriptor], self._events[descriptor]
        self._loop.forget(descriptor)

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        timer = self._loop.timer(callback)
        timer.after(delay)
        return timer

    def remove_timeout(self, timer: Timer) -> None:
        timer.set(None)

    def add_callback(self, callback: Callable[[], None]) -> None:
        self._loop.soon_from_thread(callback)

    def hang_up(self) -> None:
        """pika's own close waits for an answer, which a dead or blocked broker never gives."""
        for descriptor in self._handlers:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                connection.shutdown(socket.SHUT_RDWR)

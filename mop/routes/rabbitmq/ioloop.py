"""Lets pika run on the parent's own loop. Its sockets never block, and it resolves names on a thread."""

import contextlib
import os
import socket
from collections.abc import Callable

from mop.loop import Loop, Timer


class PikaLoop:
    READ, WRITE, ERROR = 1, 4, 8

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._handlers: dict[int, Callable[[int, int], None]] = {}

    def add_handler(self, descriptor: int, handler: Callable[[int, int], None], events: int) -> None:
        self._handlers[descriptor] = handler
        self.update_handler(descriptor, events)

    def update_handler(self, descriptor: int, events: int) -> None:
        handler = self._handlers[descriptor]
        read, write = bool(events & self.READ), bool(events & self.WRITE)
        self._loop.watch(
            descriptor, lambda: handler(descriptor, events & ~self.ERROR), read=read, write=write
        )

    def remove_handler(self, descriptor: int) -> None:
        del self._handlers[descriptor]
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

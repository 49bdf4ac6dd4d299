"""The parent's end of a request and reply lane."""

from collections.abc import Callable
from typing import Any

from ipc.channels import Requester
from ipc.wire import Message
from mop.loop import Loop

OnReply = Callable[[Any], None]


class Lane:
    def __init__(self, loop: Loop, path: str) -> None:
        self._loop, self._channel = loop, Requester(path)
        self._on_reply: OnReply | None = None
        self._open = True
        loop.watch(self._channel.fileno(), self.collect)

    def ask(self, request: Message, on_reply: OnReply) -> None:
        self._on_reply = on_reply
        self._channel.send(request)
        if self._channel.readable():
            self._loop.soon(self.collect)

    def collect(self) -> None:
        if self._open and self._channel.readable():
            on_reply, self._on_reply = self._on_reply, None
            reply = self._channel.receive()
            assert on_reply is not None
            on_reply(reply)

    def close(self) -> None:
        self._open = False
        self._loop.forget(self._channel.fileno())
        self._channel.close()

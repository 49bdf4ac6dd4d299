"""The service lane: takes requests, checks their shape, and hands each to its handler."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from ipc.channels import Server
from ipc.wire import pack_plain, unpack_plain
from mop.loop import Loop
from worker_runtime.errors import Error, Refused

_Request = TypeVar("_Request")
_MOST_PER_TURN = 64  # then heartbeats get theirs

LATER = object()
"""Returned by a handler that will answer through its Caller."""


class Caller:
    """`incarnation` is set when the request comes from inside the call that this process is serving."""

    __slots__ = ("_address", "_id", "_server", "answered", "incarnation")

    def __init__(
        self, server: "ServiceServer", address: bytes, id: int | None, incarnation: int | None
    ) -> None:
        self._server, self._address, self._id, self.incarnation = server, address, id, incarnation
        self.answered = False

    def answer(self, result: object = None) -> None:
        self._reply(None, result)

    def refuse(self, error: Error) -> None:
        self._reply(type(error).__name__, error.wire_arguments())

    def _reply(self, error: str | None, result: object) -> None:
        self.answered = True
        self._server.send(self._address, pack_plain((self._id, error, result)))


class ServiceServer:
    def __init__(self, loop: Loop, path: str) -> None:
        self._loop, self._channel = loop, Server(path)
        self._handlers: dict[str, tuple[type, Callable[[Any, Caller], object]]] = {}
        self._serving = False
        loop.watch(self._channel.fileno(), self._serve)
        loop.soon(self._serve)

    def handle(self, kind: type[_Request], handler: Callable[[_Request, Caller], object]) -> None:
        self._handlers[kind.__name__] = kind, handler

    def send(self, address: bytes, data: bytes) -> None:
        self._channel.send(address, data)
        if not self._serving and self._channel.readable():
            self._loop.soon(self._serve)

    def close(self) -> None:
        self._loop.forget(self._channel.fileno())
        self._channel.close()

    def _serve(self) -> None:
        self._serving, more = True, True
        try:
            for _ in range(_MOST_PER_TURN):
                if not (more := self._channel.readable()):
                    break
                self._dispatch(*self._channel.receive())
        finally:
            self._serving = False
            if more:
                self._loop.soon(self._serve)

    def _dispatch(self, address: bytes, data: bytes) -> None:
        request_id = None
        try:
            request_id, incarnation, name, fields = msgspec.convert(unpack_plain(data), _ENVELOPE)
            kind, handler = self._handlers[name]
            request: Any = msgspec.convert(fields, kind, builtin_types=(bytes,))
        except (ValueError, TypeError, KeyError) as error:
            refusal = Refused(f"MOP cannot read this request ({type(error).__name__}: {str(error)[:200]})")
            Caller(self, address, request_id, None).refuse(refusal)
            return
        caller = Caller(self, address, request_id, incarnation)
        try:
            if (result := handler(request, caller)) is not LATER:
                caller.answer(result)
        except Error as error:
            caller.refuse(error)
        except Exception as error:
            caller.refuse(Error(f"MOP failed on this request: {type(error).__name__}; see its log"))
            raise


_ENVELOPE = tuple[int, int | None, str, list[Any]]

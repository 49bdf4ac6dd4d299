"""The service lane: takes requests, checks their shape, and hands each to its handler."""

import socket
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from ipc.stream import MAX_REQUEST_BYTES, Reader, Writer
from ipc.wire import plain_packer, unpack_plain
from mop.loop import Loop
from worker_runtime.errors import Error, Refused

MAX_UNREAD_BYTES = 256 * 1024 * 1024
_OUT_OF_DESCRIPTORS_PAUSE = 0.1

LATER = object()
"""Returned by a handler that will answer through its Caller."""

_Request = TypeVar("_Request")
_AS_THEY_ARE = (bytes,)
_pack = plain_packer()


class _Peer:
    def __init__(
        self, loop: Loop, connection: socket.socket, serve: Callable[["_Peer", bytes], None]
    ) -> None:
        self._loop, self._connection, self._serve = loop, connection, serve
        connection.setblocking(False)
        self._reader = Reader(connection, MAX_REQUEST_BYTES)
        self._writer = Writer(connection, self._on_backlog, self._close)
        self.gone = False
        self._on_backlog(False)

    def send(self, data: bytes) -> None:
        try:
            if self._writer.write(data) > MAX_UNREAD_BYTES:
                self._close()
        except OSError:  # which is also what a connection that is closed already gives
            self._close()

    def _on_backlog(self, waiting: bool) -> None:
        """A client that does not read its answers is not heard meanwhile."""
        callback = self._writer.flush if waiting else self._read
        self._loop.watch(self._connection.fileno(), callback, read=not waiting, write=waiting)

    def _read(self) -> None:
        try:
            requests = self._reader.read()
        except BlockingIOError:
            return
        except OSError:
            self._close()
            return
        for request in requests:
            self._serve(self, request)

    def _close(self) -> None:
        if not self.gone:
            self.gone = True
            self._loop.forget(self._connection.fileno())
            self._connection.close()
            self._writer.unsent.clear()


class Caller:
    """`incarnation` is set when the request holds up the call that this process is serving."""

    __slots__ = ("_answered", "_id", "_peer", "incarnation")

    def __init__(self, peer: _Peer, id: int | None, incarnation: int | None) -> None:
        self._peer, self._id, self.incarnation, self._answered = peer, id, incarnation, False

    @property
    def waiting(self) -> bool:
        return not (self._answered or self._peer.gone)

    def answer(self, result: object = None) -> None:
        self._answered = True
        self._peer.send(_pack((self._id, None, result)))

    def refuse(self, error: Error) -> None:
        self._answered = True
        self._peer.send(_pack((self._id, type(error).__name__, error.args)))


class ServiceServer:
    def __init__(self, loop: Loop, path: str) -> None:
        self._loop = loop
        self._handlers: dict[str, tuple[type, Callable[[Any, Caller], object]]] = {}
        self._listener = socket.create_server(path, family=socket.AF_UNIX, backlog=4096)
        self._listener.setblocking(False)
        self._listen()

    def handle(self, kind: type[_Request], handler: Callable[[_Request, Caller], object]) -> None:
        parts = [("id", int), ("incarnation", int | None), ("name", str), ("request", kind)]
        self._handlers[kind.__name__] = msgspec.defstruct("Envelope", parts, array_like=True), handler

    def close(self) -> None:
        self._loop.forget(self._listener.fileno())
        self._listener.close()

    def _listen(self) -> None:
        self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            _Peer(self._loop, self._listener.accept()[0], self._serve)
        except OSError:  # the listener stays readable, and must not spin the loop
            self._loop.forget(self._listener.fileno())
            self._loop.timer(self._listen).after(_OUT_OF_DESCRIPTORS_PAUSE)

    def _serve(self, peer: _Peer, data: bytes) -> None:
        parts = None
        try:
            parts = unpack_plain(data)
            shape, handler = self._handlers[parts[2]]
            envelope: Any = msgspec.convert(parts, shape, builtin_types=_AS_THEY_ARE)
        except (ValueError, TypeError, LookupError) as error:
            refusal = Refused(f"MOP cannot read this request ({type(error).__name__}: {str(error)[:200]})")
            Caller(peer, parts[0] if isinstance(parts, list) and parts else None, None).refuse(refusal)
            return
        caller = Caller(peer, envelope.id, envelope.incarnation)
        try:
            if (result := handler(envelope.request, caller)) is not LATER:
                caller.answer(result)
        except Error as error:
            caller.refuse(error)
        except Exception as error:
            caller.refuse(Error(f"MOP failed on this request: {type(error).__name__}; see its log"))
            self._loop.report(error)

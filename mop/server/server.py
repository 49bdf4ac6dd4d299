"""The service lane: takes requests, checks their shape, and hands each to its handler."""

import socket
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from ipc import requests
from ipc.stream import WEIGHT_OF_A_LARGE_VALUE
from ipc.wire import Laden, RenewedPacker
from mop.loop.loop import Loop
from mop.server.envelopes import Envelopes, Unreadable
from mop.server.peer import BYTES_FOR_ONE, REQUEST_OVERHEAD, Peer, Peers
from worker_runtime.errors import Error, Full, Refused

_OUT_OF_DESCRIPTORS_PAUSE = 0.1

LATER = object()
"""Returned by a handler that will answer through its Caller."""

_Request = TypeVar("_Request")
_pack = RenewedPacker(BYTES_FOR_ONE).pack
_REPEATABLE = {requests.Get, requests.Keys, requests.GetRun, requests.AwaitRun}
"""They change nothing, so an answer for which there is no room is dropped, and fetched again later."""
_PACED = {*get_args(requests.SpaceRequest), requests.Publish, requests.StartRuns, *_REPEATABLE}
"""They end soon, so a client that has many in progress can be made to wait. The others have limits."""


class Caller:
    """`incarnation` is set when the request holds up the call that this process is serving."""

    __slots__ = ("_answered", "_held", "_id", "incarnation", "is_repeat", "peer", "repeatable")

    def __init__(self, peer: Peer, id: int | None, incarnation: int | None) -> None:
        self.peer, self._id, self.incarnation = peer, id, incarnation
        self._answered = self.is_repeat = False
        self.repeatable: bytes | None = None
        self._held = 0
        peer.unanswered += 1

    @property
    def waiting(self) -> bool:
        return not (self._answered or self.peer.gone)

    def withdraw(self, peer: Peer, id: int) -> bool:
        """It waits no longer, if it is that request."""
        if is_it := self._id == id and self.peer is peer:
            self._answered = True
        return is_it

    def answer(self, result: object = None) -> None:
        if self.repeatable:
            size, peer = _size(result), self.peer
            peer.answer_size = max(size, peer.answer_size // 2)
            if not peer.has_room(size):
                self._answered = True
                self.let_go()
                peer.repeat_later(self.repeatable, size)
                return
        self._send(None, result)

    def refuse(self, error: Error) -> None:
        self._send(type(error).__name__, error.args)

    def hold(self, size: int) -> None:
        self._held = size
        self.peer.hold(size, bool(self.repeatable))

    def let_go(self) -> None:
        """It no longer counts toward its client's share. A handler calls this before a long wait."""
        held, is_repeat, self._held, self.is_repeat = self._held, self.is_repeat, 0, False
        if held:
            self.peer.hold(-held, -bool(self.repeatable))
        if is_repeat:
            self.peer.repeated()

    def _send(self, error: str | None, result: object) -> None:
        self._answered = True
        self.peer.send(_pack((self._id, error, result)))
        if self._held or self.is_repeat:
            self.let_go()


def _size(result: object) -> int:
    """Roughly, and without the cost of packing it."""
    if isinstance(result, tuple):  # a page of keys
        return sum(map(len, result[0])) + 1
    if isinstance(result, dict):
        result = result.get("payload")
    return len(result) + 1 if isinstance(result, bytes) else 1


class ServiceServer:
    def __init__(self, loop: Loop, path: str, before_serving: Callable[[int], None]) -> None:
        """`before_serving` gets the process whose call is making a request."""
        self._loop, self._before_serving = loop, before_serving
        self._handlers: dict[type, Callable[[Any, Caller], object]] = {}
        self._envelopes = Envelopes()
        self._listener = socket.create_server(path, family=socket.AF_UNIX, backlog=4096)
        self._listener.setblocking(False)
        self._peers = Peers(loop, self._serve)
        self._listen()

    def handle(self, kind: type[_Request], handler: Callable[[_Request, Caller], object]) -> None:
        self._envelopes.expect(kind)
        self._handlers[kind] = handler

    def close(self) -> None:
        self._loop.forget(self._listener.fileno())
        self._listener.close()
        for peer in list(self._peers.all):
            peer.push()

    def _listen(self) -> None:
        self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            Peer(self._peers, self._listener.accept()[0])
        except OSError:  # the listener stays readable, and must not spin the loop
            self._loop.forget(self._listener.fileno())
            self._loop.timer(self._listen).after(_OUT_OF_DESCRIPTORS_PAUSE)

    def _serve(self, peer: Peer, data: bytes, is_repeat: bool) -> None:
        try:
            id, incarnation, request = self._envelopes.read(data)
        except Unreadable as error:
            Caller(peer, error.id, None).refuse(Refused(str(error)))
            return
        caller, kind = Caller(peer, id, incarnation), type(request)
        if is_repeat:
            caller.is_repeat = True
        elif kind in _REPEATABLE:
            caller.repeatable = data
        weight = REQUEST_OVERHEAD
        try:
            if type(data) is Laden:
                weight += len(data.attached) * WEIGHT_OF_A_LARGE_VALUE
                if any(value.descriptor < 0 for value in data.attached):
                    raise Full("MOP has too many open files to take a large value; raise `ulimit -n`")
            if incarnation:
                self._before_serving(incarnation)
            if (result := self._handlers[kind](request, caller)) is not LATER:
                caller.answer(result)
            elif kind in _PACED and caller.waiting:
                caller.hold(len(data) + weight)
        except Error as error:
            caller.refuse(error)
        except Exception as error:
            caller.refuse(Error(f"MOP failed on this request: {type(error).__name__}; see its log"))
            self._loop.report(error)

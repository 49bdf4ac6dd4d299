"""The thread that serves the store's lane, which spares a call the trips between the loop and the database.

It does only what is small and goes well. The rest it declines, and the client then asks on the service lane.
"""

import select
import socket
import threading
from collections.abc import Container
from functools import partial

import msgspec

from ipc import requests
from ipc.store_lane import KINDS, MOST_BYTES, READS, STORE_SOCKET
from ipc.watch import Watch
from ipc.wire import RenewedPacker, pack_plain
from mop.loop.loop import Loop
from mop.services.kv.operations import apply
from mop.state.database import Database
from mop.state.entries import SmallValues
from worker_runtime.errors import Error
from worker_runtime.system import linux

_MOST_AT_ONCE, _NEXT_CALL_WITHIN = 64, 40e-6
_DECLINED = pack_plain(())
_DECODERS = [msgspec.msgpack.Decoder(kind).decode for kind in KINDS]


class StoreLane:
    """`queued` has the keys whose writes wait on the service lane, and must not be overtaken."""

    def __init__(self, loop: Loop, database: Database, queued: Container[str]) -> None:
        self._loop, self._database, self._queued = loop, database, queued
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"{database.folder.short_path}/{STORE_SOCKET}")
        self._listener.listen(4096)
        self._listener.setblocking(False)
        loop.watch(self._listener.fileno(), self._start)

    def _start(self) -> None:
        self._loop.forget(self._listener.fileno())
        try:
            threading.Thread(
                target=_Server(self._listener, self._database, self._queued).run,
                name="mop-store",
                daemon=True,
            ).start()
        except (OSError, RuntimeError):  # out of descriptors or threads
            self._listener.close()


class _Server:
    def __init__(self, listener: socket.socket, database: Database, queued: Container[str]) -> None:
        self._listener, self._database, self._queued = listener, database, queued
        self._poller = linux.Poller()
        self._poller.register(listener, select.POLLIN)
        self._lines: dict[int, socket.socket] = {}
        self._pack = RenewedPacker(2 * MOST_BYTES).pack
        self._tables = {it: SmallValues(database.connection, it) for it in (requests.STORE, requests.OFFSETS)}

    def run(self) -> None:
        poll, turn = self._poller.poll, self._database.turn
        look = Watch(partial(poll, 0, _MOST_AT_ONCE), longest=_NEXT_CALL_WITHIN).look
        while True:
            ready = look() or poll(-1, _MOST_AT_ONCE)
            with turn as has_waited:  # and then others may have come, or have given up
                self._serve(poll(0, _MOST_AT_ONCE) if has_waited else ready)

    def _serve(self, ready: list[tuple[int, int]]) -> None:
        """Reads come first, since they must see nothing that is not committed."""
        writes = []
        for descriptor, state in ready:
            if (line := self._lines.get(descriptor)) is None:
                self._accept()
            elif state != select.POLLIN:
                self._drop(line)
            else:
                try:
                    data = line.recv(MOST_BYTES)
                    request = _DECODERS[data[0]](data[1:])
                    if request.key in self._queued or request.space not in self._tables:
                        answer = _DECLINED
                    elif type(request) in READS:
                        answer = self._answer_to(request)
                    else:
                        writes.append((line, request))
                        continue
                except Exception:
                    answer = _DECLINED
                self._send(line, answer)
        if writes:
            self._write(writes)

    def _write(self, writes: list[tuple[socket.socket, requests.SpaceRequest]]) -> None:
        database, answers = self._database, [_DECLINED] * len(writes)
        if not (database.problem or database.room.is_tight):
            try:
                with database.connection as db:
                    if len(writes) > 1 or getattr(writes[0][1], "ttl", None):  # or one statement does it all
                        db.execute("BEGIN")
                    results = [self._answer_to(request) for _, request in writes]
                answers = results
            except Exception:  # the database's own thread finds the one at fault, and reports it
                pass
        for (line, _), answer in zip(writes, answers, strict=True):
            self._send(line, answer)
        database.note_growth()

    def _answer_to(self, request: requests.SpaceRequest) -> bytes:
        try:
            answer = self._pack((apply(self._tables[request.space], request),))
        except Error:  # raised before anything is changed
            return _DECLINED
        return answer if len(answer) <= MOST_BYTES else _DECLINED

    def _send(self, line: socket.socket, answer: bytes) -> None:
        try:
            line.send(answer)
        except OSError:  # it has gone, or does not read its answers
            self._drop(line)

    def _accept(self) -> None:
        try:
            line = self._listener.accept()[0]
            line.setblocking(False)
            self._poller.register(line, select.POLLIN | select.EPOLLRDHUP)
            self._lines[line.fileno()] = line
        except OSError:  # descriptors are short, so new clients must do with the service lane
            self._poller.unregister(self._listener)
            self._listener.close()

    def _drop(self, line: socket.socket) -> None:
        self._poller.unregister(line)
        del self._lines[line.fileno()]
        line.close()

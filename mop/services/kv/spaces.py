"""Sends each key-value request to the engine of its space, and shows the runtime's own records in status."""

import time
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from ipc import codec, requests
from ipc.jsonable import jsonable
from ipc.large import Large, Value
from ipc.states import BreakerState
from ipc.status import BreakerStatus, SavedState, ScriptStatus
from ipc.store_lane import READS
from mop.events.origin import Origin
from mop.loop.tasks import Task, outcome_of
from mop.replicas.supervisor import Supervisor
from mop.server.server import LATER, Caller, ServiceServer
from mop.services.kv.memory import MemoryTable
from mop.services.kv.operations import apply
from mop.services.kv.store_lane import StoreLane
from mop.services.shared_memory import SharedMemory
from mop.state.database import Database, Sql
from mop.state.entries import SqliteTable
from mop.state.large_values import LargeValues
from worker_runtime.errors import Error, Invalid, NotFound, Unavailable
from worker_runtime.values import decode

_IN_MEMORY = (requests.SHARED, requests.BREAKERS, requests.SCRIPTS, requests.SCRIPT_SOURCES)
_DURABLE = (requests.STORE, requests.OFFSETS, requests.STATES)
_RECORDS = {
    requests.STATES: tuple[Any, Any],
    requests.BREAKERS: tuple[int, float | None],
    requests.SCRIPTS: ScriptStatus,
}
_LARGEST_STATE_SHOWN = 4096

_Write = requests.Put | requests.CompareAndSet


class Spaces:
    def __init__(
        self,
        server: ServiceServer,
        database: Database,
        bus: Callable[[requests.SpaceRequest, Caller], object],
        supervisor: Supervisor,
        shared_memory: SharedMemory,
        large_values: LargeValues,
    ) -> None:
        self.shared_memory, self._large_values = shared_memory, large_values
        self._large_and_expiring: set[str] = set()
        self._database, self._bus, self._supervisor, self._secrets = (
            database,
            bus,
            supervisor,
            supervisor.journal.secrets,
        )
        self._in_memory = {name: MemoryTable(name) for name in _IN_MEMORY}
        self._states: dict[str, SavedState] = {}
        self._queued: dict[str, int] = {}
        """How many writes of each key are waiting for the database."""
        StoreLane(supervisor.loop, database, self._queued)
        database.submit(self._read_states, self._states.update, lambda error: None)
        for kind in typing.get_args(requests.SpaceRequest):
            server.handle(kind, self._serve)

    def saved_state(self, replica: Origin) -> SavedState | None:
        return self._states.get(str(replica))

    def breakers(self, worker: str) -> dict[str, BreakerStatus]:
        table, prefix = self._in_memory[requests.BREAKERS], f"{worker}/"
        return {key.removeprefix(prefix): _breaker(table.read(key) or b"") for key in table.names(prefix)}

    def workers_with_breakers(self) -> set[str]:
        return {key.partition("/")[0] for key in self._in_memory[requests.BREAKERS].names("")}

    def forget_scripts(self) -> None:
        self._in_memory |= {name: MemoryTable(name) for name in (requests.SCRIPTS, requests.SCRIPT_SOURCES)}

    def scripts(self) -> dict[str, ScriptStatus]:
        table = self._in_memory[requests.SCRIPTS]
        records = {name: decode(table.read(name) or b"") for name in sorted(table.names(""))}
        masked: dict[str, ScriptStatus] = self._secrets.mask_all(jsonable(records))
        return masked

    def free_expired(self) -> None:
        """Large values cannot wait, as small ones do, until their room is needed."""
        table = self._in_memory[requests.SHARED]
        self._large_and_expiring = {
            key for key in self._large_and_expiring if isinstance(table.read(key), Large)
        }

    def _serve(self, request: requests.SpaceRequest, caller: Caller) -> object:
        space = request[0]
        if type(request) is requests.Put or type(request) is requests.CompareAndSet:
            if isinstance(request.value, Large):
                return self._write_large(request, request.value, caller)
            if space in _RECORDS:
                _check_record(space, request.value)
        if table := self._in_memory.get(space):
            return apply(table, request)
        if request.space == requests.BUS:
            return self._bus(request, caller)
        if request.space not in _DURABLE:
            raise NotFound(f"there is no space named {request.space!r}")
        if type(request) in READS:
            answer = partial(self._large_values.resolve, done=caller.answer, failed=caller.refuse)
            self._database.submit(partial(_on_disk, request), answer, caller.refuse)
        else:
            self._write_on_disk(request, caller)
        return LATER

    def _write_on_disk(self, request: requests.SpaceRequest, caller: Caller) -> None:
        space, key, queued = request.space, request.key, self._queued

        def end() -> None:
            queued[key] -= 1
            if not queued[key]:
                del queued[key]

        def done(result: object) -> None:
            end()
            caller.answer(result)
            if space == requests.STATES and isinstance(request, requests.Put):
                self._states[key] = self._shown(request.value)

        def failed(error: Error) -> None:
            end()
            caller.refuse(error)

        if isinstance(request, _Write):
            # Offsets and saved states are overwritten, and record the progress of work that is done.
            accepted = space != requests.STORE or self._supervisor.is_in_a_step(caller.incarnation)
            self._database.make_room(len(request.key) * 2 + len(request.value), accepted=accepted)
        elif isinstance(request, requests.Increment):
            self._database.make_room(len(request.key) * 2, accepted=True)
        queued[key] = queued.get(key, 0) + 1
        self._database.submit(partial(_on_disk, request), done, failed)

    def _write_large(self, request: _Write, value: Large, caller: Caller) -> object:
        if request.space == requests.STORE:
            if isinstance(getattr(request, "expected", None), Large):  # before it is written in vain
                raise Unavailable(requests.TOO_LARGE_TO_DECODE)
            storing = self._store_large(request, value, self._supervisor.is_in_a_step(caller.incarnation))
            Task(self._supervisor.loop, storing).then(caller.answer, caller.refuse)
            return LATER
        if request.space != requests.SHARED:
            raise Invalid(f"a value in {request.space} may take 8 MiB at most")
        self.free_expired()
        table = self._in_memory[requests.SHARED]
        going = table.read(request.key), getattr(request, "expected", None)
        self.shared_memory.admit(len(value), frees=sum(len(one) for one in going if isinstance(one, Large)))
        if request.ttl:
            self._large_and_expiring.add(request.key)
        return apply(table, request)

    async def _store_large(self, request: _Write, value: Large, accepted: bool) -> object:
        pin = await self._large_values.write(value, accepted=accepted)
        return await outcome_of(
            self._database.submit, partial(_on_disk, request._replace(value=pin.reference))
        )

    def _read_states(self, db: Sql) -> dict[str, SavedState]:
        table = SqliteTable(db, requests.STATES)
        return {key: self._shown(table.read(key) or b"") for key in table.names("")}

    def _shown(self, value: Any) -> SavedState:
        try:
            if len(value) > _LARGEST_STATE_SHOWN:  # decoding all of it would hold up the loop
                first = codec.first_of_pair(value, _LARGEST_STATE_SHOWN)
                state, data = (
                    str(decode(first, in_outline=True))[:200] if first else "(large)",
                    f"({len(value):,} bytes)",
                )
            else:
                state, data = decode(value, in_outline=True)
        except (ValueError, TypeError) as error:
            state, data = f"(unreadable: {error})", None
        mask = self._secrets.mask_all
        return {"state": mask(jsonable(state)), "data": mask(jsonable(data))}


def _on_disk(request: requests.SpaceRequest, db: Sql) -> object:
    return apply(SqliteTable(db, request.space), request)


def _check_record(space: str, value: bytes) -> None:
    """Status reads these, so one of the wrong shape must never get in."""
    if space == requests.STATES and len(value) > _LARGEST_STATE_SHOWN and codec.is_pair(value):
        return
    try:
        msgspec.convert(decode(value, in_outline=True), _RECORDS[space])
    except msgspec.ValidationError as error:
        raise Invalid(f"this is no record of {space}: {error}") from None


def _breaker(value: Value) -> BreakerStatus:
    failures, trial_at = decode(value)
    state: BreakerState = (
        "closed" if trial_at is None else "open" if trial_at > time.monotonic() else "half-open"
    )
    return {"state": state, "failures": failures}

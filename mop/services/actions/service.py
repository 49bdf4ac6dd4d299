"""Calls to workers' actions: queued by worker, and served by whichever replica is free."""

from collections import defaultdict
from functools import partial
from itertools import chain
from time import monotonic

from ipc import calls, requests
from ipc.memory_file import MemoryFile
from ipc.replies import ActionListing, ParameterListing
from mop.core.group import Group
from mop.core.replica import Replica
from mop.core.slots import FITS, Fit
from mop.replicas.driver import Driver
from mop.replicas.gathering import Gathering
from mop.replicas.jobs import Batch, Job, Pause
from mop.replicas.supervisor import Supervisor
from mop.server.server import LATER, Caller, ServiceServer
from mop.services.actions.jobs import ActionCall, MapCall
from mop.services.actions.queue import Line, Queue
from mop.services.deadlocks import Beside, Deadlocks
from mop.services.shared_memory import SharedMemory
from worker_runtime.errors import Deadlock, Full, Invalid, NotFound, Unavailable

_VALUES = frozenset({bytes, MemoryFile})


class Actions:
    def __init__(
        self, server: ServiceServer, supervisor: Supervisor, deadlocks: Deadlocks, shared_memory: SharedMemory
    ) -> None:
        self._supervisor, self._deadlocks, self._shared_memory = supervisor, deadlocks, shared_memory
        self.loop, self.mask = supervisor.loop, supervisor.journal.secrets.mask
        self._queues: defaultdict[str, Queue] = defaultdict(Queue)
        self._groups = supervisor.application.groups
        self._manners: defaultdict[str, dict[str, calls.Manner]] = defaultdict(dict)
        """By worker and action, in the latest code."""
        supervisor.on_described.append(self._note_manners)
        self._gathering = Gathering(supervisor)
        server.handle(requests.CallAction, self._call)
        server.handle(requests.CallEach, self._map)
        server.handle(requests.WithdrawCall, self._withdraw)
        server.handle(requests.GetActions, self._list)
        supervisor.on_change.append(self._refuse_hopeless_calls)

    def take(self, driver: Driver, ahead: bool) -> Job | Pause | None:
        queue = self._queues.get(driver.name)
        if not (queue and queue.count):
            return None
        if not queue.apart:
            return self._take_from(driver, queue, queue.plain)
        for line in queue.lines():
            if job := self._take_from(driver, queue, line):
                return job
        return None

    def has_work(self, group: Group) -> bool:
        queue = self._queues.get(group.name)
        return queue is not None and any(map(queue.head, queue.lines()))

    def put_back(self, call: ActionCall) -> None:
        self._queues[call.asked.worker].put_back(call)
        self.loop.soon(self._refuse_hopeless_calls)

    def drop_abandoned(self) -> None:
        """They may hold large values."""
        self._deadlocks.forget_ended()
        for queue in self._queues.values():
            queue.drop_abandoned()

    def _call(self, request: requests.CallAction, caller: Caller) -> object:
        if type(request.arguments) not in _VALUES:
            raise Invalid("a call needs its arguments as an encoded value")
        return self._accept(ActionCall(self, request, caller))

    def _withdraw(self, request: requests.WithdrawCall, caller: Caller) -> None:
        """One that was sent ahead may yet come back to the queue."""
        if (group := self._groups.get(request.worker)) and (queue := self._queues.get(request.worker)):
            for call in chain(*(replica.calls for replica in group.replicas), *queue.lines()):
                if type(call) is ActionCall and call.caller.withdraw(caller.peer, request.request_id):
                    return

    def _map(self, request: requests.CallEach, caller: Caller) -> object:
        if not request.items or not _VALUES.issuperset(map(type, request.items)):
            raise Invalid("a part of a map needs one or more encoded values")
        return self._accept(MapCall(self, request, caller))

    def _accept(self, call: ActionCall) -> object:
        asked, caller, needs = call.asked, call.caller, partial(self._needs, call)
        group = self._groups.get(worker := asked.worker) or self._supervisor.group(worker)
        call.manner = (group.described and self._manners[worker].get(asked.action)) or self._manner_of(asked)
        queue = self._queues[worker]
        is_served = not call.large_size and self._deadlocks.begin_if_served(
            caller, asked.deadline, needs, group
        )
        if not is_served:
            self._check_servers(worker)
        if call.large_size or (queue.count and queue.is_at_limit):
            self._make_room(queue, call)
        if not (is_served or self._deadlocks.begin(caller, asked.deadline, needs)):
            raise Deadlock(f"{call.name} can never run: every replica of {worker} is waiting on this caller")
        has_begun = not queue.count and self._begin_at_once(call, group)
        if not has_begun and queue.add(call):
            self._supervisor.wake(worker)
        elif group.policy.range:
            self._supervisor.on_work(group)
        return LATER

    def _check_servers(self, worker: str) -> None:
        if not (servers := self._deadlocks.servers_of(worker)):
            raise _stopped(worker)
        if not any(replica.ever_started for replica in servers):
            raise Unavailable(
                f"{worker} has not started yet; give it a lower start_priority than its callers"
            )

    def _begin_at_once(self, call: ActionCall, group: Group) -> bool:
        """If the queue would only hand it on, to the first replica that is free."""
        for replica in group.replicas:
            if replica.free:
                driver = self._supervisor.driver(replica)
                manner = driver.actions.get(call.asked.action)
                if not manner or manner.batch or manner.concurrency or not driver.feeder.is_idle:
                    return False
                if call.asked.deadline <= monotonic() or call.caller.peer.congested:
                    return False
                call.give_to(replica, manner)
                driver.feeder.begin(call, self)
                return True
        return False

    def _make_room(self, queue: Queue, call: ActionCall) -> None:
        queue.drop_abandoned()
        if queue.is_at_limit:
            raise Full(f"the queue of calls to {call.asked.worker} is full, at 1,000 calls or 64 MiB")
        if call.large_size:
            self._deadlocks.forget_ended()
            self._shared_memory.admit(call.large_size)

    def _take_from(self, driver: Driver, queue: Queue, line: Line) -> Job | Pause | None:
        if (call := self._next_for(driver, queue, line)) is None:
            return None
        replica, manner = driver.replica, driver.actions[call.asked.action]
        is_short = manner.batch and len(line) < manner.batch and not queue.is_at_limit
        if is_short and not self._gathering.is_over(driver.name, call.came + manner.wait):
            return None
        if replica.calls:
            may_go_ahead = call.pace_key is not None and not manner.batch
            fit = replica.slots.fit(call.label, manner.concurrency, may_go_ahead=may_go_ahead)
            if fit is not FITS:
                return Pause() if fit is Fit.WHEN_FREE else None
        queue.pop(line).give_to(replica, manner)
        if not manner.batch:
            return call
        members = [call]
        while len(members) < manner.batch and (other := self._next_for(driver, queue, line)):
            if other.label != call.label:
                break
            members.append(queue.pop(line))
            other.give_to(replica, manner)
        batch = Batch(members, calls.ActionBatch)
        batch.take_manner(manner)
        return batch

    def _next_for(self, driver: Driver, queue: Queue, line: Line) -> ActionCall | None:
        while call := queue.head(line):
            if call.caller.peer.congested:  # its result would only pile up
                call.caller.peer.when_clear(partial(self._resume, queue.pop(line)))
                continue
            if call.asked.action in driver.actions:
                return call
            try:
                self._manner_of(call.asked)  # a restart may have brought other code
            except NotFound as error:
                queue.pop(line).caller.refuse(error)
                continue
            line.rotate(-1)  # for a replica that has the newer code
            break
        return None

    def _resume(self, call: ActionCall) -> None:
        self._queues[call.asked.worker].add(call)
        self._refuse_hopeless_calls()
        self._supervisor.wake(call.asked.worker)

    def _list(self, request: requests.GetActions, caller: Caller) -> list[ActionListing]:
        return [
            {"name": action.name, "help": action.help, "parameters": list(map(_listed, action.parameters))}
            for action in self._offered(request.worker)
        ]

    def _note_manners(self, group: Group, description: calls.Description) -> None:
        self._manners[group.name] = {action.name: action.manner for action in description.actions}

    def _offered(self, worker: str) -> list[calls.OfferedAction]:
        if not self._supervisor.group(worker).described:
            raise Unavailable(f"{worker} has not started")
        return self._supervisor.descriptions[worker].actions

    def _manner_of(self, request: requests.CallAction) -> calls.Manner:
        for action in (offered := self._offered(request.worker)):
            if action.name == request.action:
                return action.manner
        names = ", ".join(action.name for action in offered)
        known = f"it has: {names}" if names else "mark a method with @mop.action"
        raise NotFound(f"{request.worker} has no action named {request.action!r}; {known}")

    def _needs(self, call: ActionCall) -> list[list[Replica]]:
        """One that only waits behind another call can still go to any replica."""
        if call.server and not call.server.slots.is_waiting(call):
            return [] if call.overlap else [[call.server]]
        servers = self._deadlocks.servers_of(call.asked.worker)
        return [Beside(servers) if call.manner.concurrency else servers]

    def _refuse_hopeless_calls(self) -> None:
        for worker, queue in self._queues.items():
            if queue.count and not self._deadlocks.servers_of(worker):
                for call in queue.drain():
                    call.caller.refuse(_stopped(worker))


def _stopped(worker: str) -> Unavailable:
    return Unavailable(f"{worker} is stopping or stopped")


def _listed(one: calls.Parameter) -> ParameterListing:
    return {
        "name": one.name,
        "type": one.type,
        "required": one.required,
        "default": one.default,
        "hint": one.hint,
        "choices": one.choices,
        "takes_null": one.takes_null,
    }

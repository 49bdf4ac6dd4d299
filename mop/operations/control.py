"""Restart, stop, start, scale and shutdown, as an operator, a worker or an event asks for them."""

import math
import os
import signal
from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NoReturn

from ipc import requests
from ipc.replies import ChangeOutcome
from mop.config.values import MAX_REPLICAS
from mop.core.application import State
from mop.core.effects import Cause, Reason
from mop.core.group import Group
from mop.core.policy import Tier
from mop.core.replica import Phase, Replica
from mop.events.application import RequestFailed
from mop.events.origin import Origin
from mop.events.workers import WorkerScaled
from mop.loop.tasks import Work
from mop.operations.changes import MAX_WAITING_CHANGES, Changes, Procedure
from mop.processes.import_check import ImportChecks
from mop.processes.launcher import descriptor_shortage
from mop.replicas.supervisor import Supervisor
from mop.server.server import LATER, Caller, ServiceServer
from mop.services.bus.subscribers import Subscribers
from mop.services.deadlocks import Deadlocks
from worker_runtime.errors import Deadlock, Error, Invalid, NotRestarted, Refused, Unavailable
from worker_runtime.values import decode

_LONGEST_LINE = 300


class Control:
    def __init__(
        self,
        server: ServiceServer,
        supervisor: Supervisor,
        changes: Changes,
        subscribers: Subscribers,
        deadlocks: Deadlocks,
        instance: str,
    ) -> None:
        self._supervisor, self._application, self._instance = supervisor, supervisor.application, instance
        self._changes, self._deadlocks = changes, deadlocks
        self._awaiting_the_end: deque[Caller] = deque(maxlen=MAX_WAITING_CHANGES)
        self._harms_before_the_end: int | None = None
        server.handle(requests.Restart, self._on_restart)
        server.handle(requests.StopWorker, partial(self._on_request, self.stop))
        server.handle(requests.StartWorker, partial(self._on_request, self._start))
        server.handle(requests.Scale, partial(self._on_request, self._pin))
        server.handle(requests.Signal, self._signal)
        server.handle(requests.Shutdown, self._shut_down)
        subscribers.own_topics["worker.restart"] = partial(self._on_topic, self._restart_by_event)
        subscribers.own_topics["admin.shutdown_request"] = partial(self._on_topic, self._shut_down_by_event)

    async def replace_each(self, replicas: list[Replica], why: str) -> None:
        """Those that are down go first, so that broken code never takes out a second replica."""
        while any(one.policy.is_job and one.phase is not Phase.DOWN for one in replicas):
            await self._changes.next_state()  # a migration is never cut short for the sake of the next
        if replicas and self._supervisor.config.workers[replicas[0].group.name].is_job:
            await self._run_job(replicas, why)
            return
        began = self._supervisor.loop.now
        for replica in sorted(replicas, key=lambda one: one.phase is Phase.RUNNING):
            if replica.in_service:
                replica.replace(self._supervisor.loop.now, Cause(Reason.REQUESTED, why))
                await self._until_started(replica)
                self.halt_if_fallen(replicas, began)

    def halt_if_fallen(self, replicas: list[Replica], replaced_since: float) -> None:
        """A program with no probe counts as started after a second, which may be too soon."""
        for replica in replicas:
            is_program = self._supervisor.config.workers[replica.group.name].keeps_a_program_running
            if is_program and replica.requested_at >= replaced_since and replica.failure_since_request:
                self._halt(replica, replica.failure_since_request)

    async def _run_job(self, replicas: list[Replica], why: str) -> None:
        now, chosen = self._supervisor.loop.now, [replica for replica in replicas if replica.in_service]
        for replica in chosen:  # one that has a process is from before its table said `once`
            if replica.ending:
                replica.launch(now)
            else:
                replica.replace(now, Cause(Reason.REQUESTED, why))
        for replica in chosen:
            await self._until_started(replica)
            _refuse_if_stopped(replica.group)

    async def stop(self, worker: str) -> None:
        group = self._supervisor.group(worker)
        group.stopped = True
        await self.scale(worker, group.size)

    async def scale(self, worker: str, count: int, *, pinned: bool | None = None, why: str = "") -> bool:
        group = self._supervisor.group(worker)
        if not 0 <= count <= MAX_REPLICAS:
            raise Invalid(f"the number of replicas must be from 0 to {MAX_REPLICAS}")
        if count > 1 and group.policy.tier is Tier.SCRIPTS:
            raise Invalid("scripts runs as one replica")
        total = sum(other.size for other in self._application.groups.values())
        if count > group.size and (shortage := descriptor_shortage(total + count - group.size)):
            raise Invalid(shortage)
        before = {replica for replica in group.replicas if replica.in_service and not replica.asleep}
        group.pinned = (group.pinned or not group.policy.range) if pinned is None else pinned
        if why and (present := 0 if group.is_asleep else group.size) != count:
            self._supervisor.events.emit(WorkerScaled(Origin(worker), present, count, why))
        self._application.scale(self._supervisor.loop.now, group, count)
        for replica in list(group.replicas):
            if replica not in before:
                await self._until_started(replica)
            while not replica.wanted and replica.phase is not Phase.DOWN:
                await self._changes.next_state()
        return group.stopped

    def begin_restart(
        self, worker: str, done: Callable[[None], None], failed: Callable[[Error], None]
    ) -> None:
        """For MOP's own sake, with no caller to answer."""
        try:
            self._changes.begin(worker, self._restart(worker, force=True), done, failed)
        except Error as error:
            failed(error)

    def run_again(self, worker: str, caller: Caller | None) -> object:
        return self._begin(worker, self._restart(worker, force=False), caller)

    def close(self) -> None:
        for caller in self._awaiting_the_end:
            caller.answer(self._supervisor.harms.since(self._harms_before_the_end or 0))

    async def _pin(self, worker: str, count: int | None) -> bool:
        group = self._supervisor.group(worker)
        if count is not None:
            return await self.scale(worker, count, pinned=True, why="`mop scale` asked for that")
        if group.policy.range is None:
            raise Invalid(f"{worker} has no range to follow; give it replicas = {{ min = 1, max = 8 }}")
        return await self.scale(
            worker, group.policy.replicas_from(group.size), pinned=False, why="it was released"
        )

    async def _start(self, worker: str) -> None:
        group = self._supervisor.group(worker)
        if not group.size:
            raise Invalid(f"{worker} has no replicas; give it some with `mop scale {worker} 1`")
        group.stopped = False
        for replica in group.replicas[: group.size]:
            if replica.ending:
                replica.launch(self._supervisor.loop.now)
        await self.scale(worker, group.size)
        for replica in list(group.replicas):  # one may have been in backoff all along
            await self._until_started(replica)
        _refuse_if_stopped(group)

    def _restart(self, worker: str, force: bool) -> Procedure:
        group = self._supervisor.group(worker)
        if group.policy.built_in and not force:
            raise Invalid(
                f"{worker} is built in, so restarting it needs force (on the command line, --force)"
            )
        if group.is_off:
            raise Unavailable(f"{worker} is stopped, so there is nothing to restart")

        async def roll() -> None:
            await self._try_import(worker)
            await self.replace_each(group.replicas, "a restart was requested")
            _refuse_if_stopped(group)

        return roll

    async def _try_import(self, worker: str) -> None:
        supervisor = self._supervisor
        supervisor.group(worker)  # a reload may have removed it while this waited for its turn
        config = supervisor.config
        checks = ImportChecks(
            supervisor.factory, config, [config.workers[worker]], self._changes.advance, renewed=[worker]
        )
        with closing(checks):
            while not checks.over:
                _refuse_if_stopped(supervisor.group(worker))
                await self._changes.next_state()
            if problems := checks.mistakes + checks.import_failures:
                why = "nothing was restarted: " + "\n".join(problems)
                raise NotRestarted(supervisor.journal.secrets.mask(why))
            _refuse_if_stopped(supervisor.group(worker))
            checks.adopt()

    async def _until_started(self, replica: Replica) -> None:
        """A job has started once it has completed."""
        while replica.is_under_way:
            if replica.cause and not replica.cause.planned:
                self._halt(replica, replica.cause.detail)
            await self._changes.next_state()
        if replica.ending and replica.ending.status:
            self._halt(replica, replica.ending.detail, "{} failed")

    def _halt(self, replica: Replica, detail: str, opening: str = "halted at {}") -> NoReturn:
        driver, journal = self._supervisor.driver(replica), self._supervisor.journal
        if driver.process:
            driver.process.catch_up()
        lines = driver.report.last_lines(driver.incarnation, _LONGEST_LINE)
        said = "".join(f"\n  {line}" for line in lines if line)
        raise Refused(journal.secrets.mask(f"{opening.format(driver.origin)}: {detail}{said}"))

    def _begin(
        self, worker: str, procedure: Procedure, caller: Caller | None, *, at_once: bool = False
    ) -> object:
        group = self._supervisor.group(worker)
        if self._application.state is not State.RUNNING and not _has_started(group):
            raise Unavailable(f"{worker} has not started yet")
        asker = caller and self._supervisor.driver_of(caller.incarnation)
        if caller is None or (asker and asker.name == worker):  # it cannot stop while it waits for the answer
            self._changes.begin(worker, procedure, lambda result: None, self._log_failure, at_once=at_once)
            return None
        replicas = self._deadlocks.servers_of(worker)
        if not self._deadlocks.begin(caller, math.inf, lambda: [[replica] for replica in replicas]):
            raise Deadlock(f"{worker} cannot stop, since it is waiting on this caller")
        harms = partial(self._supervisor.harms.since, self._supervisor.harms.count, worker)
        self._changes.begin(
            worker,
            procedure,
            lambda stopped: caller.answer(ChangeOutcome(stopped=bool(stopped), harms=harms())),
            lambda error: caller.refuse(type(error)("\n".join([str(error), *harms()]))),
            at_once=at_once,
        )
        return LATER

    def _on_request(
        self, change: Callable[..., Work[object]], request: tuple[str, ...], caller: Caller
    ) -> object:
        """These do not wait for a restart, which may be stuck."""
        return self._begin(request[0], partial(change, *request), caller, at_once=True)

    def _on_restart(self, request: requests.Restart, caller: Caller) -> object:
        return self._begin(
            request.worker, self._restart(request.worker, request.force), caller if request.wait else None
        )

    def _signal(self, request: requests.Signal, caller: Caller) -> list[str]:
        drivers = self._supervisor.select(request.worker)
        if any(driver.replica.policy.tier is not Tier.USER for driver in drivers):
            raise Invalid(f"{request.worker} runs none of your code, so it takes no signal")
        if request.number not in signal.valid_signals():
            raise Invalid(f"there is no signal {request.number}")
        if not (reached := [str(driver.origin) for driver in drivers if driver.send_signal(request.number)]):
            raise Unavailable(f"{request.worker} has no running process to signal")
        return reached

    def _log_failure(self, error: Error) -> None:
        self._supervisor.events.emit(RequestFailed(str(error)))

    def _shut_down(self, request: requests.Shutdown, caller: Caller) -> object:
        self._application.shut_down("a shutdown was requested")
        if self._harms_before_the_end is None:
            self._harms_before_the_end = self._supervisor.harms.count
        if not request.wait:
            return os.getpid()
        self._awaiting_the_end.append(caller)
        return LATER

    def _on_topic(self, act: Callable[[dict[str, object]], None], value: bytes, local: bool) -> None:
        try:
            decoded = decode(value, in_outline=True)
            fields = decoded if isinstance(decoded, dict) else {"name": decoded}
            if fields["instance"] in ("*", self._instance) if "instance" in fields else local:
                act(fields)
        except Error as error:
            self._log_failure(error)

    def _restart_by_event(self, fields: dict[str, object]) -> None:
        name = fields.get("name")
        if not isinstance(name, str):
            raise Invalid("worker.restart takes a worker's name, or a dict with the key `name`")
        self._begin(name, self._restart(name, fields.get("force") is True), None)

    def _shut_down_by_event(self, fields: dict[str, object]) -> None:
        self._application.shut_down("admin.shutdown_request was published")


def _refuse_if_stopped(group: Group) -> None:
    if group.is_off:
        raise Unavailable(f"{group.name} was stopped meanwhile")


def _has_started(group: Group) -> bool:
    return bool(group.replicas) and all(replica.ever_started for replica in group.replicas)

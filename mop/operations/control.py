"""Takes requests to restart, stop, start, scale, signal or shut down, from operators, workers and events."""

import math
import os
import signal
from collections import deque
from collections.abc import Callable
from functools import partial

from ipc import requests
from ipc.replies import ChangeOutcome
from mop.core.application import State
from mop.core.group import Group
from mop.core.policy import Tier
from mop.events.application import RequestFailed
from mop.loop.tasks import Work
from mop.operations.changes import MAX_WAITING_CHANGES, Changes, Procedure
from mop.operations.procedures import Procedures
from mop.replicas.supervisor import Supervisor
from mop.server.server import LATER, Caller, ServiceServer
from mop.services.bus.subscribers import Subscribers
from mop.services.deadlocks import Deadlocks
from worker_runtime.errors import Deadlock, Error, Invalid, Unavailable
from worker_runtime.values import decode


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
        self.procedures = Procedures(supervisor, changes)
        self._awaiting_the_end: deque[Caller] = deque(maxlen=MAX_WAITING_CHANGES)
        self._harms_before_the_end: int | None = None
        server.handle(requests.Restart, self._on_restart)
        server.handle(requests.StopWorker, partial(self._on_request, self.procedures.stop))
        server.handle(requests.StartWorker, partial(self._on_request, self.procedures.start))
        server.handle(requests.Scale, partial(self._on_request, self.procedures.pin))
        server.handle(requests.Signal, self._signal)
        server.handle(requests.Shutdown, self._shut_down)
        subscribers.own_topics["worker.restart"] = partial(self._on_topic, self._restart_by_event)
        subscribers.own_topics["admin.shutdown_request"] = partial(self._on_topic, self._shut_down_by_event)

    def begin_restart(
        self, worker: str, done: Callable[[None], None], failed: Callable[[Error], None]
    ) -> None:
        """For a save. Those come a file at a time, so the steps need not fit the routes yet."""
        try:
            restart = self.procedures.restart(worker, force=True, check_steps=False)
            self._changes.begin(worker, restart, lambda notes: done(None), failed)
        except Error as error:
            failed(error)

    def run_again(self, worker: str, caller: Caller | None) -> object:
        return self._begin(worker, self.procedures.restart(worker, force=False), caller)

    def close(self) -> None:
        for caller in self._awaiting_the_end:
            caller.answer(self._supervisor.harms.since(self._harms_before_the_end or 0))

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

        def answer(result: bool | list[str] | None) -> None:
            """A scale returns whether the worker is stopped, and a restart its notes."""
            notes = result if isinstance(result, list) else []
            caller.answer(ChangeOutcome(stopped=result is True, harms=harms() + notes))

        self._changes.begin(
            worker,
            procedure,
            answer,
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
            request.worker,
            self.procedures.restart(request.worker, request.force),
            caller if request.wait else None,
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
        self._begin(name, self.procedures.restart(name, fields.get("force") is True), None)

    def _shut_down_by_event(self, fields: dict[str, object]) -> None:
        self._application.shut_down("admin.shutdown_request was published")


def _has_started(group: Group) -> bool:
    return bool(group.replicas) and all(replica.ever_started for replica in group.replicas)

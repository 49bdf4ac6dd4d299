"""Changes that an operator or a worker asks for. Each worker's changes run one after another."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ipc import requests
from mop.core.application import State
from mop.core.effects import Cause, Reason
from mop.core.replica import Phase, Replica
from mop.crew.crew import Crew
from mop.services.events import Events
from mop.services.server import LATER, Caller, ServiceServer
from mop.services.waits import Waits
from worker_runtime.errors import Deadlock, Error, Invalid, Refused, Unavailable
from worker_runtime.values import decode

MAX_WAITING_CHANGES = 100

Steps = Iterator[None]
"""A generator that yields for as long as it is waiting, and is resumed after each change of state."""


class _Change(NamedTuple):
    steps: Steps
    done: Callable[[], None]
    failed: Callable[[Error], None]


class Steering:
    def __init__(
        self, server: ServiceServer, crew: Crew, events: Events, waits: Waits, instance: str
    ) -> None:
        self._waits = waits
        self._crew, self._application, self._instance = crew, crew.application, instance
        self._changes: dict[str, deque[_Change]] = {}
        self._awaiting_the_end: deque[Caller] = deque(maxlen=MAX_WAITING_CHANGES)
        crew.on_change.append(self._advance)
        server.handle(requests.Restart, self._restart)
        server.handle(requests.Shutdown, self._shut_down)
        events.own_topics["worker.restart"] = partial(self._on_topic, self._restart_by_event)
        events.own_topics["admin.shutdown_request"] = partial(self._on_topic, self._shut_down_by_event)

    def begin(
        self, worker: str, steps: Steps, done: Callable[[], None], failed: Callable[[Error], None]
    ) -> None:
        waiting = self._changes.setdefault(worker, deque())
        if len(waiting) >= MAX_WAITING_CHANGES:
            raise Unavailable(f"too many changes to {worker} are waiting")
        waiting.append(_Change(steps, done, failed))
        self._crew.loop.soon(self._advance)

    def begin_for(self, caller: Caller, worker: str, steps: Steps) -> object:
        asker = self._crew.driver_of(caller.incarnation)
        if asker and asker.name == worker:  # it cannot stop while it waits for the answer
            self.begin(worker, steps, lambda: None, self.log_failure)
            return None
        replicas = self._waits.servers_of(worker)
        if not self._waits.begin(caller, math.inf, lambda: [[replica] for replica in replicas]):
            raise Deadlock(f"{worker} cannot stop, since it is waiting on this caller")
        self.begin(worker, steps, caller.answer, caller.refuse)
        return LATER

    def replace_each(self, worker: str, why: str) -> Steps:
        for replica in list(self._crew.group(worker).replicas):
            if replica.wanted:
                replica.replace(self._crew.loop.now, Cause(Reason.REQUESTED, why))
                yield from self.until_started(replica)

    def until_started(self, replica: Replica) -> Steps:
        while replica.phase is not Phase.RUNNING and replica.wanted:
            if replica.cause and not replica.cause.planned:
                name = f"{replica.group.name}.{replica.index}"
                raise Refused(self._crew.journal.secrets.mask(f"halted at {name}: {replica.cause.detail}"))
            yield

    def log_failure(self, error: Error) -> None:
        self._crew.journal.event(logging.ERROR, "request_failed", str(error))

    def close(self) -> None:
        for caller in self._awaiting_the_end:
            caller.answer(os.getpid())

    def _advance(self) -> None:
        for worker, waiting in list(self._changes.items()):
            while waiting:
                steps, done, failed = waiting[0]
                try:
                    if self._application.draining:
                        raise Unavailable("MOP is stopping")
                    next(steps)
                    break
                except StopIteration:
                    waiting.popleft()
                    done()
                except Error as error:
                    waiting.popleft()
                    failed(error)
            if not waiting:
                del self._changes[worker]

    def _restart_steps(self, worker: str, force: bool) -> Steps:
        group = self._crew.group(worker)
        if group.policy.built_in and not force:
            raise Invalid(f"{worker} is built in, so restarting it needs force")
        if not any(replica.wanted for replica in group.replicas):
            raise Unavailable(f"{worker} is stopped, so there is nothing to restart")
        if self._application.state is not State.RUNNING and not all(
            one.ever_started for one in group.replicas
        ):
            raise Unavailable(f"{worker} has not started yet")
        return self.replace_each(worker, "a restart was requested")

    def _restart(self, request: requests.Restart, caller: Caller) -> object:
        return self.begin_for(caller, request.worker, self._restart_steps(request.worker, request.force))

    def _shut_down(self, request: requests.Shutdown, caller: Caller) -> object:
        self._application.shut_down("a shutdown was requested")
        if not request.wait:
            return os.getpid()
        self._awaiting_the_end.append(caller)
        return LATER

    def _on_topic(self, act: Callable[[dict[str, object]], None], value: bytes, local: bool) -> None:
        try:
            decoded = decode(value)
            fields = decoded if isinstance(decoded, dict) else {"name": decoded}
            if fields["instance"] in ("*", self._instance) if "instance" in fields else local:
                act(fields)
        except Error as error:
            self.log_failure(error)

    def _restart_by_event(self, fields: dict[str, object]) -> None:
        name = fields.get("name")
        if not isinstance(name, str):
            raise Invalid("worker.restart takes a worker's name, or a dict with the key `name`")
        self.begin(
            name, self._restart_steps(name, fields.get("force") is True), lambda: None, self.log_failure
        )

    def _shut_down_by_event(self, fields: dict[str, object]) -> None:
        self._application.shut_down("admin.shutdown_request was published")

"""Answers the questions that operators ask: the status, health, restarts and the way to `admin`."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from ipc import requests
from ipc.replies import AdminAccess, Health, RestartRecord
from ipc.states import State
from ipc.status import Autoscaling, LastRestart, ReplicaStatus, Status
from mop.core.group import Group
from mop.core.replica import Phase
from mop.problems.replicas import trouble
from mop.problems.reviews import Reviews
from mop.replicas.driver import Driver
from mop.replicas.history import Restart
from mop.replicas.monitor import overdue_call
from mop.replicas.supervisor import Supervisor
from mop.routes.service import Routes
from mop.routes.step_job import run_of
from mop.schedules.cycles import Cycles
from mop.server.server import Caller, ServiceServer
from mop.services.bus.bus import Bus
from mop.services.bus.subscribers import Subscribers
from mop.services.kv.spaces import Spaces
from mop.state.database import Database
from worker_runtime.errors import NotFound, Unavailable


class StatusService:
    def __init__(
        self,
        server: ServiceServer,
        supervisor: Supervisor,
        database: Database,
        bus: Bus,
        subscribers: Subscribers,
        spaces: Spaces,
        cycles: Cycles,
        routes: Routes,
        reviews: Reviews,
    ) -> None:
        self._reviews = reviews
        self._supervisor, self._database = supervisor, database
        self._bus, self._subscribers, self._spaces = bus, subscribers, spaces
        self._cycles, self._routes = cycles, routes
        self._loop, self._journal = supervisor.loop, supervisor.journal
        self._began, self._started = supervisor.loop.now, self._journal.timestamp(precision="microseconds")
        server.handle(requests.GetStatus, lambda request, caller: self.status())
        server.handle(requests.GetHealth, self._health)
        server.handle(requests.GetRestarts, self._restarts)
        server.handle(requests.GetAdmin, self._admin)

    def status(self) -> Status:
        application = self._supervisor.application
        drivers = [it for it in self._supervisor.drivers() if it.process or not it.replica.asleep]
        with_replicas = {driver.name for driver in drivers}
        return {
            "name": self._supervisor.config.name,
            "instance": self._database.instance,
            "state": application.state.value,
            "healthy": application.healthy(self._loop.now) and not self._database.problem,
            "time": self._journal.timestamp(),
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "started": self._started,
            "uptime_seconds": round(self._loop.now - self._began, 3),
            "problems": self._reviews.current(),
            "state_dir": {"free_bytes": self._database.room.usage.free, "problem": self._database.problem},
            "shared_memory": self._spaces.shared_memory.status(),
            "log_lines_dropped": self._journal.sink.dropped_lines,
            "bus": self._bus.status(),
            **self._routes.views.overview(),
            "scripts": self._spaces.scripts(),
            "autoscaling": dict(_autoscaling(application.groups.values())),
            "stopped": [name for name, group in application.groups.items() if group.stopped],
            "without_replicas": [name for name in application.groups if name not in with_replicas],
            "workers": list(map(self._replica, drivers)),
        }

    def _replica(self, driver: Driver) -> ReplicaStatus:
        replica, history, usage = driver.replica, driver.history, driver.usage
        now, pid, call = self._loop.now, driver.pid, replica.call
        call = call if call and not call.is_check else None
        next_run = self._cycles.next_run(driver)
        up = usage.started is not None and replica.phase is Phase.RUNNING
        is_measured = usage.started and pid and replica.state != "starting"
        return {
            "name": driver.name,
            "replica": replica.index,
            "pid": pid,
            "state": replica.state,
            "healthy": replica.well(now),
            "problem": self._problem(driver),
            "crash_looping": replica.crash_looping(now),
            "failing": history.failing,
            "call_overdue": overdue_call(driver, now) is not None,
            "traceback": self._journal.secrets.mask(history.last_traceback) if history.failing else None,
            "restarts_by_reason": dict(history.restart_counts),
            "restarts": history.restart_counts.total(),
            "last_restart": _last_restart(history.last_restart) if history.last_restart else None,
            "uptime_seconds": round(now - (usage.started or 0), 3) if up else None,
            "cpu_percent": round(usage.cpu_percent(pid, now), 1) if is_measured else None,
            "cpu_seconds": usage.cpu_seconds(pid),
            "memory_bytes": usage.memory(pid) or None,
            "threads": driver.threads if pid else None,
            "pool_threads": (driver.process and driver.process.pool_threads) or None,
            "template_pid": self._supervisor.factory.templates.pid(driver.name),
            "call": call.label if call else None,
            "call_run": run_of(call),
            "call_age_seconds": round(now - call.began, 3) if call else None,
            "calls": {
                kind: {"count": tally.count, "errors": tally.errors, "seconds": tally.seconds}
                for kind, tally in history.calls.items()
            },
            "next_run": self._journal.timestamp(next_run) if next_run else None,
            "has_cycles": driver.description.has_do_work,
            "events": self._subscribers.event_counts(driver),
            "saved_state": self._spaces.saved_state(driver.origin),
            "breakers": self._spaces.breakers(driver.name),
            "stats": self._stats(driver),
        }

    def _stats(self, driver: Driver) -> dict[str, Any]:
        history, replica = driver.history, driver.replica
        lifetime = 0 if history.first_started is None else self._loop.now - history.first_started
        description = self._supervisor.descriptions.get(driver.name)
        stats = history.stats(
            running=replica.phase is Phase.RUNNING,
            schedule=replica.policy.schedule,
            lifetime=lifetime,
            pulls_events=description is not None and description.is_event_worker,
            show_time=self._journal.timestamp,
        )
        masked: dict[str, Any] = self._journal.secrets.mask_all(stats) if history.own_stats != "{}" else stats
        return masked

    def _problem(self, driver: Driver) -> str | None:
        problem = trouble(driver, self._loop.now, self._supervisor.config.health.threshold)
        return problem and self._journal.secrets.mask(problem)

    def _health(self, request: requests.GetHealth, caller: Caller) -> Health:
        application, now = self._supervisor.application, self._loop.now
        needed = [
            group
            for group in application.groups.values()
            if (group.policy.critical or group.name == "http")
            and group.policy.enabled
            and not group.policy.once
            and (group.replicas or group.name == "http")
        ]
        serving = all(
            any(replica.wanted and replica.well(now) for replica in group.replicas) for group in needed
        )
        unwell = [
            f"{driver.origin}: {self._problem(driver) or driver.replica.state}"
            for driver in self._supervisor.drivers()
            if driver.replica.policy.enabled and not driver.replica.well(now)
        ]
        disk = self._database.problem
        can_store = not disk and not self._routes.engine.problem
        return {
            "state": application.state.value,
            "healthy": application.healthy(now) and not disk,
            "ready": application.state is State.RUNNING and serving and can_store,
            "unwell": [*unwell, *filter(None, [disk])],
        }

    def _admin(self, request: requests.GetAdmin, caller: Caller) -> AdminAccess:
        if "admin" not in self._supervisor.config.workers:
            raise NotFound("there is no admin server; add an [admin] line to the file, then `mop reload`")
        if not any(replica.phase is Phase.RUNNING for replica in self._supervisor.group("admin").replicas):
            raise Unavailable("the admin server is not running at the moment")
        settings = self._supervisor.config.workers["admin"].settings
        access: AdminAccess = {"listen": settings["listen"]}
        if "token" in settings:
            access["token"] = settings["token"]
        return access

    def _restarts(self, request: requests.GetRestarts, caller: Caller) -> list[RestartRecord]:
        drivers = self._supervisor.select(request.worker)
        return [restart.record() for driver in drivers for restart in driver.history.restarts]


def _autoscaling(groups: Iterable[Group]) -> Iterator[tuple[str, Autoscaling]]:
    for group in groups:
        if allowed := group.policy.range:
            count = 0 if group.is_asleep or group.stopped else group.size
            yield (
                group.name,
                {"min": allowed.min, "max": allowed.max, "replicas": count, "pinned": group.pinned},
            )


def _last_restart(restart: Restart) -> LastRestart:
    return {"reason": restart.reason, "time": restart.time, "detail": restart.detail, "stack": restart.stack}

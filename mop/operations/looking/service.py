"""Answers requests for live stacks and for profiles."""

from ipc import requests
from ipc.replies import Profile, ReplicaStacks
from ipc.sampled import Sampled
from mop.loop.tasks import Future, Task, Work, gather, sleep
from mop.processes.process import WorkerProcess
from mop.replicas.driver import Driver
from mop.replicas.supervisor import Supervisor
from mop.routes.step_job import run_of
from mop.server.server import LATER, Caller, ServiceServer
from worker_runtime.errors import Invalid, Refused, Unavailable

MOST_SECONDS, MOST_REPLICAS = 300, 32
_LOOK_AGAIN_AFTER = 0.2


class Looking:
    def __init__(self, server: ServiceServer, supervisor: Supervisor) -> None:
        self._supervisor, self._loop = supervisor, supervisor.loop
        self._profiled: dict[Driver, Caller] = {}
        self._abandoned = self._loop.timer(self._drop_abandoned)
        server.handle(requests.GetStacks, lambda request, caller: self._serve(self._stacks(request), caller))
        server.handle(requests.Profile, lambda it, caller: self._serve(self._profile(it, caller), caller))

    def _serve(self, work: Work[object], caller: Caller) -> object:
        Task(self._loop, work).then(caller.answer, caller.refuse)
        return LATER

    async def _stacks(self, request: requests.GetStacks) -> list[ReplicaStacks]:
        drivers = self._supervisor.select(request.worker)
        return await gather(Task(self._loop, self._stacks_of(one, request.native)) for one in drivers)

    async def _stacks_of(self, driver: Driver, native: bool) -> ReplicaStacks:
        process, pid, state = _live(driver), driver.pid, driver.replica.state
        run_id = run_of(driver.replica.call)
        seen = await process.looks.take("native stacks" if native else "stacks") if process else b""
        stack = self._supervisor.journal.secrets.mask(seen.decode())
        line = self._supervisor.line_in(stack, driver.name)
        return {
            "replica": driver.replica.index,
            "pid": pid,
            "state": state,
            "call_run": run_id,
            "stack": stack,
            "line": line,
        }

    async def _profile(self, request: requests.Profile, caller: Caller) -> Profile:
        from concurrent.futures import ThreadPoolExecutor

        from mop.operations.looking.summary import summarize

        if not 1 <= request.seconds <= MOST_SECONDS:
            raise Invalid(f"a profile takes from 1 to {MOST_SECONDS} seconds")
        drivers, notes = self._choose(request.worker)
        config, began = self._supervisor.config.workers.get(drivers[0].name), self._loop.now
        self._profiled.update(dict.fromkeys(drivers, caller))
        self._abandoned.after(_LOOK_AGAIN_AFTER)
        until = began + round(request.seconds)
        found = await gather(Task(self._loop, self._sample(one, until, caller, notes)) for one in drivers)
        by_replica = {driver.origin: parts for driver, parts in zip(drivers, found, strict=True)}
        seconds, mask = min(until, self._loop.now) - began, self._supervisor.journal.secrets.mask
        aside, ended = ThreadPoolExecutor(1, "profile"), Future[None]()
        summary = aside.submit(summarize, request.worker, config, seconds, by_replica, notes, mask)
        summary.add_done_callback(lambda _: self._loop.soon_from_thread(ended.resolve))
        aside.shutdown(wait=False)
        await ended
        return summary.result()

    def _choose(self, worker: str) -> tuple[list[Driver], list[str]]:
        self._drop_abandoned()
        drivers = [one for one in self._supervisor.select(worker) if one.process or _is_coming(one)]
        if not drivers:
            raise Unavailable(f"{worker} has no running process to profile")
        if taken := next((one for one in drivers if one in self._profiled), None):
            raise Refused(f"{taken.origin} is being profiled already; try again when that has ended")
        room = MOST_REPLICAS - len(self._profiled)
        limit = f"at most {MOST_REPLICAS} replicas are sampled at a time"
        if not room:
            raise Refused(f"{limit}; try again when another profile has ended")
        return drivers[:room], [f"{len(drivers) - room} are left out, since {limit}."] * (len(drivers) > room)

    async def _sample(self, driver: Driver, until: float, caller: Caller, notes: list[str]) -> list[bytes]:
        """It goes on with each process that the replica has meanwhile."""
        parts, sampled = [], set()
        try:
            while self._profiled.get(driver) is caller and (left := round(until - self._loop.now)) > 0:
                if process := _live(driver):
                    sampled.add(process.incarnation)
                    if part := await process.looks.take("samples", left):
                        parts.append(part)
                    if part and process.pid and Sampled.is_failure(part):
                        break
                elif not (driver.process or _is_coming(driver)):
                    notes.append(f"{driver.origin} ended meanwhile.")
                    break
                if until - self._loop.now > 0.5:
                    await sleep(self._loop, _LOOK_AGAIN_AFTER)
        finally:
            if self._profiled.get(driver) is caller:
                del self._profiled[driver]
        if len(sampled) > 1:
            share = f"{len(parts)} of its {len(sampled)} processes gave samples"
            notes.append(f"{driver.origin} was restarted meanwhile, and {share}.")
        return parts

    def _drop_abandoned(self) -> None:
        for driver, caller in list(self._profiled.items()):
            if not caller.waiting:
                del self._profiled[driver]
                if driver.process:
                    driver.process.looks.call_off("samples")
        if self._profiled:
            self._abandoned.after(_LOOK_AGAIN_AFTER)


def _live(driver: Driver) -> WorkerProcess | None:
    return driver.process if driver.process and driver.process.pid else None


def _is_coming(driver: Driver) -> bool:
    return driver.replica.state == "backoff"

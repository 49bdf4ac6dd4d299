"""How a worker is restarted, stopped, started and scaled. Each is run as one of the `Changes`."""

from contextlib import closing
from typing import NoReturn

from mop.config.values import MAX_REPLICAS
from mop.core.effects import Cause, Reason
from mop.core.group import Group
from mop.core.policy import Tier
from mop.core.replica import Phase, Replica
from mop.events.origin import Origin
from mop.events.workers import WorkerScaled
from mop.operations.changes import Changes, Procedure
from mop.operations.rereading import Described, described, read_the_file
from mop.processes.import_check import ImportChecks
from mop.processes.launcher import descriptor_shortage
from mop.replicas.supervisor import Supervisor
from mop.routes import offers
from worker_runtime.errors import Invalid, NotRestarted, Refused, Unavailable

_LONGEST_LINE = 300
_HALF_DONE = "its steps fit the routes only with the other changes on disk; `mop restart --all` applies them"


class Procedures:
    def __init__(self, supervisor: Supervisor, changes: Changes) -> None:
        self._supervisor, self._application, self._changes = supervisor, supervisor.application, changes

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

    async def pin(self, worker: str, count: int | None) -> bool:
        group = self._supervisor.group(worker)
        if count is not None:
            return await self.scale(worker, count, pinned=True, why="`mop scale` asked for that")
        if group.policy.range is None:
            raise Invalid(f"{worker} has no range to follow; give it replicas = {{ min = 1, max = 8 }}")
        return await self.scale(
            worker, group.policy.replicas_from(group.size), pinned=False, why="it was released"
        )

    async def start(self, worker: str) -> None:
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

    def restart(self, worker: str, force: bool, *, check_steps: bool = True) -> Procedure:
        """The procedure returns what its caller should be told."""
        group = self._supervisor.group(worker)
        if group.policy.built_in and not force:
            raise Invalid(
                f"{worker} is built in, so restarting it needs force (on the command line, --force)"
            )
        if group.is_off:
            raise Unavailable(f"{worker} is stopped, so there is nothing to restart")

        async def roll() -> list[str]:
            notes = await self._try_import(worker, check_steps)
            await self.replace_each(group.replicas, "a restart was requested")
            _refuse_if_stopped(group)
            return notes

        return roll

    async def _try_import(self, worker: str, check_steps: bool) -> list[str]:
        supervisor = self._supervisor
        supervisor.group(worker)  # a reload may have removed it while this waited for its turn
        config = supervisor.config
        checks = ImportChecks(
            supervisor.factory, config, [config.workers[worker]], self._changes.advance, renewed=[worker]
        )
        with closing(checks):
            await self._until_over(checks, worker)
            upsets = check_steps and not checks.problems and self._upsets_the_routes(checks.workers)
            mistakes = await self._mistakes_on_disk(worker, checks.workers) if upsets else []
            if problems := checks.problems or mistakes:
                why = "nothing was restarted: " + "\n".join(problems)
                raise NotRestarted(supervisor.journal.secrets.mask(why))
            checks.adopt()
        return [_HALF_DONE] if upsets else []

    def _upsets_the_routes(self, imported: Described) -> bool:
        """A mistake that is there already must not keep a worker from being restarted."""
        config = self._supervisor.config
        before, after = (
            set(offers.mistakes(described(self._supervisor, config, new), config, complete=True))
            for new in ({}, imported)
        )
        return not after <= before

    async def _mistakes_on_disk(self, worker: str, imported: Described) -> list[str]:
        """There are none if a step has moved to another worker, or was renamed in the file too."""
        supervisor = self._supervisor
        read = await read_the_file(supervisor, self._changes)
        config = supervisor.config if isinstance(read, Exception) else read
        supervisor.journal.secrets.learn(config.private_values())
        checks = ImportChecks(supervisor.factory, config, [*config.workers.values()], self._changes.advance)
        with closing(checks):
            await self._until_over(checks, worker)
        workers = described(supervisor, config, imported | checks.workers)
        mistakes = offers.mistakes(workers, config, complete=len(workers) == len(config.workers))
        return mistakes and mistakes + checks.problems + ([] if read is config else [str(read)])

    async def _until_over(self, checks: ImportChecks, worker: str) -> None:
        while not checks.over:
            _refuse_if_stopped(self._supervisor.group(worker))
            await self._changes.next_state()
        _refuse_if_stopped(self._supervisor.group(worker))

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


def _refuse_if_stopped(group: Group) -> None:
    if group.is_off:
        raise Unavailable(f"{group.name} was stopped meanwhile")

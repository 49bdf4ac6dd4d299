"""Rereads the file, proves the changed workers in a child, and only then touches them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import fields, replace
from typing import NamedTuple

from ipc import requests
from mop.config.application import Config
from mop.config.file import ConfigError
from mop.config.workers import WorkerConfig
from mop.core import order
from mop.core.application import State
from mop.core.policy import Policy, Tier
from mop.core.replica import Phase
from mop.events.application import Reloaded, ReloadFailed
from mop.operations.changes import Changes
from mop.operations.control import Control
from mop.operations.rereading import described, read_the_file
from mop.processes.import_check import ImportChecks
from mop.processes.launcher import descriptor_shortage
from mop.replicas.supervisor import Supervisor
from mop.routes import offers
from mop.server.server import LATER, Caller, ServiceServer
from worker_runtime.errors import Error, Invalid, Refused, Unavailable

_MAY_CHANGE = (
    "workers",
    "routes",
    "cron_routes",
    "log_file",
    "alerts",
    "surroundings",
    "drawn_on",
    "env_files",
    "state_dir",  # it moves with a link, while its name stays
)
_KEY_NAMES = {"bus_url": "bus", "state_dir_name": "state_dir"}


class _Chosen(NamedTuple):
    """The workers that a reload is to touch."""

    changed: list[WorkerConfig]
    """Those that are edited, and in a deploy all of the user's that run."""
    edited: set[str]
    renewed: set[str]
    removed: set[str]
    absent: dict[str, Policy]
    """Edited, and with no replicas, so that their import is not tried."""


class Reloading:
    def __init__(
        self, server: ServiceServer, supervisor: Supervisor, changes: Changes, control: Control
    ) -> None:
        self._supervisor, self._changes, self._procedures = supervisor, changes, control.procedures
        self._halted: set[str] = set()
        """Workers that an earlier reload left with replicas of two kinds."""
        self.env_files: Collection[str] = supervisor.config.env_files
        """Those that the file named when it was last read, even if it was refused."""
        server.handle(requests.Reload, self._on_request)

    def begin(
        self,
        done: Callable[[list[str]], None] = lambda told: None,
        failed: Callable[[Error], None] | None = None,
        *,
        restart_all: bool = False,
        proven: Callable[[set[str]], None] = lambda touched: None,
    ) -> None:
        """`proven` hears which workers are to be touched, before any is."""
        told: list[str] = []
        harms_before = self._supervisor.harms.count

        def succeeded(result: None) -> None:
            told.extend(self._supervisor.harms.since(harms_before) if told else ())
            self._supervisor.reloading = False
            self._supervisor.events.emit(Reloaded(told))
            done(told)

        def refused(error: Error) -> None:
            self._supervisor.reloading = False
            self._supervisor.events.emit(ReloadFailed(str(error)))
            if failed:
                failed(type(error)("\n".join([str(error), *self._supervisor.harms.since(harms_before)])))

        try:
            self._changes.begin("", lambda: self._reload(told, restart_all, proven), succeeded, refused)
        except Error as error:
            refused(error)

    def _on_request(self, request: requests.Reload, caller: Caller) -> object:
        def answer(told: list[str]) -> None:
            if caller.waiting:
                caller.answer(told)

        def refuse(error: Error) -> None:
            if caller.waiting:
                caller.refuse(error)

        def release_the_asker(touched: set[str]) -> None:
            if asker and asker.name in touched:  # it cannot stop while it waits for the answer
                answer([])

        asker = self._supervisor.driver_of(caller.incarnation)
        self.begin(answer, refuse, restart_all=request.restart_all, proven=release_the_asker)
        return LATER

    async def _reload(self, told: list[str], restart_all: bool, proven: Callable[[set[str]], None]) -> None:
        supervisor = self._supervisor
        if supervisor.application.state is not State.RUNNING:
            raise Unavailable("MOP has not finished starting")
        old, new = supervisor.config, await self._read()
        _refuse_fixed_keys(old, new)
        supervisor.journal.secrets.learn(new.private_values())
        chosen = self._choose(old, new, restart_all)
        present = [one for one in chosen.changed if one.name not in chosen.absent]
        checks = ImportChecks(supervisor.factory, new, present, self._changes.advance, renewed=chosen.renewed)
        with closing(checks):
            policies = chosen.absent | await self._prove(new, chosen.changed, checks)
            proven(chosen.removed | chosen.renewed | chosen.edited)
            await self._remove(chosen.removed, told)
            supervisor.config, supervisor.reloading = new, True
            checks.adopt()
        supervisor.reconfigured()
        told += _other_changes(old, new)
        errors, left = await self._roll_out(chosen, policies, restart_all, told)
        if left:
            self._keep_tables(old, left)
            errors.insert(0, f"did not get to {', '.join(left)}")
        if restart_all and errors:
            errors[-1] += "\nA replica that restarts gets the code on disk, so mend it or roll it back."
        if errors:
            raise Refused("; ".join([*told, *errors]))

    def _choose(self, old: Config, new: Config, restart_all: bool) -> _Chosen:
        group = self._supervisor.group
        halted = {name for name in self._halted & old.workers.keys() if not group(name).stopped}
        edited = {name for name, one in new.workers.items() if one != old.workers.get(name) or name in halted}
        deployed = {name for name in new.workers if restart_all and self._is_deployed(name)}
        changed = [one for name, one in new.workers.items() if name in edited | deployed]
        absent = {
            one.name: one.policy_before_import()
            for one in changed
            if one.name in edited and one.options.get("replicas") == 0
        }
        renewed = {one.name for one in changed if self._is_renewed(old.workers.get(one.name), one)} | deployed
        return _Chosen(changed, edited, renewed, old.workers.keys() - new.workers.keys(), absent)

    async def _roll_out(
        self, chosen: _Chosen, policies: dict[str, Policy], restart_all: bool, told: list[str]
    ) -> tuple[list[str], list[str]]:
        """One worker after another. Returns the errors, and the workers that a halt has left untouched."""
        errors, left, began = [], order.of_a_change(policies), self._supervisor.loop.now
        while left:
            name = left.pop(0)
            try:
                if name in chosen.edited:
                    await self._apply(name, policies[name], name in chosen.renewed, told)
                else:
                    await self._restart(name, told)
                if restart_all:
                    taken = (one for one in policies if one not in left and one in chosen.renewed)
                    replicas = [it for one in taken for it in self._supervisor.group(one).replicas]
                    self._procedures.halt_if_fallen(replicas, began)
                self._halted.discard(name)
            except Error as error:
                errors.append(str(error))
                if name in chosen.edited or policies[name].is_job:
                    self._halted.add(name)
                if restart_all or policies[name].is_job:
                    break
        return errors, left

    def _is_deployed(self, name: str) -> bool:
        group = self._supervisor.application.groups.get(name)
        return bool(group and group.policy.tier is Tier.USER and not group.is_off)

    def _keep_tables(self, old: Config, names: list[str]) -> None:
        """Of those that a halt has left untouched, so that the next reload finds the same changes."""
        config = self._supervisor.config
        tables = {
            name: old.workers.get(name) if name in names else one for name, one in config.workers.items()
        }
        self._supervisor.config = replace(config, workers={name: one for name, one in tables.items() if one})
        self._supervisor.reconfigured()

    def _is_renewed(self, old: WorkerConfig | None, new: WorkerConfig) -> bool:
        """Whether all its replicas will be new. One that joins others must have the same code as they."""
        if old is None or new.name in self._halted or not old.differs_only_in_replicas(new):
            return True
        return not any(replica.in_service for replica in self._supervisor.group(new.name).replicas)

    async def _remove(self, workers: set[str], told: list[str]) -> None:
        supervisor = self._supervisor
        for names in order.groups({name: supervisor.group(name).policy for name in workers}, order.stop_rank):
            for name in names:
                while any(
                    replica.phase is not Phase.DOWN or replica.wanted
                    for replica in supervisor.group(name).replicas
                ):
                    await self._procedures.stop(name)  # again, if someone has started it meanwhile
                del supervisor.application.groups[name]
                told.append(f"removed {name}")

    async def _read(self) -> Config:
        outcome = await read_the_file(self._supervisor, self._changes)
        if isinstance(outcome, Config | ConfigError):
            self.env_files = outcome.env_files
        if isinstance(outcome, Exception):
            raise Invalid(f"nothing was changed: {outcome}")
        return outcome

    async def _prove(
        self, new: Config, changed: list[WorkerConfig], checks: ImportChecks
    ) -> dict[str, Policy]:
        supervisor = self._supervisor
        while not checks.over:
            await self._changes.next_state()
        workers = described(supervisor, new, checks.workers)
        mistakes = checks.problems or offers.mistakes(workers, new, complete=len(workers) == len(new.workers))
        if shortage := descriptor_shortage(sum(policy.most_replicas for policy, _ in workers.values())):
            mistakes.append(shortage)
        try:
            for worker in changed:
                if worker.listen and not mistakes:
                    supervisor.factory.ports.descriptor(worker.listen)
        except OSError as error:
            mistakes.append(f"{worker.name}.listen: {error.strerror}")
        if mistakes:
            raise Invalid(
                supervisor.journal.secrets.mask(f"nothing was changed: {ConfigError(new.path, mistakes)}")
            )
        return {name: policy for name, (policy, _) in checks.workers.items()}

    async def _restart(self, name: str, told: list[str]) -> None:
        group = self._supervisor.group(name)
        await self._procedures.replace_each(group.replicas, "a restart of every worker was requested")
        told.append(f"{'ran' if group.policy.is_job else 'restarted'} {name}")

    async def _apply(self, name: str, policy: Policy, is_renewed: bool, told: list[str]) -> None:
        application = self._supervisor.application
        if is_new := name not in application.groups:
            application.add(self._supervisor.loop.now, name, replace(policy, replicas=0, range=None))
        group = application.groups[name]
        running = [replica for replica in group.replicas[: policy.most_replicas] if replica.in_service]
        group.stopped, size = False, group.size
        if is_renewed:
            await self._procedures.replace_each(running, "its table or its variables have changed")
        group.policy = replace(group.policy, replicas=policy.replicas, range=policy.range)
        if not (group.pinned and group.size != size):  # as by `mop scale` meanwhile
            size = policy.replicas_from(group.size)
            await self._procedures.scale(
                name, size, pinned=not policy.range, why="" if is_new else "its table has changed"
            )
        told.append(f"{'added' if is_new else 'updated'} {name}")


def _refuse_fixed_keys(old: Config, new: Config) -> None:
    fixed = (field.name for field in fields(Config) if field.name not in _MAY_CHANGE)
    if keys := [_KEY_NAMES.get(key, key) for key in fixed if getattr(old, key) != getattr(new, key)]:
        raise Invalid(f"nothing was changed: {', '.join(keys)} can change only when MOP restarts")


def _other_changes(old: Config, new: Config) -> Iterator[str]:
    if old.routes != new.routes or old.cron_routes != new.cron_routes:
        yield "changed the routes"
    if old.alerts != new.alerts:
        yield "changed the alerts"
    kept = [(old.workers[name], new.workers[name]) for name in old.workers.keys() & new.workers]
    if old.log_file != new.log_file or any(before.log_file != after.log_file for before, after in kept):
        yield "changed the log files"

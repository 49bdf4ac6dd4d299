"""All the drivers of an application, and the core that directs them."""

from collections import defaultdict, deque
from collections.abc import Callable
from random import Random

from ipc import calls
from ipc.status import CodeLine
from mop.config.application import Config
from mop.config.file import ConfigError
from mop.config.own_code import find_line
from mop.core.application import Application, State
from mop.core.effects import Effect
from mop.core.group import Group
from mop.core.replica import Replica
from mop.events.stream import EventStream
from mop.logs.journal import Journal
from mop.loop.loop import Loop
from mop.processes.factory import ProcessFactory
from mop.processes.launcher import descriptor_shortage
from mop.replicas.call_times import CallTimes
from mop.replicas.driver import Driver
from mop.replicas.feeder import Feeder
from mop.replicas.harms import Harms
from mop.replicas.jobs import Job, Source
from worker_runtime.errors import NotFound


class Supervisor:
    def __init__(
        self,
        loop: Loop,
        config: Config,
        events: EventStream,
        journal: Journal,
        factory: ProcessFactory,
        announce: Callable[[State, str], None],
    ) -> None:
        self.loop, self.config, self.journal, self.factory = loop, config, journal, factory
        self._effects: deque[Effect] = deque()
        self.application = Application(
            config.health, self._effects.append, announce, Random(), config.exit_with
        )
        self.sources: list[Source] = []
        self.on_described: list[Callable[[Group, calls.Description], None]] = []
        self.on_reconfigured: list[Callable[[], None]] = []
        self.on_change: list[Callable[[], None]] = [self._release_ports, self._release_templates]
        """Called after some replica or the application has changed state."""
        self.on_work: Callable[[Group], None] = lambda group: None
        """Called when work may be waiting for a worker that follows it."""
        self.descriptions: dict[str, calls.Description] = {}
        self.call_times: defaultdict[str, CallTimes] = defaultdict(CallTimes)
        self.by_incarnation: dict[int, Driver] = {}
        self.in_bulk: dict[Group, list[Feeder]] = {}
        """Those that have sent calls far ahead, and share them with a replica that finds nothing to do."""
        self.events, self.harms = events, Harms(events)
        self.hurried = self.reloading = False
        self._drivers: dict[Replica, Driver] = {}

    def start(self) -> None:
        policies = {name: worker.policy_before_import() for name, worker in self.config.workers.items()}
        self.application.start(self.loop.now, policies)

    def reconfigured(self) -> None:
        for name in self.descriptions.keys() - self.config.workers.keys():
            del self.descriptions[name]
            self.call_times.pop(name, None)
        for listener in self.on_reconfigured:
            listener()

    def _release_ports(self) -> None:
        """After a halted change of `listen`, some replicas still serve the address before."""
        groups, workers = self.application.groups, self.config.workers
        listening = (groups[name] for name in workers if workers[name].listen and name in groups)
        wanted = [self.driver(replica) for group in listening for replica in group.replicas if replica.wanted]
        served = [driver.process.address for driver in wanted if driver.process]
        self.factory.ports.keep_only([*served, *(workers[driver.name].listen for driver in wanted)])

    def _release_templates(self) -> None:
        """A worker that is stopped gives its memory back, and starts again from the code on disk."""
        if not self.reloading or self.application.draining:  # a reload adopts them before it adds replicas
            self.factory.templates.keep_only(
                [name for name, group in self.application.groups.items() if _is_in_use(group)]
            )

    def kill_all(self) -> None:
        self.hurried = True
        self.application.kill_all(self.loop.now)

    def driver(self, replica: Replica) -> Driver:
        if replica not in self._drivers:
            self._drivers[replica] = Driver(self, replica)
        return self._drivers[replica]

    def drivers(self, worker: str | None = None) -> list[Driver]:
        replicas = self.application.replicas() if worker is None else self.group(worker).replicas
        return [self.driver(replica) for replica in replicas]

    def driver_of(self, incarnation: int | None) -> Driver | None:
        return self.by_incarnation.get(incarnation or 0)

    def line_in(self, stack: str, worker: str) -> CodeLine | None:
        """Masked first, or a secret could be cut in two."""
        return find_line(self.journal.secrets.mask(stack), self.config.workers.get(worker))

    def collect_replies(self, incarnation: int) -> None:
        if driver := self.by_incarnation.get(incarnation):
            driver.feeder.collect()

    def is_in_a_step(self, incarnation: int | None) -> bool:
        driver = self.driver_of(incarnation)
        running = driver.replica.slots.running if driver else ()
        return any(isinstance(call, Job) and call.counted_as == "step" for call in running)

    def select(self, name: str) -> list[Driver]:
        """A worker's replicas, or just the one that NAME.REPLICA names."""
        if name not in self.application.groups:
            for driver in self.drivers():
                if str(driver.origin) == name:
                    return [driver]
            if (whole := name.rpartition(".")[0]) in self.application.groups:
                count = len(self.group(whole).replicas)
                raise NotFound(f"there is no replica {name}; {whole} has {count}, numbered from 0")
        return self.drivers(name)

    def group(self, worker: str) -> Group:
        groups = self.application.groups
        if worker not in groups and (whole := worker.rpartition(".")[0]) in groups:
            raise NotFound(f"this takes a worker's name, {whole!r}, not one replica's")
        if worker not in groups:
            raise NotFound(f"there is no worker named {worker!r}; there are: {', '.join(groups)}")
        return groups[worker]

    def forget_removed(self) -> None:
        present = set(self.application.replicas())
        self._drivers = {replica: driver for replica, driver in self._drivers.items() if replica in present}

    def wake(self, worker: str) -> None:
        """Work has come for this worker."""
        if group := self.application.groups.get(worker):
            with_room = []
            for replica in group.replicas:
                if was_free := replica.free:
                    self.driver(replica).feed()
                wants_more = replica.slots.overlapping if was_free else replica.slots.running_low
                if wants_more and replica.has_room(self.loop.now):
                    with_room.append(replica)
            for replica in with_room and sorted(with_room, key=lambda replica: len(replica.calls)):
                replica.ask_for_work()  # at the end of the turn, with whatever else has come by then
            if group.policy.range:
                self.on_work(group)

    def described(self, group: Group, description: calls.Description) -> None:
        worker = self.config.workers[group.name]
        policy = worker.policy(description, self.config.timezone)
        others = sum(other.size for other in self.application.groups.values() if other is not group)
        most = policy.most_replicas
        if most > group.size and (shortage := descriptor_shortage(others + most)):
            raise ConfigError(worker.target, [shortage])
        self.application.described(self.loop.now, group, policy)
        self.descriptions[group.name] = description
        for listener in self.on_described:
            listener(group, description)

    def carry_out_effects(self) -> None:
        while self._effects:
            action, replica, cause = self._effects.popleft()
            self.driver(replica).carry_out(action, cause)

    def settle(self) -> None:
        if self._effects:
            self.carry_out_effects()
        while self.application.advance(self.loop.now):
            for listener in self.on_change:
                self.loop.call(listener)  # a fault in one service must not hold up a stop
            self.carry_out_effects()


def _is_in_use(group: Group) -> bool:
    return any(replica.wanted for replica in group.replicas)

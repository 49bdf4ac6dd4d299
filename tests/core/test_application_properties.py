"""The core against a simulated world, on a fake clock, through seeded sequences of mishaps."""

from collections import deque
from dataclasses import dataclass, field
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from mop.core.application import TRANSITIONS, Application, State
from mop.core.calls import Call, Kind
from mop.core.effects import Cause, Do, Reason
from mop.core.order import longest_stop, start_rank, stop_rank
from mop.core.policy import HealthPolicy, Policy
from mop.core.replica import WAIT_AFTER_KILL, Phase


@dataclass
class Process:
    request: object = "import"
    aside: bool = False
    exited: bool = False
    doomed: bool = False
    heard: list = field(default_factory=list)


class World:
    def __init__(self, policies):
        self.now, self.effects, self.states = 0.0, deque(), [State.INITIALIZING]
        self.processes, self.timers, self.started, self.cycles = {}, {}, set(), 0
        self.completed = set()
        self.app = Application(HealthPolicy(), self.effects.append, self._announce, Random(0))
        self.app.start(self.now, policies)
        self.settle()

    def _announce(self, state, why):
        assert state in TRANSITIONS[self.states[-1]]
        self.states.append(state)

    def settle(self):
        for _ in range(2):
            while self.effects:
                self._carry_out(*self.effects.popleft())
            self.app.advance(self.now)
        assert not self.effects

    def _carry_out(self, action, replica, cause):
        process = self.processes.get(replica)
        if action is Do.LAUNCH:
            assert process is None, "two live processes for one replica"
            assert not self.app.draining, "a restart during the stop"
            self.processes[replica] = Process()
        elif action is Do.ARM:
            self.timers[replica] = replica.next_deadline()
        elif action is Do.FEED:
            replica.feed_pending = False
            if replica.free and replica.cycle_due(self.now):
                assert not self.app.draining, "a new cycle during the stop"
                replica.send(self.now, Call("do_work", replica.policy.work_timeout, Kind.CYCLE))
                self._send(process, "work")
                self.cycles += 1
            self.timers[replica] = replica.next_deadline()
        elif action in (Do.INITIALIZE, Do.START, Do.CHECK, Do.STOP):
            if action is Do.INITIALIZE:
                self._check_start_order(replica)
            self._send(process, action)
        elif action is Do.CHECK_ASIDE:
            assert not process.aside, "two requests on the health lane"
            process.aside = True
        elif action is Do.TERMINATE and self.app.draining and not (replica.cause or replica.ending):
            self._check_stop_order(replica)
        elif action in (Do.KILL, Do.TERMINATE_AT_ONCE):
            process.doomed = True
        elif action is Do.REPORT_COMPLETION:
            assert process is None, "a completed replica with a process"
            self.completed.add(replica)
        elif action is Do.ABANDON:
            self.vanish(replica)

    def _send(self, process, request):
        assert process.request is None, "calls overlap"
        assert Do.STOP not in process.heard, "a call after stop"
        assert request in ("work", Do.CHECK) or request not in process.heard, "a hook ran twice"
        process.request = request
        process.heard.append(request)

    def _check_start_order(self, replica):
        for other in self.app.replicas():
            assert other.group.described, "initialize before every import"
            if start_rank(other.policy) < start_rank(replica.policy):
                assert other in self.started
                assert not other.policy.is_job or other in self.completed

    def _check_stop_order(self, replica):
        if Do.INITIALIZE in self.processes[replica].heard:
            assert all(stop_rank(other.policy) >= stop_rank(replica.policy) for other in self.processes)

    def reply(self, replica, good):
        process = self.processes.get(replica)
        if process is None or process.exited or process.request is None:
            return
        if process.doomed or process.request is Do.STOP:
            self.exit(replica, 0 if good and not process.doomed else 1)
            return
        request, process.request = process.request, None
        if request is Do.CHECK:
            replica.check_answered(self.now, good, "", aside=False)
        elif request == "work":
            replica.cycle_ended(self.now, again=False, status=int(not good))
            replica.call_ended(self.now)
        elif not good:
            replica.hook_failed(self.now, "boom", "")
        else:
            if request == "import":
                self.app.described(self.now, replica.group, replica.policy)
            if request is Do.START:
                self.started.add(replica)
            replica.hook_done(self.now)

    def reply_aside(self, replica, good):
        process = self.processes.get(replica)
        if process and process.aside and not process.exited:
            process.aside = False
            replica.check_answered(self.now, good, "", aside=True)

    def exit(self, replica, status=1):
        if (process := self.processes.get(replica)) and not process.exited:
            process.exited = True
            replica.exited(self.now, "exited", status=status)

    def vanish(self, replica):
        if replica in self.processes:
            self.exit(replica)
            while self.effects:
                self._carry_out(*self.effects.popleft())
            del self.processes[replica]
            replica.gone(self.now)

    def pass_time(self, seconds):
        end = self.now + seconds
        while due := [(at, replica) for replica, at in self.timers.items() if at is not None and at <= end]:
            at, replica = min(due, key=lambda entry: entry[0])
            self.now, self.timers[replica] = max(self.now, at), None
            replica.on_time(self.now)
            self.settle()
        self.now = end

    def behave(self):
        """Every process does the next right thing."""
        for replica, process in list(self.processes.items()):
            self.reply_aside(replica, True)
            self.vanish(replica) if process.exited or process.doomed else self.reply(replica, True)
            self.settle()

    def happen(self, event, pick, good):
        replicas = list(self.app.replicas())
        replica = replicas[pick % len(replicas)]
        match event:
            case "behave":
                self.behave()
            case "reply":
                self.reply(replica, good)
            case "aside":
                self.reply_aside(replica, good)
            case "crash":
                self.exit(replica)
            case "vanish":
                self.vanish(replica)
            case "signal" if replica in self.processes:
                replica.signalled(self.now)
            case "restart" if self.app.state is State.RUNNING and replica.wanted:
                replica.replace(self.now, Cause(Reason.REQUESTED, ""))
            case "round":
                for each in replicas:
                    each.health_round(self.now, computing=good)
            case "half":
                for each in replicas:
                    each.half_round()
            case "time":
                self.pass_time([0.01, 0.3, 6, 25][pick % 4])
        self.settle()


policies = st.dictionaries(
    st.sampled_from("abcd"),
    st.builds(
        Policy,
        replicas=st.integers(1, 2),
        start_priority=st.integers(-1, 1),
        stop_priority=st.integers(-1, 1),
        interval=st.sampled_from([0, 5]),
        passive=st.booleans(),
        enabled=st.sampled_from([True, True, False]),
        work_timeout=st.sampled_from([None, 3]),
        critical=st.sampled_from([False, False, True]),
        max_restarts=st.integers(0, 2),
        max_cycles=st.sampled_from([None, 1, 3]),
    ),
    min_size=1,
)
_KINDS = [
    "behave",
    "behave",
    "reply",
    "aside",
    "crash",
    "vanish",
    "signal",
    "restart",
    "round",
    "half",
    "time",
]
mishaps = st.lists(
    st.tuples(st.sampled_from(_KINDS), st.integers(0, 7), st.booleans()), min_size=10, max_size=80
)


def run(policies, head_start, mishaps):
    world = World(policies)
    for _ in range(head_start):
        world.behave()
    for mishap in mishaps:
        world.happen(*mishap)
    return world


@settings(max_examples=300)
@given(policies, st.integers(0, 10), mishaps, st.booleans())
def test_shutdown_always_ends_in_order_and_in_time(policies, head_start, mishaps, processes_obey):
    world = run(policies, head_start, mishaps)
    world.app.shut_down("")
    world.settle()
    if processes_obey:
        for _ in range(50):
            world.behave()
    else:
        world.pass_time(longest_stop(policies) + WAIT_AFTER_KILL * len(policies) + 1)
    assert world.app.finished
    assert not world.processes
    assert world.app.state in (State.SHUTDOWN, State.ERROR)


@settings(max_examples=300)
@given(policies, mishaps)
def test_once_the_mishaps_end_every_replica_gets_well_and_cycles_again(policies, mishaps):
    lenient = {
        name: Policy(**vars(policy) | {"critical": False, "max_cycles": None})
        for name, policy in policies.items()
    }
    world = run(lenient, 10, mishaps)
    for _ in range(60):
        world.behave()
        world.happen("round", 0, False)
        world.behave()
        world.behave()
        world.pass_time(2)
    assert world.app.healthy(world.now)
    assert all(replica.phase is Phase.RUNNING for replica in world.app.replicas())
    before = world.cycles
    world.behave()
    world.pass_time(6)
    assert (world.cycles > before) == any(policy.scheduled for policy in policies.values())


@settings(max_examples=300)
@given(policies, st.sets(st.sampled_from("abcd"), min_size=1), st.integers(0, 10), mishaps)
def test_a_start_with_jobs_runs_only_once_all_have_completed_and_otherwise_ends(
    policies, jobs, head_start, mishaps
):
    policies = {
        name: Policy(**vars(policy) | {"once": name in jobs, "passive": False, "critical": False})
        for name, policy in policies.items()
    }
    world = run(policies, head_start, mishaps)
    for _ in range(60):
        world.behave()
        world.pass_time(0.1)
    of_jobs = {replica for replica in world.app.replicas() if replica.policy.is_job}
    if State.RUNNING in world.states:
        assert world.completed == of_jobs
        assert not of_jobs & world.processes.keys()
    elif world.app.state is not State.STARTING:
        assert (world.app.state, world.app.exit_status, world.processes) == (State.ERROR, 1, {})
    else:
        assert any(replica.phase is Phase.BACKOFF for replica in world.app.replicas())


def test_a_second_start_does_nothing():
    world = World({"a": Policy()})
    world.app.start(0, {"b": Policy()})
    assert list(world.app.groups) == ["a"]


def test_five_failed_monitoring_rounds_in_a_row_are_an_error():
    world = run({"a": Policy()}, 5, [])
    for succeeded in [False] * 4 + [True] + [False] * 4:
        world.app.monitored(succeeded)
    assert world.app.state is State.RUNNING
    world.app.monitored(False)
    assert (world.app.state, world.app.exit_status) == (State.ERROR, 1)

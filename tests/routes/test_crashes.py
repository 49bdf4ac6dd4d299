"""MOP is killed at each point that matters, and at random, and loses no run."""

import contextlib
import itertools
import os
import random
import signal
import sys

import pytest
from support import until
from support.rabbit import Cluster, Namespace

import mop
from mop.engines.rabbitmq.amqp.queues import Queues

CONFIG = """
workers.w = { target = "app:W", replicas = 2, stop_timeout = 1 }
routes.r.steps = ["one", { step = "side", mode = "detached" }, "two"]
"""
CODE = """
class W(mop.Worker):
    @mop.step(attempts=100, backoff=0.01)
    def one(self, n): mark("one", n=n); time.sleep(0.002); return [n]
    @mop.step(attempts=100, backoff=0.01)
    def side(self, payload): mark("side", n=payload[0])
    @mop.step(attempts=100, backoff=0.01)
    def two(self, payload): mark("two", n=payload[0]); return payload[0] + 1
"""

# Runs MOP with one of its methods changed to kill it, at the nth call that counts, before or after.
BOOBY_TRAP = """
import importlib, itertools, os, sys
module, kind, method, nth, when = sys.argv[1:6]
del sys.argv[1:6]
owner = getattr(importlib.import_module(module), kind)
original, calls = getattr(owner, method), itertools.count(1)
def trapped(self, first, *rest):
    counts = method != "_commit" or any(word in repr(job[0]) for job in first for word in ("_write", "_update", "start"))
    due = counts and next(calls) == int(nth)
    if due and when == "before": os.kill(os.getpid(), 9)
    result = original(self, first, *rest)
    if due and method == "acknowledge":  # once it has been written to the socket
        self._connection.loop.timer(lambda: os.kill(os.getpid(), 9)).after(0.001)
    elif due: os.kill(os.getpid(), 9)
    return result
setattr(owner, method, trapped)
from mop.cli import main
main()
"""
COMMIT = ("mop.state.database", "Database", "_commit")
CONFIRM = ("mop.engines.rabbitmq.amqp.publisher", "Publisher", "_on_confirm")
ACKNOWLEDGE = ("mop.engines.rabbitmq.amqp.connection", "Channel", "acknowledge")


def all_end(app, accepted):
    assert {n: app.client.routes.get(str(n)).wait(60) for n in accepted} == {n: n + 1 for n in accepted}
    until(lambda: {mark["n"] for mark in app.marks("side")} >= set(accepted), "the detached steps")
    order = [(mark["what"], mark["n"]) for mark in app.marks()]
    first = {step: index for index, step in reversed(list(enumerate(order)))}
    assert all(first["one", n] < first["two", n] for n in accepted)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("broker", "point"),
    [("sqlite", COMMIT), ("rabbitmq", COMMIT), ("rabbitmq", CONFIRM), ("rabbitmq", ACKNOWLEDGE)],
    indirect=["broker"],
    ids=["sqlite-commit", "rabbitmq-commit", "confirm", "acknowledgement"],
)
def test_a_kill_at_each_commit_confirm_and_acknowledgement_loses_nothing(app, broker, point, when):
    app.write(broker + CONFIG, CODE)
    for nth in itertools.count(1):
        app.start(command=[sys.executable, "-c", BOOBY_TRAP, *point, str(nth), when])
        with contextlib.suppress(mop.Unavailable):
            app.client.routes.start("r", nth, run_id=str(nth)).wait(30)
            until(lambda n=nth: app.process.poll() or any(mark["n"] == n for mark in app.marks("side")))
        if app.stop() == 0:
            break
        app.start().client.routes.start("r", nth, run_id=str(nth))  # as a caller whose start raised would
        all_end(app, [nth])
        assert app.stop() == 0
    assert nth > 2, "the trap never sprang"


def start_some(app, numbers, accepted):
    for n in itertools.islice(numbers, 15):
        try:
            app.client.routes.start("r", n, run_id=str(n))
        except mop.Unavailable:
            return
        accepted.append(n)


def with_delay_queues(node):
    """Made beforehand: a queue that RabbitMQ 4.0 is making when it is killed never gets a leader."""
    space = Namespace(node)
    with node.channel() as channel:
        for step, delay in itertools.product(["one", "side", "two"], [0.01, 0.02, 0.04]):
            queue = Queues(space.name).delay(step, delay)
            channel.queue_declare(queue.name, durable=True, arguments=queue.arguments)
    return space.config


@pytest.mark.parametrize("engine", ["sqlite", "rabbitmq"])
def test_r1_every_accepted_run_ends_through_random_kills(app, engine):
    with Cluster() if engine == "rabbitmq" else contextlib.nullcontext() as cluster:
        app.start((with_delay_queues(cluster.nodes[0]) if cluster else "") + CONFIG, CODE)
        chance, numbers, accepted = random.Random(1), itertools.count(), []
        victims = ["worker", "parent"] * 5
        chance.shuffle(victims)
        for victim in [*victims[:7], *["broker"] * bool(cluster), *victims[7:]]:
            start_some(app, numbers, accepted)
            if victim == "parent":
                app.kill()
                app.start()
            elif victim == "broker":
                cluster.nodes[0].kill()
                cluster.nodes[0].launch()
                cluster.nodes[0].wait_until_up()
            elif pid := chance.choice(app.replicas("w"))["pid"]:
                os.kill(pid, signal.SIGKILL)
        assert len(accepted) > 100
        all_end(app, accepted)
        assert app.stop() == 0


def test_a_step_that_kills_mop_every_time_fails_in_the_end_and_alone(app, broker):
    code = """
    class W(mop.Worker):
        @mop.step
        def one(self, n):
            mark("one", n=n)
            if n == 0: wait_for("go"); os.kill(self.supervisor.status()["pid"], 9); self.wait(60)
    """
    fewer = "from mop.route_model import advance; advance.MOST_DEATHS = 3; from mop.cli import main; main()"
    command = [sys.executable, "-c", fewer]
    app.start(broker + 'workers.w.target = "app:W"\nroutes.r.steps = ["one"]', code, command=command)
    poison, *others = app.client.routes.start_many("r", range(4))
    app.open("go")

    def settled():
        if app.process.poll() is not None:
            app.launch(command)
        with contextlib.suppress(mop.Unavailable):
            return poison.status() == "failed"

    until(settled)
    assert [run.wait(30) for run in others] == [1, 2, 3]
    assert sum(mark["n"] == 0 for mark in app.marks()) in (3, 4)

import asyncio
import os
import signal
import sys

import pytest
from support import until_reached

SUBSCRIBER = """
class W(mop.Worker):
    def initialize(self): self.seen = []
    @mop.on("one")
    def one(self, value):
        self.seen.append(value[0])
        time.sleep(value[1])
    @mop.on("all", broadcast=True)
    def all(self, value): self.one(value)
    def get_stats(self): return {"seen": len(self.seen), "in_order": self.seen == sorted(self.seen)}
    @mop.action
    def flood(self, count):
        for number in range(count): self.bus.publish("one", [number, 0, bytes(1_000_000)])
"""
ONE = '[workers.w]\ntarget = "app:W"\n'
# How much of a burst gets through Redis in the usual 20 s depends on how busy the machine is.
PATIENT = """
from mop.services.bus import redis_bus
redis_bus._LONGEST_WAIT_IN_LINE *= 30
from mop.cli import main
main()
"""


@pytest.fixture(params=["memory", "redis"])
def bus(request):
    return request.getfixturevalue("redis_server").config() if request.param == "redis" else ""


def assert_all_arrive(app, count):
    assert app.worker("w")["events"]["dropped"] == 0
    until_reached(count, lambda: min(it["stats"].get("seen", 0) for it in app.replicas("w")), "events")
    assert {(it["stats"]["seen"], it["stats"]["in_order"]) for it in app.replicas("w")} == {(count, True)}
    assert not app.events("events_dropped")


def test_a_burst_of_small_events_arrives_whole_and_in_order(app, bus):
    app.start(bus + ONE, SUBSCRIBER, checks=0.5, command=[sys.executable, "-c", PATIENT])
    publish = app.client.aio.bus.publish

    async def burst():
        await asyncio.gather(*(publish("one", [number, 0]) for number in range(25_000)))

    asyncio.run(burst())
    assert_all_arrive(app, 25_000)


@pytest.mark.parametrize(("topic", "replicas"), [("one", 1), ("all", 2)])
def test_a_publisher_is_slowed_to_the_pace_of_a_subscriber_that_advances(app, bus, topic, replicas):
    app.start(f"{bus}{ONE}replicas = {replicas}", SUBSCRIBER, checks=0.5)
    for number in range(50):
        app.client.bus.publish(topic, [number, 0.1, bytes(3_000_000)])
    assert app.worker("w")["events"]["waiting"] <= 22
    assert_all_arrive(app, 50)


def test_a_burst_reaches_another_instance_whole(make_app, redis_server):
    here, there = (make_app(name).start(redis_server.config() + ONE, SUBSCRIBER, checks=0.5) for name in "ab")
    for number in range(12_000):
        here.client.bus.publish("one", [number, 0])
    assert_all_arrive(there, 12_000)


def test_a_publisher_is_let_go_when_its_subscriber_stalls(app):
    code = "class W(mop.Worker):\n    @mop.on('one')\n    def one(self, value): self.wait(600)"
    bus = app.start(ONE, code, checks=600).client.aio.bus

    async def burst():
        await asyncio.gather(*(bus.publish("one", bytes(7_000_000)) for _ in range(12)))

    asyncio.run(burst())
    assert app.worker("w")["events"] == {"waiting": 9, "dropped": 2, "errors": 0}
    app.wait_for_event("events_dropped", "w")


def test_a_worker_that_floods_itself_drops_the_oldest_and_every_loss_is_logged(app, bus):
    app.start(bus + ONE, SUBSCRIBER, checks=600).client.call("w", "flood", {"count": 80})
    assert app.wait_for_worker("w", lambda it: not it["events"]["waiting"])["events"]["dropped"] == 13
    assert app.stop() == 0
    assert sum(line["count"] for line in app.events("events_dropped", "w")) == 13


FRAGILE = """
import signal, sys
from ipc.memory_file import MemoryFile
class W(mop.Worker):
    work_timeout = 3
    def initialize(self):
        self.seen = os.open("seen", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        wait_for("ready")
    @mop.on("one")
    def one(self, value):
        number, trouble = value
        os.write(self.seen, b"%d " % number)
        if trouble: mark("trouble", in_a_series=MemoryFile.count > 0)
        if trouble == "die": os.kill(os.getpid(), signal.SIGKILL)
        if trouble == "exit": sys.exit(3)
        if trouble == "raise": raise ValueError
        if trouble == "dawdle": time.sleep(0.02)
        if trouble == "hang": self.stopping.wait(60)
        if trouble == "last": mark("last")
    @mop.on("all", broadcast=True)
    def all(self, value): self.one(value)
"""


def test_quick_events_that_go_as_one_call_each_begin_once_and_in_order_whatever_befalls_one(app):
    troubles = {150: "raise", 350: "die", 551: "dawdle", 752: "exit", 1153: "die", 1354: "hang", 1999: "last"}
    app.write(ONE, FRAGILE).open("ready")
    app.start().close("ready")
    os.kill(app.wait_for_worker("w", lambda it: not it["call"])["pid"], signal.SIGKILL)
    app.wait_for_worker("w", lambda it: it["call"] == "initialize")
    for number in range(2000):
        is_broadcast = 1000 <= number < 1200 or number % 97 == 0
        app.client.bus.publish("all" if is_broadcast else "one", [number, troubles.get(number)])
    app.open("ready")
    app.wait_for_marks("last")
    assert (app.folder / "seen").read_text().split() == list(map(str, range(2000)))
    assert any(mark["in_a_series"] for mark in app.marks("trouble"))
    assert app.worker("w")["events"]["waiting"] == 0

"""The events of a burst go to their worker together, and so do the calls that wait for Redis."""

import asyncio
from decimal import Decimal
from types import SimpleNamespace
from unittest import mock

from support import until

import mop
from ipc import calls
from ipc.memory_file import MemoryFile
from mop.core.mailbox import Letter, Mailbox
from mop.loop.loop import Timer
from mop.replicas.call_times import CallTimes
from mop.replicas.feeder import Feeder
from mop.services.bus.bursts import Bursts
from mop.services.bus.jobs import EventJob, Series

SUBSCRIBER = """
class W(mop.Worker):
    seen = []
    @mop.on("news")
    def news(self, number):
        self.seen.append(number)
        if number == 499: mark("last", seen=self.seen)
"""


class FalseLoop:
    now, queue_timer = 1.0, staticmethod(lambda due, timer: None)

    def soon(self, callback):
        callback()

    def timer(self, callback):
        self.only_timer = Timer(self, callback)
        return self.only_timer


def test_only_a_burst_waits_and_a_publisher_that_awaits_each_event_is_seldom_delayed():
    loop, woken = FalseLoop(), []
    bursts = Bursts(SimpleNamespace(loop=loop, wake=woken.append))

    def wakes(events, gap, workers="w", awaited=False):
        woken.clear()
        delays = 0
        for _ in range(events):
            loop.now += gap
            for worker in workers:
                bursts.wake(worker)
            if awaited and bursts.gathered:
                loop.now, delays = loop.only_timer.due, delays + 1
                loop.only_timer.expire(loop.now)
        return len(woken), delays

    assert wakes(100, 0.01, workers=list(map(str, range(50)))) == (5000, 0)
    assert wakes(1000, 0.00003)[0] < 100
    loop.only_timer.expire(loop.now + 1)
    count, delays = wakes(1000, 0.0001, awaited=True)
    assert count == 1000
    assert delays < 10


def test_calls_that_share_a_trip_to_redis_have_their_own_results(app, redis_server):
    client = app.start(redis_server.config() + 'workers.w.target = "app:W"', SUBSCRIBER).client
    bus, edges = (
        client.aio.bus,
        [0, -1, 2**31, 2**32, -(2**32), 2**51, 2**53, -(2**53), 2**63 - 1, 2**70, 0.5],
    )
    redis_server.client.hset("mop:shop:key:hash", "a", 1)

    async def together(calls):
        return await asyncio.gather(*calls, return_exceptions=True)

    for step in (1, -1, 2**32 - 1, -(2**40), 2**53 + 1):
        asyncio.run(together(bus.put(str(edge), edge) for edge in edges))
        sums = asyncio.run(together(bus.increment(str(edge), step) for edge in edges * 2))
        assert sums == [edge + step for edge in edges] + [edge + step + step for edge in edges]
    client.bus.put("a", Decimal(1))
    found = asyncio.run(together(map(bus.get, ["a", "hash", "absent"] * 20)))
    assert list(map(type, found)) == [Decimal, mop.Unavailable, type(None)] * 20
    client.bus.put("brief", 1, ttl=100)
    assert client.bus.increment("brief") == 2
    assert redis_server.client.ttl("mop:shop:key:brief") > 0
    asyncio.run(together(bus.publish("news", number) for number in range(250)))
    for number in range(250, 500):
        client.bus.publish("news", number)
    assert until(lambda: app.marks("last"))[0]["seen"] == list(range(500))


def test_the_times_of_series_are_not_kept_by_their_countless_topics():
    times, mailbox, nobody = CallTimes(), Mailbox(), mock.Mock()
    nobody.audience.return_value.methods.return_value = ["handle"], ("handle",)
    supervisor = SimpleNamespace(loop=FalseLoop(), call_times={nobody.name: times})
    feeder = Feeder(supervisor, nobody)
    for number in range(50):
        first = EventJob(nobody, mailbox, nobody, Letter.of(number, f"order.{number}", b""), False)
        feeder._settle(Series(first, [], MemoryFile.empty(), nobody), calls.Done(), None, 0.001)
    assert sum(times.by_name["event", "handle"].counts) == 50
    assert len(times.by_key) <= 1

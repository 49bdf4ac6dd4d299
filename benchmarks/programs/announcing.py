"""Uses the keys of `bus`, and then publishes to another process: as workers, or as a script with redis-py.

The subscriber times the events, so each counts only once it is handled.
"""

import asyncio
import time
from collections.abc import Callable

from reporting import report

import mop

SECONDS, TOGETHER = 0.5, 100
VALUE, LAST = b"x" * 100, b"last"


def rate(call: Callable[[], object]) -> float:
    calls, began = 0, time.monotonic()
    while (elapsed := time.monotonic() - began) < SECONDS:
        call()
        calls += 1
    return calls / elapsed


def measure(
    put: Callable[[str, bytes], object],
    get: Callable[[str], object],
    increment: Callable[[str], object],
    publish: Callable[[str, bytes], object],
    publish_together: Callable[[], object],
) -> None:
    report("put", rate(lambda: put("key", VALUE)))
    report("get", rate(lambda: get("key")))
    report("increment", rate(lambda: increment("counter")))
    for call in (lambda: publish("news", VALUE), publish_together):
        rate(call)
        publish("news", LAST)


class Count:
    events, began = 0, 0.0

    def add(self, value: bytes) -> None:
        if value == LAST:
            report("events", self.events / (time.monotonic() - self.began))
            self.events = 0
        else:
            self.began = self.began if self.events else time.monotonic()
            self.events += 1


class Publisher(mop.Worker):
    interval = "1h"

    async def publish_together(self) -> None:
        await asyncio.gather(*(self.aio.bus.publish("news", VALUE) for _ in range(TOGETHER)))

    def do_work(self) -> None:
        bus = self.bus
        with asyncio.Runner() as runner:
            measure(bus.put, bus.get, bus.increment, bus.publish, lambda: runner.run(self.publish_together()))


class Subscriber(mop.Worker):
    count = Count()

    @mop.on("news")
    def news(self, value: bytes) -> None:
        self.count.add(value)


if __name__ == "__main__":
    import os

    import redis

    subscription = redis.Redis(unix_socket_path="redis.sock").pubsub()
    subscription.subscribe("news")
    subscription.get_message(timeout=None)
    if os.fork():
        count = Count()
        for message in subscription.listen():
            count.add(message["data"])
    client = redis.Redis(unix_socket_path="redis.sock", single_connection_client=True)

    def publish_together() -> None:
        pipeline = client.pipeline(transaction=False)
        for _ in range(TOGETHER):
            pipeline.publish("news", VALUE)
        pipeline.execute()

    measure(client.set, client.get, client.incr, client.publish, publish_together)
    os._exit(0)  # the subscription is the other process's to close

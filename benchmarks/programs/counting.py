"""Reads a counter and then increments it, a call at a time: in `shared` as a worker, in Redis as a script."""

import time
from collections.abc import Callable

from reporting import METER_SECONDS, report

import mop

WARM_UP_CALLS = 1000


def measure(get: Callable[[str], object], increment: Callable[[str], int]) -> None:
    for _ in range(WARM_UP_CALLS):
        increment("counter")
    for name, call in (("get", get), ("increment", increment)):
        calls, began = 0, time.monotonic()
        while (elapsed := time.monotonic() - began) < METER_SECONDS:
            call("counter")
            calls += 1
        report(name, calls / elapsed)
    report("lost", WARM_UP_CALLS + calls + 1 - increment("counter"))


class Worker(mop.Worker):
    interval = "1h"

    def do_work(self) -> None:
        measure(self.shared.get, self.shared.increment)


if __name__ == "__main__":
    import redis
    from redis.utils import HIREDIS_AVAILABLE

    assert HIREDIS_AVAILABLE
    # One connection of its own spares each call the trip through the pool.
    client = redis.Redis(unix_socket_path="redis.sock", single_connection_client=True)
    measure(client.get, client.incr)

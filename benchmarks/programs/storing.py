"""Reads `store` and `shared` a call at a time. Writes to `store` as a worker, or to diskcache as a script."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path

from reporting import report

import mop

SECONDS, TURNS = 1.0, 10
KEYS, BATCH, VALUE = 40_000, 1000, b"x" * 400  # eight times the database's cache
KEYS_WRITTEN, WARM_UP_WRITES = 500, 1000


class Reader(mop.Worker):
    interval = "1h"

    async def fill(self, keys: list[str]) -> None:
        for space, first in itertools.product((self.aio.shared, self.aio.store), range(0, KEYS, BATCH)):
            await asyncio.gather(*(space.put(key, VALUE) for key in keys[first : first + BATCH]))

    def do_work(self) -> None:
        asyncio.run(self.fill([f"key/{n}" for n in range(KEYS)]))
        for keys in (["key/0"], [f"key/{n * 7919 % KEYS}" for n in range(KEYS)]):
            next_key, calls = itertools.cycle(keys).__next__, {self.store: 0, self.shared: 0}
            for _, space in itertools.product(range(TURNS), calls):
                until = time.monotonic() + SECONDS / TURNS
                while time.monotonic() < until:
                    assert space.get(next_key()) == VALUE
                    calls[space] += 1
            for count in calls.values():
                report("rate", count / SECONDS)


def write(put: Callable[[str, object], object], writers: int) -> None:
    """Each write changes its value. The warm-up grows the write-ahead log to its full size."""
    name, numbers = os.getpid(), itertools.count()
    for number in itertools.islice(numbers, WARM_UP_WRITES // writers):
        put(f"{name}/{number % KEYS_WRITTEN}", b"%0100d" % number)
    Path(f"{name}.ready").touch()
    while len(list(Path().glob("*.ready"))) < writers:
        time.sleep(0.001)
    calls, began = 0, time.monotonic()
    while (elapsed := time.monotonic() - began) < SECONDS:
        number, calls = next(numbers), calls + 1
        put(f"{name}/{number % KEYS_WRITTEN}", b"%0100d" % number)
    report("rate", calls / elapsed)


class Writer(mop.Worker):
    interval = "1h"

    def do_work(self) -> None:
        write(self.store.put, self.settings["writers"])


if __name__ == "__main__":
    import sys

    import diskcache

    cache = diskcache.Cache("cache", sqlite_synchronous=2, eviction_policy="none", cull_limit=0)
    write(cache.set, int(sys.argv[1]))

"""Calls a function that does nothing: as a worker, as an outside client, or through a pool."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

from reporting import report

import mop

SECONDS, IN_TURN, IN_FLIGHT = 1.0, 100, 500


class Callee(mop.Worker):
    @mop.action
    def nothing(self) -> None:
        pass


class Caller(mop.Worker):
    interval = "1h"

    async def do_work(self) -> None:
        await measure(self.supervisor)


def nothing(item: object = None) -> None:
    pass


async def measure_rate(name: str, calls: int, make_them: Callable[[], Awaitable[object]]) -> None:
    await make_them()
    made, began = 0, time.monotonic()
    while (elapsed := time.monotonic() - began) < SECONDS:
        await make_them()
        made += calls
    report(name, made / elapsed)


async def measure_in_turn(call: Callable[[], object], awaited_call: Callable[[], Awaitable[object]]) -> None:
    async def plain() -> None:
        for _ in range(IN_TURN):
            call()

    async def awaited() -> None:
        for _ in range(IN_TURN):
            await awaited_call()

    await measure_rate("plain", IN_TURN, plain)
    await measure_rate("awaited", IN_TURN, awaited)


async def measure(client: Any) -> None:
    def call() -> Any:
        return client.aio.call("callee", "nothing")

    await measure_in_turn(lambda: client.call("callee", "nothing"), call)
    await measure_rate("many", IN_FLIGHT, lambda: asyncio.gather(*[call() for _ in range(IN_FLIGHT)]))


async def outside() -> None:
    with mop.connect("mop.toml") as client:
        while True:
            with contextlib.suppress(mop.Unavailable):
                client.call("callee", "nothing")
                break
            time.sleep(0.05)
        await measure(client)


async def pool(processes: int) -> None:
    from multiprocessing import Pool

    async def mapped() -> None:
        list(workers.imap(nothing, range(IN_FLIGHT), chunksize=1))

    def call() -> asyncio.Future[None]:
        done = loop.create_future()
        workers.apply_async(nothing, callback=lambda it: loop.call_soon_threadsafe(done.set_result, it))
        return done

    loop = asyncio.get_running_loop()
    with Pool(processes) as workers:
        await measure_in_turn(lambda: workers.apply(nothing), call)
        await measure_rate("many", IN_FLIGHT, mapped)


async def executor(processes: int) -> None:
    from concurrent.futures import ProcessPoolExecutor

    def call() -> asyncio.Future[None]:
        return loop.run_in_executor(workers, nothing)

    loop = asyncio.get_running_loop()
    with ProcessPoolExecutor(processes) as workers:
        await measure_in_turn(lambda: workers.submit(nothing).result(), call)
        await measure_rate("many", IN_FLIGHT, lambda: asyncio.gather(*[call() for _ in range(IN_FLIGHT)]))


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*map(int, sys.argv[2:])))

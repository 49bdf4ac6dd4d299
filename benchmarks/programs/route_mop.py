"""The three-step route on MOP."""

import contextlib
import functools
import time

from stepping import step

import mop

BATCH = 10_000


class Worker(mop.Worker):
    @mop.step
    def first(self, run: int) -> None:
        step(0, run)

    @mop.step
    def second(self, run: int) -> None:
        step(1, run)

    @mop.step
    def third(self, run: int) -> None:
        step(2, run)


@functools.cache
def routes():
    client = mop.connect()
    while True:
        with contextlib.suppress(mop.Unavailable):
            if client.status()["state"] == "RUNNING":
                return client.routes
        time.sleep(0.05)


def start(runs: range) -> None:
    for offset in range(0, len(runs), BATCH):
        routes().start_many("route", runs[offset : offset + BATCH])

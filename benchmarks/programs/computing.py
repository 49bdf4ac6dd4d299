"""Pure Python arithmetic, in cycles of some tens of milliseconds. As a script: two bare processes."""

import os

from reporting import Meter

import mop


def compute() -> int:
    return sum(number * number % 7 for number in range(1_000_000))


class Worker(mop.Worker):
    interval = 0

    def start(self) -> None:
        self.meter = Meter()

    def do_work(self) -> None:
        compute()
        self.meter.tick()


if __name__ == "__main__":
    os.fork()
    meter = Meter()
    while True:
        compute()
        meter.tick()

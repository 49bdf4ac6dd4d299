"""How a program tells the benchmark what happened. Imports nothing that would make a worker heavier."""

import os
import time

METER_SECONDS = 5


def report(event: str, value: float = 0) -> None:
    # Linux has one monotonic clock for all processes, and a short write to a pipe is atomic.
    line = f"{event} {os.getpid()} {time.monotonic()} {value}\n"
    with open("reports", "wb", buffering=0) as pipe:
        pipe.write(line.encode())


class Meter:
    """Reports, once, how many times a second `tick` is called."""

    def __init__(self) -> None:
        self._ticks = 0
        self._began = time.monotonic()
        self._reported = False

    def tick(self) -> None:
        self._ticks += 1
        elapsed = time.monotonic() - self._began
        if elapsed >= METER_SECONDS and not self._reported:
            self._reported = True
            report("rate", self._ticks / elapsed)

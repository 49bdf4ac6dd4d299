"""The step that every contender's route runs three times, and the ways to time it.

A step only writes the time into a file that all processes have mapped. While the gate is shut it waits,
so that runs can be stored, and workers can start, before the clock does.
"""

import glob
import mmap
import os
import random
import time
from collections.abc import Callable
from statistics import median

from reporting import report

STEPS, PROCESSES = 3, 2
MOST_RUNS = 2_000_000
IDLE_RUNS = 9
STRETCH_RUNS = 5000

Start = Callable[[range], object]
"""Stores a run for each number, with that number as its payload."""

with open("stamps", "a+b") as _file:
    _file.truncate(8 * (1 + STEPS * MOST_RUNS))
    _cells = memoryview(mmap.mmap(_file.fileno(), 0)).cast("d")
_gate, _stamps = _cells[:1], _cells[1:]


def step(index: int, run: int) -> None:
    if not _gate[0]:
        open(f"arrived.{os.getpid()}", "w").close()
        _until(lambda: _gate[0], pause=0.002)
    _stamps[run * STEPS + index] = time.monotonic()


def drain(start: Start, runs: int) -> None:
    """Steps per second, from a stored backlog to the last step of its last run."""
    _fill(start, runs)
    opened = _gate[0] = time.monotonic()
    stamps = _stamps[: runs * STEPS]
    _until(lambda: all(stamps[::-1]))
    report("rate", len(stamps) / (max(stamps) - opened))


def idle(start: Start, runs: int) -> None:
    """Milliseconds from the call that starts a lone run to its last step, after `runs` to warm up."""
    drain(start, runs)
    pauses, latencies = random.Random(0), []
    for run in range(runs, runs + IDLE_RUNS):
        time.sleep(pauses.uniform(0.2, 0.4))  # uneven, so as not to fall in with a peer's polling
        began, last = time.monotonic(), _stamps[run * STEPS + STEPS - 1 :]
        start(range(run, run + 1))
        _until(lambda last=last: last[0])
        latencies.append(last[0] - began)
    report("latency", 1000 * median(latencies))


def stretches(start: Start, runs: int) -> None:
    """Each time the file `go` appears, time a stretch of the backlog, and then top it up to `runs` again."""
    _fill(start, runs)
    done = 0
    while True:
        report("stored")
        _until(lambda: os.path.exists("go"))
        os.remove("go")
        last = _stamps[(done + STRETCH_RUNS) * STEPS - 1 :]
        opened = _gate[0] = time.monotonic()
        _until(lambda last=last: last[0], pause=0.01)
        _gate[0] = 0
        stamps = _stamps[: (done + runs) * STEPS]
        report("rate", sum(opened < moment <= last[0] for moment in stamps) / (last[0] - opened))
        before, done = done, sum(map(bool, stamps[STEPS - 1 :: STEPS]))
        start(range(runs + before, runs + done))


def _fill(start: Start, runs: int) -> None:
    start(range(runs))
    _until(lambda: len(glob.glob("arrived.*")) >= PROCESSES)


def _until(condition: Callable[[], object], pause: float = 0.1) -> None:
    while not condition():
        time.sleep(pause)

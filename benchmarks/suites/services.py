"""A worker's calls to `shared`, and redis-py's to a local Redis. The parent's memory under events."""

import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, Figures, at_least, at_most, take_turns
from benchmarks.supervisors import Workload, mop
from benchmarks.trial import Setup, TrialFailed, launch

REDIS = "redis-py"
WARM = "MOP at 200,000"
EVENTS = 1_000_000
OPERATIONS = ("get", "increment")


def run(rounds: int) -> list[Comparison]:
    setups: dict[str, Setup] = {SUBJECT: partial(mop, Workload("counting", 1))}
    if shutil.which("redis-server"):
        setups[REDIS] = lambda folder: beside_redis([sys.executable, "counting.py"])
    samples = take_turns({name: partial(call_rates, setup) for name, setup in setups.items()}, rounds)
    rates = [
        Comparison(f"Calls of {name} per second", samples[name], [at_least(1, of=REDIS)])
        for name in OPERATIONS
    ]
    _, warm, *later = parent_memory()  # it takes minutes, and is no race, so it has one round
    title = f"The parent's resident MiB, at its highest from 300,000 to {EVENTS:,} events, in one run"
    return [*rates, Comparison(title, {SUBJECT: [max(later)], WARM: [warm]}, [at_most(1.05, of=WARM)])]


def beside_redis(command: list[str]) -> list[str]:
    """Redis at its fastest: on a Unix socket, and saving nothing. It is in the tree, and ends with it."""
    server = "redis-server --port 0 --unixsocket redis.sock --unixsocketperm 700 --save ''"
    wait = "until [ -S redis.sock ]; do sleep 0.01; done"
    return ["sh", "-c", f"{server} & {wait}; exec {shlex.join(command)}"]


def call_rates(setup: Setup) -> Figures:
    with launch(setup) as trial:
        rates = {name: trial.expect(name)[0].value for name in OPERATIONS}
        if lost := trial.expect("lost")[0].value:
            raise TrialFailed(f"{lost:.0f} increments were lost")
        return rates


def subscribers(folder: Path) -> list[str]:
    (folder / "mop.toml").write_text("""
workers.keen.target = "publishing:Keen"
workers.stuck.target = "publishing:Stuck"
""")
    return [sys.executable, "-m", "mop", "run"]


def parent_memory() -> list[float]:
    """In MiB, after each 100,000 events."""
    with launch(subscribers) as trial:
        parent, sizes, handled = trial.tree.member(trial.tree.root.pid), [], 0.0
        while handled < EVENTS:
            handled = trial.expect("handled")[0].value
            sizes.append(parent.memory_info().rss / 2**20)
        return sizes

"""Events to a subscriber and the keys of `bus`, in memory and through Redis, against redis-py's."""

import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, Figures, at_least, take_turns
from benchmarks.suites.services import REDIS, beside_redis
from benchmarks.trial import Setup, launch

THROUGH_REDIS = "MOP through Redis"
KEYS = ("put", "get", "increment")
SINGLY, TOGETHER = "Events handled per second", "Events handled per second, published 100 at a time"
TARGETS_THROUGH_REDIS = {"put": 0.2, "get": 0.2, "increment": 0.2, SINGLY: 0.1, TOGETHER: 0.08}
"""A call goes to the parent first, and a thread of the parent's then makes redis-py's call."""


def run(rounds: int) -> list[Comparison]:
    setups: dict[str, Setup] = {SUBJECT: workers}
    if shutil.which("redis-server"):
        setups[THROUGH_REDIS] = through_redis
        setups[REDIS] = lambda folder: beside_redis([sys.executable, "announcing.py"])
    samples = take_turns({name: partial(rates, setup) for name, setup in setups.items()}, rounds)
    through = {name: found.pop(THROUGH_REDIS, None) for name, found in samples.items()}
    comparisons = [Comparison(SINGLY, samples[SINGLY], [at_least(1, of=REDIS)])]
    for name, bound in TARGETS_THROUGH_REDIS.items():
        if ours := through[name]:
            title = f"Calls of bus.{name} per second" if name in KEYS else name
            found = {SUBJECT: ours, "MOP in memory": samples[name][SUBJECT], REDIS: samples[name][REDIS]}
            comparisons.append(Comparison(f"{title}, through Redis", found, [at_least(bound, of=REDIS)]))
    return comparisons


def workers(folder: Path, settings: str = "") -> list[str]:
    (folder / "mop.toml").write_text(f"""{settings}
workers.subscriber.target = "announcing:Subscriber"
workers.publisher.target = "announcing:Publisher"
""")
    return [sys.executable, "-m", "mop", "run"]


def through_redis(folder: Path) -> list[str]:
    return beside_redis(workers(folder, f'name = "bench"\nbus.url = "unix://{folder}/redis.sock"'))


def rates(setup: Setup) -> Figures:
    with launch(setup) as trial:
        figures = {name: trial.expect(name)[0].value for name in KEYS}
        return figures | {name: trial.expect("events")[0].value for name in (SINGLY, TOGETHER)}

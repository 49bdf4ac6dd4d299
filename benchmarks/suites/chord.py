"""`each` over 10,000 empty items on RabbitMQ, against a Celery chord that is as durable."""

import shlex
import shutil
from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, at_least, take_turns
from benchmarks.routes import (
    celery_workers,
    empty_step,
    figures,
    private_rabbitmq,
    timed,
    with_own_queues,
    with_redis,
)

ITEMS = 10_000
THREADS = (4, 16)
"""Of each of Celery's processes. They wait for Redis's disk, so the best number depends on the machine."""


def run(rounds: int) -> list[Comparison]:
    if not shutil.which("redis-server"):
        print("The suite is left out: Celery's chord needs redis-server.")
        return []
    setups = {SUBJECT: ours} | {f"Celery, {count} threads": partial(celery, count) for count in THREADS}
    with private_rabbitmq() as node:
        if node is None:
            return []
        version = node.control("version").strip()
        turns = {
            name: partial(figures, partial(setup, url=node.url), "rate") for name, setup in setups.items()
        }
        samples = take_turns(turns, rounds)
    title = f"Items per second, on one node of RabbitMQ {version}"
    return [Comparison(title, samples["rate"], [at_least(3)])]


def ours(folder: Path, url: str) -> list[str]:
    return measured(shlex.join(empty_step(folder, url, each=True)), "each_mop")


def celery(threads: int, folder: Path, url: str) -> list[str]:
    workers = with_redis(celery_workers("chord_celery", threads), "--appendonly yes --appendfsync always")
    return with_own_queues(measured(workers, "chord_celery"), folder, url)


def measured(workers: str, program: str) -> list[str]:
    return timed(workers, f"import joining, {program}; joining.measure({program}.fan_out, {ITEMS})")

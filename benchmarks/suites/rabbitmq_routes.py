"""A three-step no-op route on quorum queues with confirms and late acks, against Dramatiq and Celery."""

from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, at_least, take_turns
from benchmarks.routes import PYTHON, beside, celery_workers, figures, mop, private_rabbitmq, with_own_queues

RUNS = 2000


def run(rounds: int) -> list[Comparison]:
    with private_rabbitmq() as node:
        if node is None:
            return []
        version = node.control("version").strip()
        setups = {SUBJECT: partial(mop, "drain", RUNS), "Dramatiq": dramatiq, "Celery": celery}
        turns = {
            name: partial(figures, partial(setup, url=node.url), "rate") for name, setup in setups.items()
        }
        samples = take_turns(turns, rounds)
    targets = [at_least(3, of="Dramatiq"), at_least(2.5, of="Celery")]
    return [Comparison(f"Steps per second, on one node of RabbitMQ {version}", samples["rate"], targets)]


def dramatiq(folder: Path, url: str) -> list[str]:
    """A thread waits for each confirm, so it takes several to keep a process busy."""
    workers = f"{PYTHON} -m dramatiq route_dramatiq --processes 2 --threads 8"
    return peer(workers, "route_dramatiq", folder, url)


def celery(folder: Path, url: str) -> list[str]:
    return peer(celery_workers("route_celery"), "route_celery", folder, url)


def peer(workers: str, program: str, folder: Path, url: str) -> list[str]:
    return with_own_queues(beside(workers, program, "drain", RUNS), folder, url)

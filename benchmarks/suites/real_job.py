"""Parses the standard library on two processes and joins the counts, against `Pool.map` and three queues."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, at_least, take_turns
from benchmarks.rates import script
from benchmarks.routes import PYTHON, celery_workers, configure, dbos_workers, figures, timed, with_redis
from benchmarks.suites.map import POOL
from benchmarks.trial import TrialFailed

QUEUES = ("Celery", "Dramatiq", "DBOS")


def run(rounds: int) -> list[Comparison]:
    setups = {SUBJECT: ours, POOL: script("parsing"), "DBOS": dbos}
    if shutil.which("redis-server"):
        setups |= {"Celery": celery, "Dramatiq": dramatiq}
    else:
        print("Celery and Dramatiq are left out: they need redis-server.")
    turns = {name: partial(figures, setup, "rate", "digest") for name, setup in setups.items()}
    samples = take_turns(turns, rounds)
    if len({digest for digests in samples["digest"].values() for digest in digests}) != 1:
        raise TrialFailed(f"the counts differ; their digests are {samples['digest']}")
    targets = [at_least(0.95, POOL), *(at_least(1, peer) for peer in QUEUES)]
    return [Comparison("Files per second", samples["rate"], targets)]


def ours(folder: Path) -> list[str]:
    configure(folder, None, '{ step = "count", each = true }, "join"', "parse_mop")
    return measured(f"{PYTHON} -m mop run", "parse_mop")


def celery(folder: Path) -> list[str]:
    return measured(celery_workers("parse_celery", threads=1), "parse_celery", redis=True)


def dramatiq(folder: Path) -> list[str]:
    """It polls Redis, by default as rarely as once a second."""
    workers = f"{PYTHON} -m dramatiq parse_dramatiq --processes 2 --threads 2"
    return measured(
        f"dramatiq_worker_timeout=10 dramatiq_queue_prefetch=16 {workers}", "parse_dramatiq", redis=True
    )


def dbos(folder: Path) -> list[str]:
    return measured(dbos_workers("parse_dbos"), "parse_dbos")


def measured(workers: str, program: str, *, redis: bool = False) -> list[str]:
    timer = f"import parsing, {program}; parsing.measure({program}.job)"
    return timed(with_redis(workers) if redis else workers, timer)

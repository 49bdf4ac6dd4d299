"""A three-step no-op route on SQLite with every commit synced, against huey and DBOS."""

from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, at_least, at_most, take_turns
from benchmarks.routes import PYTHON, beside, dbos_workers, figures, mop

RUNS = 4000
DBOS_RUNS = 500  # which take it about as long
WARM_UP_RUNS = 20
DEFAULT_HUEY = "default huey"


def run(rounds: int) -> list[Comparison]:
    busy = {
        SUBJECT: partial(mop, "drain", RUNS),
        "huey": partial(huey, "drain", RUNS, "--delay 0.01 --max-delay 0.01 --no-periodic"),
        "DBOS": dbos,
    }
    idle = {
        SUBJECT: partial(mop, "idle", WARM_UP_RUNS),
        DEFAULT_HUEY: partial(huey, "idle", WARM_UP_RUNS, ""),
    }
    rates = take_turns({name: partial(figures, setup, "rate") for name, setup in busy.items()}, rounds)
    waits = take_turns(
        {name: partial(figures, setup, "rate", "latency") for name, setup in idle.items()}, rounds
    )
    return [
        Comparison("Steps per second", rates["rate"], [at_least(4, of="huey"), at_least(10, of="DBOS")]),
        Comparison(
            "Milliseconds from the start of a lone run to its last step",
            waits["latency"],
            [at_most(0.1, of=DEFAULT_HUEY)],
        ),
    ]


def huey(timing: str, runs: int, polling: str, folder: Path) -> list[str]:
    consumer = f"{PYTHON} -m huey.bin.huey_consumer route_huey.huey --workers 2 --worker-type process --quiet"
    return beside(f"{consumer} {polling}", "route_huey", timing, runs)


def dbos(folder: Path) -> list[str]:
    return beside(dbos_workers("route_dbos"), "route_dbos", "drain", DBOS_RUNS)

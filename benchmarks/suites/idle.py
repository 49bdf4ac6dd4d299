"""61 light workers with nothing to do. MOP checks their health every 5 s; the peers never do."""

import time
from functools import partial

from benchmarks.compare import Comparison, Figures, at_most, take_turns
from benchmarks.lifecycle import WORKERS
from benchmarks.supervisors import Workload, all_supervisors
from benchmarks.trial import Setup, launch

SETTLE_SECONDS = 45  # leaves node time to collect its start-up garbage, which is no cost of idling
IDLE_SECONDS = 30  # a whole number of everyone's periods: pm2 does its chores every 30 s


def run(rounds: int) -> list[Comparison]:
    setups = all_supervisors(Workload("light_worker", WORKERS))
    samples = take_turns({name: partial(idle, setup) for name, setup in setups.items()}, rounds)
    return [Comparison("CPU of the whole tree, ms per 20 s", samples["cpu"], [at_most(1, of="pm2")])]


def idle(setup: Setup) -> Figures:
    with launch(setup) as trial:
        trial.expect("ready", WORKERS)
        time.sleep(SETTLE_SECONDS)
        before = trial.tree.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        return {"cpu": (trial.tree.cpu_seconds() - before) * 1000 * 20 / IDLE_SECONDS}

"""The life of a set of waiting workers, measured in the same way under every supervisor."""

import random
import time
from functools import partial
from statistics import median

from benchmarks.compare import Figures, Samples, take_turns
from benchmarks.supervisors import Workload, all_supervisors
from benchmarks.trial import Setup, launch

WORKERS = 61
KILLS = 5
SETTLE_SECONDS = 6  # past MOP's first health check, so that memory includes what the checks touch


def compare_lives(workload: Workload, rounds: int) -> dict[str, Samples]:
    setups = all_supervisors(workload)
    return take_turns({name: partial(live, setup, workload) for name, setup in setups.items()}, rounds)


def live(setup: Setup, workload: Workload) -> Figures:
    with launch(setup) as trial:
        workers = trial.expect("ready", workload.replicas)
        ready = max(worker.time for worker in workers) - trial.tree.launched
        time.sleep(SETTLE_SECONDS)
        memory = trial.tree.pss_mib()

        replacements = []
        for worker in random.sample(workers, KILLS):  # each only once, so that no back-off applies
            victim = trial.tree.member(worker.pid)
            killed = time.monotonic()
            victim.kill()
            replacements.append(trial.expect("ready")[0].time - killed)
            time.sleep(random.uniform(0.2, 0.4))  # out of step with a peer that polls

        stop = trial.stop()
        trial.expect("stopped", workload.replicas)  # a stop that skips the clean-up does not count
    return {
        "ready": ready * 1000,
        "memory": memory,
        "replacement": median(replacements) * 1000,
        "stop": stop * 1000,
    }

"""61 workers that import numpy too, which MOP preloads."""

from benchmarks.compare import Comparison, at_most
from benchmarks.lifecycle import WORKERS, compare_lives
from benchmarks.supervisors import Workload


def run(rounds: int) -> list[Comparison]:
    samples = compare_lives(Workload("numpy_worker", WORKERS, preload=("numpy",)), rounds)
    return [
        Comparison("Launch to all ready, ms", samples["ready"], [at_most(0.25)]),
        Comparison("PSS of the whole tree, MiB", samples["memory"], [at_most(0.5)]),
        Comparison("kill -9 to replacement ready, ms", samples["replacement"], [at_most(0.2)]),
        Comparison("SIGTERM to all gone, ms", samples["stop"], [at_most(1)]),
    ]

"""61 workers that import json and logging."""

from benchmarks.compare import Comparison, at_most
from benchmarks.lifecycle import WORKERS, compare_lives
from benchmarks.supervisors import Workload


def run(rounds: int) -> list[Comparison]:
    samples = compare_lives(Workload("light_worker", WORKERS), rounds)
    return [
        Comparison("Launch to all ready, ms", samples["ready"], [at_most(1, of="circus"), at_most(0.4)]),
        Comparison("PSS of the whole tree, MiB", samples["memory"], [at_most(1)]),
        Comparison(
            "kill -9 to replacement ready, ms",
            samples["replacement"],
            [at_most(1 / 20, of="supervisord"), at_most(0.25, of="circus"), at_most(0.5)],
        ),
        Comparison("SIGTERM to all gone, ms", samples["stop"], [at_most(1)]),
    ]

"""610 light workers under MOP, and 61."""

from functools import partial

from benchmarks.compare import SUBJECT, Comparison, at_most, take_turns
from benchmarks.lifecycle import WORKERS, live
from benchmarks.supervisors import Workload, mop

FEW = f"MOP with {WORKERS}"


def run(rounds: int) -> list[Comparison]:
    workloads = {SUBJECT: Workload("light_worker", 10 * WORKERS), FEW: Workload("light_worker", WORKERS)}
    turns = {name: partial(live, partial(mop, workload), workload) for name, workload in workloads.items()}
    samples = take_turns(turns, rounds)
    return [
        Comparison("Launch to all ready, ms", samples["ready"], [at_most(11, of=FEW)]),
        Comparison("PSS of the whole tree, MiB", samples["memory"], [at_most(11, of=FEW)]),
    ]

"""CPU-bound work on two replicas, and in two bare processes."""

from functools import partial

from benchmarks.compare import SUBJECT, Comparison, at_least, take_turns
from benchmarks.rates import script, total_rate
from benchmarks.supervisors import Workload, mop

BARE = "two bare processes"


def run(rounds: int) -> list[Comparison]:
    setups = {SUBJECT: partial(mop, Workload("computing", 2)), BARE: script("computing")}
    samples = take_turns({name: partial(total_rate, setup, 2) for name, setup in setups.items()}, rounds)
    return [Comparison("Millions of terms summed per second", samples["rate"], [at_least(0.98, of=BARE)])]

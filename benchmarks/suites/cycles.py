"""Empty cycles with interval = 0, and bare ZeroMQ REQ/REP round trips."""

from functools import partial

from benchmarks.compare import SUBJECT, Comparison, at_least, take_turns
from benchmarks.rates import script, total_rate
from benchmarks.supervisors import Workload, mop

BARE = "bare ZeroMQ"


def run(rounds: int) -> list[Comparison]:
    setups = {SUBJECT: partial(mop, Workload("empty_cycles", 1)), BARE: script("round_trips")}
    samples = take_turns({name: partial(total_rate, setup, 1) for name, setup in setups.items()}, rounds)
    return [Comparison("Cycles or round trips per second", samples["rate"], [at_least(1 / 3, of=BARE)])]

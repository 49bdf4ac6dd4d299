"""Values of many shapes and sizes, to an action and from it."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, Figures, at_least, take_turns
from benchmarks.rates import script
from benchmarks.trial import Setup, launch

POOL, KIB, MIB = "Pool.apply", 2**10, 2**20
WAYS = {"argument": "as an argument", "result": "as a result", "both": "there and back"}

Case = tuple[str, str, int]
"""A way, a shape of programs/passing.py, and a count."""

TARGETS: dict[Case, float] = {("both", "small dicts", 50_000): 1, ("argument", "bytes", 7 * MIB): 2}
OTHERS = [
    *((shape, size) for shape in ("bytes", "characters") for size in (KIB, 64 * KIB, MIB, 50 * MIB)),
    *((shape, 50_000) for shape in ("floats", "strings", "tuples")),
    *((shape, 10_000) for shape in ("nested dicts", "dicts with a datetime", "dataclasses")),
    ("small dicts", 1),
    ("floats in an array", 100),
]
CASES = [*TARGETS, *((way, *other) for other in OTHERS for way in ("argument", "result"))]


def run(rounds: int, cases: Sequence[Case] = CASES) -> list[Comparison]:
    turns = {SUBJECT: partial(rates, ours, cases), POOL: partial(rates, script("passing"), cases)}
    samples = take_turns(turns, rounds)
    return [
        Comparison(title(case), samples[title(case)], [at_least(TARGETS[case])] if case in TARGETS else [])
        for case in cases
    ]


def title(case: Case) -> str:
    way, shape, count = case
    return f"Calls per second with {count:,} {shape}, {WAYS[way]}"


def rates(setup: Setup, cases: Sequence[Case]) -> Figures:
    def with_cases(folder: Path) -> list[str]:
        (folder / "cases").write_text(json.dumps(cases))
        return setup(folder)

    with launch(with_cases) as trial:
        return {title(case): trial.expect("rate")[0].value for case in cases}


def ours(folder: Path) -> list[str]:
    (folder / "mop.toml").write_text("""
workers.other = { target = "passing:Other", start_priority = 1 }
workers.sender = { target = "passing:send", interval = "1h" }
""")
    return [sys.executable, "-m", "mop", "run"]

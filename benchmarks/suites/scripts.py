"""A worker's calls to a small script in its sandbox, and to another worker's empty action."""

import sys
from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, Figures, at_most, take_turns
from benchmarks.rates import total_rate

ACTION = "no-op action"
SCRIPT = """
def calculate(context):
    return context["amount"] * 26 // 10_000
"""


def run(rounds: int) -> list[Comparison]:
    contenders = {SUBJECT: partial(cost, "call_script"), ACTION: partial(cost, "call_action")}
    samples = take_turns(contenders, rounds)
    return [Comparison("One call, µs", samples["cost"], [at_most(2, of=ACTION)])]


def cost(caller: str) -> Figures:
    return {"cost": 1e6 / total_rate(partial(application, caller), 1)["rate"]}


def application(caller: str, folder: Path) -> list[str]:
    (folder / "scripts").mkdir()
    (folder / "scripts/fee.py").write_text(SCRIPT)
    (folder / "mop.toml").write_text(f"""
scripts.path = "scripts"
workers.callee = {{ target = "calling:Callee", start_priority = 10 }}
workers.caller.target = "calling:{caller}"
""")
    return [sys.executable, "-m", "mop", "run"]

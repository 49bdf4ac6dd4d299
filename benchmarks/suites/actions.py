"""Empty actions from a worker and from an outside client, and empty functions in the standard pools."""

import sys
from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, at_least, take_turns
from benchmarks.routes import PYTHON, figures
from benchmarks.trial import Setup

PROCESSES = 2
CALLERS = ("from a worker", "from an outside client")
FIGURES = {
    "plain": ("Calls per second, one at a time", 2),
    "awaited": ("Awaited calls per second, one at a time", 2),
    "many": ("Calls per second, 500 in flight", 1),
}


def run(rounds: int) -> list[Comparison]:
    peers = {"Pool": peer("pool"), "ProcessPoolExecutor": peer("executor")}
    setups = dict(zip(CALLERS, (from_a_worker, from_outside), strict=True)) | peers
    samples = take_turns({name: partial(figures, setup, *FIGURES) for name, setup in setups.items()}, rounds)
    return [
        Comparison(
            f"{title}, {caller}",
            {SUBJECT: samples[figure][caller], **{name: samples[figure][name] for name in peers}},
            [at_least(bound)],
        )
        for figure, (title, bound) in FIGURES.items()
        for caller in CALLERS
    ]


def peer(name: str) -> Setup:
    return lambda folder: [sys.executable, "acting.py", name, str(PROCESSES)]


def from_a_worker(folder: Path) -> list[str]:
    configure(folder, 'workers.caller.target = "acting:Caller"')
    return [sys.executable, "-m", "mop", "run"]


def from_outside(folder: Path) -> list[str]:
    configure(folder, "")
    return ["sh", "-c", f"{PYTHON} -m mop run & exec {PYTHON} acting.py outside"]


def configure(folder: Path, caller: str) -> None:
    (folder / "mop.toml").write_text(f"""
workers.callee = {{ target = "acting:Callee", replicas = {PROCESSES}, start_priority = 10 }}
{caller}
""")

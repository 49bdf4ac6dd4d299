"""The rate and the parent's memory with 1,000,000 runs waiting on SQLite, against 10,000."""

import contextlib
from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, Figures, at_least, at_most, take_turns
from benchmarks.routes import mop
from benchmarks.trial import Trial, launch

SHORT = "MOP at 10,000"
BACKLOGS = {SUBJECT: 1_000_000, SHORT: 10_000}


def run(rounds: int) -> list[Comparison]:
    """Each backlog is stored once, by a parent that then serves every round. The other's steps wait."""
    with contextlib.ExitStack() as trials:
        turns = {}
        for name, runs in BACKLOGS.items():
            trial = trials.enter_context(launch(partial(mop, "stretches", runs)))
            trial.expect("stored")
            turns[name] = partial(stretch, trial)
        samples = take_turns(turns, rounds)
    return [
        Comparison("Steps per second, over the next 5,000 runs", samples["rate"], [at_least(0.8, of=SHORT)]),
        Comparison("The parent's resident MiB, at its highest", samples["memory"], [at_most(1.2, of=SHORT)]),
    ]


def stretch(trial: Trial) -> Figures:
    timer = trial.tree.member(trial.tree.root.pid)
    (parent,) = timer.children()
    Path(timer.cwd(), "go").touch()
    rate = trial.expect("rate")[0].value
    trial.expect("stored")
    peak_kib = Path(f"/proc/{parent.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return {"rate": rate, "memory": int(peak_kib) / 1024}

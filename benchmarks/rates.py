"""How often some processes go round a loop, by their own count."""

import sys

from benchmarks.compare import Figures
from benchmarks.trial import Setup, launch


def total_rate(setup: Setup, processes: int) -> Figures:
    with launch(setup) as trial:
        return {"rate": sum(report.value for report in trial.expect("rate", processes))}


def script(program: str) -> Setup:
    return lambda folder: [sys.executable, f"{program}.py"]

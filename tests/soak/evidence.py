"""What a soak leaves behind. Like the checker, this imports nothing of MOP."""

import contextlib
import itertools
import json
from dataclasses import dataclass

import psutil

LOG = "mop.log"
_RECORD_START = '{"what"'


@dataclass
class Evidence:
    seconds: float
    planned: set[str]
    """The kinds of fault in the plan."""
    faults: list[dict]
    samples: list[dict]
    records: list[dict]
    log: str
    survivors: list[str]

    def select(self, what, **fields):
        return select(self.records, what, **fields)

    def longest_life(self):
        """The samples of the parent that lived longest."""
        lives = (list(life) for _, life in itertools.groupby(self.samples, lambda sample: sample["pid"]))
        return max(lives, key=len, default=[])


def gather(folder, seconds=0, planned=(), faults=(), samples=()):
    records, log = read_records(folder), (folder / LOG).read_text()
    return Evidence(seconds, set(planned), list(faults), list(samples), records, log, _processes_in(folder))


def read_records(folder):
    # A kill can cut a write short, and the next record then shares its line.
    lines = (folder / "marks").read_text().split("\n")[:-1]
    return [json.loads(line[line.rindex(_RECORD_START) :]) for line in lines]


def select(records, what, **fields):
    return [record for record in records if record["what"] == what and fields.items() <= record.items()]


def _processes_in(folder):
    """All of the application's processes work in its folder, whoever has adopted them."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cwd() == str(folder.resolve()):
                found.append(f"pid {process.pid} ({' '.join(process.cmdline()).strip()})")
    return found

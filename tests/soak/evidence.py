"""What a soak leaves behind. Like the checker, this imports nothing of MOP."""

import bisect
import contextlib
import itertools
import json
import sys
from dataclasses import dataclass
from functools import cached_property

import psutil

LOG = "mop.log"
_RECORD_START = b'{"what"'
_SHARED = {"what", "worker", "step", "route", "run"}
# A freeze of the parent outlasts the broker's heartbeat too.
_MAY_COST_THE_CONNECTION = {"kill_broker", "freeze_broker", "freeze_parent"}
_TIME_TO_NOTICE = 5


def ends_the_parent(kind):
    return kind.startswith("kill_parent") or kind == "kill_worker_in_the_start"


@dataclass
class Evidence:
    engine: str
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

    def by_run(self, what):
        found = {}
        for record in self.select(what):
            found.setdefault(record["run"], []).append(record)
        return found

    def read_back(self, part):
        return {key: value for page in self.select("read_back") for key, value in page.get(part, {}).items()}

    def struck(self, kind):
        return [fault for fault in self.faults if fault["kind"] == kind]

    def longest_life(self):
        """The samples of the parent that lived longest."""
        lives = (list(life) for _, life in itertools.groupby(self.samples, lambda sample: sample["pid"]))
        return max(lives, key=len, default=[])

    def may_have_repeated(self, since, until):
        """Whether MOP died or may have lost the broker in that time, which lets a run go back or be doubled."""
        return any(began <= until and since <= ended for began, ended in self._outages)

    def was_harmed(self, worker, since, until):
        """Whether a fault in that time gave MOP cause to end one of its processes, or ended one itself."""
        return any(
            fault["at"] <= until and since <= fault["until"] + _TIME_TO_NOTICE
            for fault in self.faults
            if ends_the_parent(fault["kind"]) or (fault["worker"] == worker and fault["kind"] != "reload")
        )

    @cached_property
    def _outages(self):
        outages = [(fault["at"], fault["until"]) for fault in self.faults if ends_the_parent(fault["kind"])]
        if self.engine == "rabbitmq":
            # The broker is back once it has accepted a run that was asked of it after the fault.
            runs = sorted((record["asked"], record["at"]) for record in self.select("accepted"))
            runs.append((float("inf"), float("inf")))
            outages += [
                (fault["at"], runs[bisect.bisect(runs, (fault["until"],))][1] + _TIME_TO_NOTICE)
                for fault in self.faults
                if fault["kind"] in _MAY_COST_THE_CONNECTION
            ]
        return outages


class Records:
    """Reads each line once, however often it is asked."""

    def __init__(self, folder):
        self._path, self._offset, self._records = folder / "marks", 0, []

    def read(self):
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                self._offset += len(line)
                # A kill can cut a write short, and the next record then shares its line.
                self._records.append(_compact(json.loads(line[line.rindex(_RECORD_START) :])))
        return self._records

    def select(self, what, **fields):
        return select(self.read(), what, **fields)


def gather(folder, records, engine="sqlite", seconds=0, planned=(), faults=(), samples=()):
    log, survivors = (folder / LOG).read_text(), _processes_in(folder)
    return Evidence(
        engine, seconds, set(planned), list(faults), list(samples), records.read(), log, survivors
    )


def select(records, what, **fields):
    return [record for record in records if record["what"] == what and fields.items() <= record.items()]


def _compact(record):
    """An hour has half a million, so they share the texts that repeat."""
    return {
        sys.intern(key): sys.intern(value) if value and key in _SHARED else value
        for key, value in record.items()
    }


def _processes_in(folder):
    """All of the application's processes work in its folder, whoever has adopted them."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cwd() == str(folder.resolve()):
                found.append(f"pid {process.pid} ({' '.join(process.cmdline()).strip()})")
    return found

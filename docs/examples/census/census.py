"""A census of the standard library's source. The workers pass results through files in results/."""

import ast
import json
import os
import shutil
import sysconfig
import threading
import time
import warnings
from collections import Counter
from pathlib import Path

import mop

LIBRARY = Path(sysconfig.get_path("stdlib"))
RESULTS = Path("results")  # a worker runs in the folder of mop.toml
FILES_PER_BATCH = 20


def source_files():
    found = []
    for folder, subfolders, names in os.walk(LIBRARY):
        subfolders[:] = set(subfolders) - {"site-packages", "dist-packages", "__pycache__"}
        found += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(found)


def survey(paths):
    """What these files hold, and the length and name of their longest function."""
    counts, longest = Counter(files=len(paths)), (0, "")
    for path in paths:
        try:
            source = path.read_bytes()
            tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError, RecursionError):
            counts["unparsable"] += 1  # Python's own tests include broken files
            continue
        counts["lines"] += source.count(b"\n")
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                counts["classes"] += 1
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                counts["functions"] += 1
                counts["documented"] += ast.get_docstring(node, clean=False) is not None
                if (length := node.end_lineno - node.lineno + 1) > longest[0]:
                    longest = length, f"{node.name} in {path.relative_to(LIBRARY)}"
    return {"counts": counts, "longest": longest}


def claim(name):
    """True for the first process that asks, in this run of the demo."""
    try:
        (RESULTS / f"{name}.claimed").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def finished_batches():
    return [json.loads(path.read_text()) for path in RESULTS.glob("*.json")]


def totals():
    return sum((Counter(batch["counts"]) for batch in finished_batches()), Counter())


class Parser(mop.Worker):
    """Parses one batch in each cycle. The replicas share the batches by claiming them."""

    def initialize(self):
        warnings.simplefilter("ignore")  # about odd syntax in the files being parsed
        self.files = source_files()
        self.offsets = iter(range(0, len(self.files), FILES_PER_BATCH))
        self.parsed = 0

    def do_work(self):
        offset = next(filter(claim, self.offsets), None)
        if offset is None:
            return None
        batch = self.files[offset : offset + FILES_PER_BATCH]
        draft = RESULTS / f"{offset}.draft"
        draft.write_text(json.dumps(survey(batch)))
        draft.rename(draft.with_suffix(".json"))  # so that no reader sees half a file
        self.parsed += len(batch)
        return mop.AGAIN

    def get_stats(self):
        return {"files_parsed": self.parsed}

    def stop(self):
        self.log.info("parsed %d files", self.parsed)


class Longest(mop.Worker):
    """Names the longest function found so far. Its first cycle goes wrong."""

    def initialize(self):
        self.lock = threading.Lock()
        self.record = 0

    def do_work(self):
        if claim("deadlock"):
            self.log.info("about to deadlock on purpose; MOP will notice in 2s and show where")
            with self.lock:
                self.announce_record()
        self.announce_record()

    def announce_record(self):
        with self.lock:  # waits for ever if the caller holds it
            length, name = max((batch["longest"] for batch in finished_batches()), default=(0, ""))
            if length > self.record:
                self.record = length
                self.log.info("the longest function so far is %s, at %d lines", name, length)


class Report(mop.Worker):
    """Reports progress, and stops the application once there is nothing more to see."""

    def initialize(self):
        shutil.rmtree(RESULTS, ignore_errors=True)
        RESULTS.mkdir()
        self.expected = len(source_files())
        self.deadline = time.monotonic() + self.settings["seconds_allowed"]
        self.log.info("counting %d files in %s", self.expected, LIBRARY)

    def do_work(self):
        done = totals()
        self.log.info(f"{done['files']} of {self.expected} files, {done['lines']:,} lines")
        workers = self.supervisor.status()["workers"]
        longest = next(worker for worker in workers if worker["name"] == "longest")
        recovered = longest["restarts"] and longest["state"] == "running"
        if (recovered and done["files"] == self.expected) or time.monotonic() > self.deadline:
            self.supervisor.shutdown()

    def stop(self):
        done = totals()
        self.log.info(
            f"census of {done['files']} files ({done['unparsable']} would not parse): "
            f"{done['lines']:,} lines, {done['classes']:,} classes, {done['functions']:,} functions, "
            f"{done['documented'] / (done['functions'] or 1):.0%} of them with a docstring"
        )

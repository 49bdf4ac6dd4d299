"""A census of the standard library's source. The workers share counters and send events."""

import ast
import os
import sysconfig
import threading
import time
import warnings
from collections import Counter
from pathlib import Path

import mop

LIBRARY = Path(sysconfig.get_path("stdlib"))
FILES_PER_BATCH = 10
SECONDS_TO_RECOVER = 15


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
    return counts, longest


class Parser(mop.Worker):
    """Parses one batch in each cycle. A shared counter gives each batch to one replica."""

    def initialize(self):
        warnings.simplefilter("ignore")  # about odd syntax in the files being parsed
        self.files = source_files()
        self.parsed = 0
        self.began = time.monotonic()

    def do_work(self):
        share_due = (time.monotonic() - self.began) / (0.9 * float(self.settings["seconds"]))
        if self.shared.get("claimed", 0) > share_due * len(self.files):
            return None  # the work is spread out, to leave time for a look at the dashboard
        end = self.shared.increment("claimed", FILES_PER_BATCH)
        batch = self.files[end - FILES_PER_BATCH : end]
        if not batch:
            return None
        counts, longest = survey(batch)
        self.bus.publish("batch.parsed", longest)
        for name, count in counts.items():
            self.shared.increment(f"total.{name}", count)
        self.parsed += len(batch)
        return mop.AGAIN

    def get_stats(self):
        return {"files_parsed": self.parsed}

    def stop(self):
        self.log.info("parsed %d files", self.parsed)


class Longest(mop.Worker):
    """Names the longest function found so far. Its first cycle hangs; events wait for the restart."""

    def initialize(self):
        self.lock = threading.Lock()
        self.announced = 0

    @mop.on("batch.parsed")
    def compare(self, longest):
        if longest > self.shared.get("longest", (0, "")):
            self.shared.put("longest", longest)

    def do_work(self):
        if self.shared.compare_and_set("deadlocked", mop.MISSING, True):  # `shared` outlives this process
            self.log.info("about to deadlock on purpose; MOP will notice in 2s and show where")
            with self.lock:
                self.announce_record()
        self.announce_record()

    def announce_record(self):
        with self.lock:  # waits for ever if the caller holds it
            length, name = self.shared.get("longest", (0, ""))
            if length > self.announced:
                self.announced = length
                self.log.info("the longest function so far is %s, at %d lines", name, length)

    def stop(self):
        self.announce_record()


class Report(mop.Worker):
    """Reports progress, and stops the application when its time is up."""

    def initialize(self):
        self.expected = len(source_files())
        self.deadline = time.monotonic() + float(self.settings["seconds"])
        self.log.info("counting %d files in %s", self.expected, LIBRARY)

    def totals(self):
        keys = self.shared.keys("total.")
        return Counter({key.removeprefix("total."): self.shared.get(key) for key in keys})

    def do_work(self):
        done = self.totals()
        self.log.info(f"{done['files']} of {self.expected} files, {done['lines']:,} lines")
        workers = self.supervisor.status()["workers"]
        longest = next(worker for worker in workers if worker["name"] == "longest")
        recovered = longest["restarts"] and longest["state"] == "running" and not longest["events"]["waiting"]
        if time.monotonic() > self.deadline + (0 if recovered else SECONDS_TO_RECOVER):
            self.supervisor.shutdown()

    def stop(self):
        done = self.totals()
        self.log.info(
            f"census of {done['files']} files ({done['unparsable']} would not parse): "
            f"{done['lines']:,} lines, {done['classes']:,} classes, {done['functions']:,} functions, "
            f"{done['documented'] / (done['functions'] or 1):.0%} of them with a docstring"
        )

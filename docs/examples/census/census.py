"""A census of the standard library's source: a durable fan-out, beside a worker that hangs."""

import ast
import os
import sysconfig
import threading
import warnings
from collections import Counter
from pathlib import Path

import mop

LIBRARY = Path(sysconfig.get_path("stdlib"))
LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idlelib"}
BAR_WIDTH = 30


def source_files():
    for folder, subfolders, names in os.walk(LIBRARY):
        subfolders[:] = set(subfolders) - LEFT_OUT
        yield from (str(Path(folder, name).relative_to(LIBRARY)) for name in names if name.endswith(".py"))


FILES = sorted(source_files(), key=lambda name: name.lstrip("_"))


class Parser(mop.Worker):
    """The steps of the route `census`."""

    def initialize(self):
        warnings.simplefilter("ignore")  # about odd syntax in the files being parsed

    # The rate spreads the work out, to leave time for a look at the dashboard.
    @mop.step(attempts=3, rate=f"{len(FILES)}/{os.environ['DEMO_SECONDS']}s")
    def survey(self, file):
        source = (LIBRARY / file).read_bytes()
        counts, longest = Counter(files=1, lines=source.count(b"\n")), (0, "")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                counts["classes"] += 1
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                counts["functions"] += 1
                longest = max(longest, (node.end_lineno - node.lineno + 1, f"{node.name} in {file}"))
        self.bus.publish("file.parsed", longest)
        return dict(counts)

    @mop.step
    def add_up(self, surveys):
        return dict(sum(map(Counter, surveys), Counter()))


class Longest(mop.Worker):
    """Names the longest function so far. One cycle hangs, and its events wait for the restart."""

    def initialize(self):
        self.lock = threading.Lock()
        self.heard = self.announced = 0

    @mop.on("file.parsed")
    def compare(self, longest):
        self.heard += 1
        if longest > self.shared.get("longest", (0, "")):
            self.shared.put("longest", longest)

    def do_work(self):
        # `shared` outlives this process, so its replacement does not hang again.
        if self.heard > len(FILES) / 3 and self.shared.compare_and_set("has_hung", mop.MISSING, True):
            self.log.info("about to deadlock on purpose; MOP will notice in 2s and show where")
            self.shared.put("hanging", True)
            with self.lock:
                self.announce_record()
        self.shared.delete("hanging")
        self.announce_record()

    def announce_record(self):
        with self.lock:  # waits for ever if the caller holds it
            length, name = self.shared.get("longest", (0, ""))
            if length > self.announced:
                self.announced = length
                self.log.info("the longest function so far is %s, at %d lines", name, length)


class Report(mop.Worker):
    """Starts the run, draws its progress, and stops the application after it."""

    def start(self):
        # Starting a known id returns its run, so a demo that was cut short goes on where it was.
        self.number = self.store.get("finished", 0) + 1
        self.run = self.routes.start("census", FILES, run_id=f"census-{self.number}")
        self.log.info("%s %s", "started" if self.run.is_new else "going on with", self.run.id)

    @mop.action
    def run_number(self):
        return self.number

    def do_work(self):
        if (status := self.run.status()) == "running":
            self.draw(self.run.progress())
        elif not self.shared.exists("hanging"):
            self.store.put("finished", self.number)
            self.log.info(self.totals() if status == "done" else f"the census is {status}")
            self.supervisor.shutdown()

    def draw(self, progress):
        if progress.total:
            bar = "#" * (BAR_WIDTH * progress.done // progress.total)
            self.log.info(f"[{bar:.<{BAR_WIDTH}}] {progress.done} of {progress.total} files")

    def totals(self):
        return "census of " + ", ".join(f"{count:,} {name}" for name, count in self.run.wait().items())

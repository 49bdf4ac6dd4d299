"""What the workers under soak have in common. Each records what it was promised and what it did."""

import contextlib
import fcntl
import os
import random
import time
import zlib
from pathlib import Path

from kit import is_open, mark

import mop

RELEASE = int(Path("release").read_text())  # at the import, as new code is
step = mop.step(attempts=100, backoff="100ms")


def checksum(blob):
    return blob and zlib.crc32(blob)


class Recorded(mop.Worker):
    lineage = None

    def initialize(self):
        # The kernel frees the lock when its last holder dies, so it tells whether an earlier process lives on.
        self.lock = os.open(f"{self.name}.{self.replica}.lock", os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            alone = True
        except BlockingIOError:
            alone = False
        more = {"template": self.lineage, "dice": random.random()} if self.lineage else {}
        mark("born", alone=alone, edition=self.settings["edition"], release=RELEASE, **more)


class Prepared(Recorded):
    @classmethod
    def prepare(cls, settings):
        cls.lineage = {"pid": os.getpid(), "edition": settings["edition"]}


class Producer(Recorded):
    def do_work(self):
        if not is_open("quiet"):
            with self.asking():
                self.produce(os.urandom(8).hex())

    @contextlib.contextmanager
    def asking(self):
        try:
            yield
        except mop.Error as error:  # a call that raised has promised nothing
            if "disk is full" in str(error):
                mark("refused", error=type(error).__name__)

    def begin(self, route, payload, expecting=None, **options):
        asked = time.monotonic()
        run = self.routes.start(route, payload, **options)
        mark("accepted", run=run.id, route=route, asked=asked, **expecting or {})
        return run

    def is_free(self, route):
        """For costly runs, which go one at a time so that an outage leaves no backlog."""
        with contextlib.suppress(mop.NotFound):
            latest = self.store.get(f"turn:{route}")
            return not latest or self.routes.get(latest).status() != "running"
        return True

    def begin_in_turn(self, route, payload, expecting=None):
        self.store.put(f"turn:{route}", self.begin(route, payload, expecting).id)

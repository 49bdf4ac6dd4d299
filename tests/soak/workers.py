"""The application under soak. Each worker records what it was promised and what it did."""

import contextlib
import fcntl
import os
import subprocess
import time

from kit import is_open, mark

import mop


class Recorded(mop.Worker):
    def initialize(self):
        # The kernel frees the lock when its last holder dies, so it tells whether an earlier process lives on.
        self.lock = os.open(f"{self.name}.{self.replica}.lock", os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            alone = True
        except BlockingIOError:
            alone = False
        mark("born", alone=alone, edition=self.settings["edition"])


class Producer(Recorded):
    def do_work(self):
        if not is_open("quiet"):
            with contextlib.suppress(mop.Error):  # a call that raised has promised nothing
                self.produce(os.urandom(8).hex())


class Writer(Producer):
    interval = "100ms"

    def produce(self, token):
        self.store.put(token, token[::-1])
        mark("stored", key=token, value=token[::-1])
        mark("counted", count=self.store.increment("count"))


class Starter(Producer):
    interval = "100ms"

    def produce(self, token):
        mark("accepted", run=self.routes.start("order", token).id)


class Publisher(Producer):
    interval = "100ms"

    def produce(self, token):
        self.bus.put("latest", token, ttl=60)
        self.bus.publish("soak.news", token)


class Caller(Producer):
    interval = "100ms"
    max_cycles = 30  # so that processes come and go between faults too, and bring back a killed fork server

    def produce(self, token):
        mark("answered", answer=self.call("listener", "echo", {"token": token}, timeout=2))


class Listener(Recorded):
    @mop.on("soak.*")
    def hear(self, token):
        mark("heard")

    @mop.action
    def echo(self, token):
        return token


class Steps(Recorded):
    @mop.step(attempts=100, backoff="100ms")
    def prepare(self, token):
        if token.startswith("0") and mop.current_step().attempt == 1:
            raise RuntimeError("one run in sixteen goes through a retry")
        return self._work("prepare", mop.current_step().run_id)

    @mop.step(attempts=100, backoff="100ms")
    def notify(self, run):
        self._work("notify", run)

    @mop.step(attempts=100, backoff="100ms")
    def finish(self, run):
        self._work("finish", run)

    def _work(self, step, run):
        time.sleep(0.03)  # long enough for faults to land in the middle of steps
        mark("step", step=step, run=run)
        return run


class Clock(Recorded):
    cron = "*/2 * * * * *"

    def do_work(self):
        mark("cron", wall=time.time())
        time.sleep(0.3)


class Family(Recorded):
    """Its children hold its lock too, so one that outlives it shows when the next process is born."""

    interval = "500ms"

    def start(self):
        self.child = subprocess.Popen(["sleep", "3600"], pass_fds=[self.lock])
        self._leave_orphan("(trap 'sleep 0.5; exit' TERM; sleep 3600 & wait) &")  # slow to obey SIGTERM

    def do_work(self):
        self._leave_orphan("sleep 1 &")

    def _leave_orphan(self, command):
        subprocess.run(command, shell=True, pass_fds=[self.lock], start_new_session=True)
        mark("spawned")


class Auditor(Recorded):
    @mop.action
    def read_back(self, runs):
        store = {key: self.store.get(key) for key in self.store.keys()}  # noqa: SIM118 (it is no dict)
        mark("read_back", store=store, runs={run: self._status(run) for run in runs})

    def _status(self, run):
        try:
            return self.routes.get(run).status()
        except mop.NotFound:
            return "unknown"

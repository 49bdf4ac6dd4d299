"""Data, events, actions, a plain route, a schedule and a family of programs."""

import subprocess
import time

from kit import is_open, mark
from recorded import Producer, Recorded, checksum, step

import mop


class Writer(Producer):
    interval = "100ms"

    def produce(self, token):
        self.store.put(token, token[::-1])
        mark("stored", key=token, value=token[::-1])
        mark("counted", count=self.store.increment("count"))


class Starter(Producer):
    interval = "100ms"

    def produce(self, token):
        self.begin("order", token)


class Publisher(Producer):
    interval = "100ms"

    def produce(self, token):
        self.bus.put("latest", token, ttl=60)
        self.bus.publish("soak.news", token)


class Caller(Producer):
    interval = "100ms"
    max_cycles = 30  # so that processes come and go between faults too, and bring back a killed fork server

    def produce(self, token):
        mark("answered", asked=token, answer=self.call("listener", "echo", {"token": token}, timeout=2))


class Listener(Recorded):
    @mop.on("soak.*")
    def hear(self, token):
        mark("heard")

    @mop.action
    def echo(self, token):
        return token[::-1]


class Steps(Recorded):
    @step
    def prepare(self, token):
        if token.startswith("0") and mop.current_step().attempt == 1:
            raise RuntimeError("one run in sixteen goes through a retry")
        return self._work("prepare", mop.current_step().run_id)

    @step
    def notify(self, run):
        self._work("notify", run)

    @step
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
    def start(self):
        if is_open("hold_the_start"):
            mark("held")
            while is_open("hold_the_start") and not self.wait(0.05):
                pass

    @mop.action
    def read_keys(self, prefix):
        mark("read_back", store={key: self.store.get(key) for key in self.store.keys(prefix)})

    @mop.action
    def read_large(self):
        mark("large_read", checksum=checksum(self.store.get("large")))

    @mop.action
    def read_runs(self, runs):
        mark("read_back", runs={run: self._status(run) for run in runs})

    def _status(self, run):
        try:
            return self.routes.get(run).status()
        except mop.NotFound:
            return "unknown"

"""Carries out a plan of faults, on descendants of this process alone."""

import contextlib
import re
import signal
import subprocess
import threading
import time

import psutil
from support import PATIENCE

from soak.processes import describe, reap_orphans, send, title, titled, tree
from soak.waiting import TIME_TO_RECOVER, within

# Each is past the time after which MOP gives up on the frozen party, so both outcomes occur.
_LONGEST_FREEZE, _LONGEST_SERVER_FREEZE = 4, 8
_LONGEST_START, _LONGEST_FULL_DISK, _LONGEST_DEPLOY = 2, 4, 300
_SHORTEST_PAUSE = 0.25
_PATIENCE_FOR_A_VICTIM = 5
_FORK_SERVER = "worker_runtime.spawn.forkserver"


class Chaos:
    """Each kind of fault is a method, which returns what it saw, or None if it did not strike.

    Freezes, deploys and a full disk overlap later faults.
    """

    def __init__(self, app, servers):
        self._app, self._redis, self._broker = app, servers.redis, servers.broker
        self._endings, self._deploys = [], []
        self._emptying = None
        self.struck = []
        """Each has its `kind`, `at`, `until`, and the `worker` if it was aimed at one."""

    def run(self, faults, seconds):
        """Returns once all is thawed. The broker may still be starting."""
        began = time.monotonic()
        try:
            for fault in faults:
                time.sleep(max(began + fault.at - time.monotonic(), _SHORTEST_PAUSE))
                assert self._app.process.poll() is None, f"MOP exited with {self._app.process.returncode}"
                self._strike(fault)
            time.sleep(max(began + seconds - time.monotonic(), 0))
        finally:
            for ending in self._endings:
                ending.join()

    def _strike(self, fault):
        at = time.monotonic()
        if (seen := getattr(self, fault.kind)(fault)) is not None:
            for key, default in {
                "kind": fault.kind,
                "at": at,
                "until": time.monotonic(),
                "worker": None,
            }.items():
                seen.setdefault(key, default)
            self.struck.append(seen)
        servers = [server.process for server in (self._redis, self._broker) if server]
        self._deploys = [command for command in self._deploys if command.returncode is None]
        reap_orphans([self._app.process, self._app.volume.holder, *servers, *self._deploys])

    def kill_worker(self, fault):
        return _kill(self._find("mop: ", fault))

    def freeze_worker(self, fault):
        return self._freeze(self._find("mop: ", fault), fault.length * _LONGEST_FREEZE)

    def kill_keeper(self, fault):
        return _kill(self._find("mop-keeper: ", fault))

    def freeze_keeper(self, fault):
        return self._freeze(self._find("mop-keeper: ", fault), fault.length * _LONGEST_FREEZE)

    def kill_template(self, fault):
        return _kill(self._find("mop-template: ", fault))

    def kill_fork_server(self, fault):
        return _kill(self._find(_FORK_SERVER, fault))

    def freeze_fork_server(self, fault):
        return self._freeze(self._find(_FORK_SERVER, fault), fault.length * _LONGEST_FREEZE)

    def kill_parent(self, fault):
        self._app.kill()
        self._app.start()  # waited for, since a worker that is killed before it has started ends MOP by design
        return {}

    def kill_parent_and_keepers(self, fault):
        """All the keepers, or all but a few, which then stop their workers as usual."""
        self._find("sleep 3600", fault, TIME_TO_RECOVER)
        self._app.process.send_signal(signal.SIGSTOP)  # so that it sees none of them die
        before = self._app.tree()
        keepers = titled(before, "mop-keeper: ")
        send(keepers if fault.length < 0.5 else keepers[:-6], signal.SIGKILL)
        self._app.kill()
        programs = titled(before, "sleep 3600")
        orphaned = len(describe(programs))
        self._app.start()
        return {"orphaned": orphaned, "left": describe([*programs, *titled(before, "mop: ")])}

    def kill_parent_in_its_start(self, fault):
        self._relaunch_and_hold(fault.length * _LONGEST_START)
        self._app.kill()
        self._start_unheld()
        return {}

    def kill_worker_in_the_start(self, fault):
        """The worker that holds the start up, or its keeper."""
        assert self._relaunch_and_hold(2 * PATIENCE), "MOP did not get as far as starting its workers"
        role = fault.pick(["mop", "mop-keeper"])
        send(titled(self._app.tree(), f"{role}: shop/auditor."), signal.SIGKILL)
        status = self._app.wait()
        within(2 * _LONGEST_FREEZE, lambda: not self._app.leftovers())  # an earlier fork server may be frozen
        left = describe(self._app.leftovers())
        self._start_unheld()
        return {"status": status, "left": left}

    def freeze_parent(self, fault):
        seen = self._freeze([psutil.Process(self._app.process.pid)], fault.length * _LONGEST_FREEZE)
        self._endings[-1].join()  # or the faults that wait for it would run out of patience
        return seen

    def reload(self, fault):
        worker = self._app.edit_config(fault.pick)
        self._app.process.send_signal(signal.SIGHUP)
        return {"worker": worker}

    def deploy(self, fault):
        """While a step runs a program. Other faults wait until the deploy has reached that step."""
        awaiting, overtaken = self._watch("awaiting_a_deploy"), self._watch("overtaken")
        self._app.open("deploying")
        try:
            if not within(TIME_TO_RECOVER, awaiting):
                return None
            seen = {"at": time.monotonic(), "until": float("inf"), "status": None}
            seen["release"], command = self._app.deploy()
            self._deploys.append(command)
            self._begin(threading.Thread(target=_see_out, args=(command, seen)))
            within(PATIENCE, lambda: overtaken() or seen["status"] is not None)
            return seen
        finally:
            self._app.close("deploying")

    def fill_disk(self, fault):
        """To the last byte, or into MOP's reserve. Other faults wait until something has been refused."""
        if self._emptying:
            self._emptying.join()
        volume, refused, seen = self._app.volume, self._watch("refused"), {}
        within(PATIENCE, lambda: volume.fill(leaving=fault.pick([0, 0, 2**20, 2**23])) or refused())

        def empty():
            volume.empty()
            seen["until"] = time.monotonic()

        self._emptying = self._begin(threading.Timer(fault.length * _LONGEST_FULL_DISK, empty))
        return seen

    def kill_redis(self, fault):
        self._redis.process.kill()
        self._redis.process.wait()
        time.sleep(fault.length)
        self._redis.start()
        return {}

    def freeze_redis(self, fault):
        return self._freeze(tree(self._redis.process.pid), fault.length * _LONGEST_SERVER_FREEZE)

    def kill_broker(self, fault):
        self._broker.kill()
        self._broker.launch()  # the next faults fall while it starts
        return {}

    def freeze_broker(self, fault):
        return self._freeze(tree(self._broker.process.pid), fault.length * _LONGEST_SERVER_FREEZE)

    def _relaunch_and_hold(self, seconds):
        """Returns whether the new MOP has come, in that time, to the worker that keeps it from RUNNING."""
        self._app.kill()
        self._app.open("hold_the_start")
        held = self._watch("held")
        self._app.launch()
        return within(seconds, lambda: any(self._is_in_the_tree(record["pid"]) for record in held()))

    def _is_in_the_tree(self, pid):
        return pid in (process.pid for process in self._app.tree())

    def _start_unheld(self):
        self._app.close("hold_the_start")
        self._app.start()

    def _watch(self, what):
        """A function that gives the records of that kind from now on."""
        first = len(self._app.records.read())
        return lambda: [record for record in self._app.records.read()[first:] if record["what"] == what]

    def _find(self, text, fault, patience=_PATIENCE_FOR_A_VICTIM):
        """One of the parent's descendants with that in its title, as a list; empty if there is none."""
        found = within(patience, lambda: titled(self._app.tree(), text))
        return found and [fault.pick(found)]

    def _freeze(self, processes, seconds):
        seen = _signal(processes, signal.SIGSTOP)
        self._begin(threading.Timer(seconds, send, (processes, signal.SIGCONT)))
        return seen and seen | {"until": time.monotonic() + seconds}

    def _begin(self, ending):
        self._endings.append(ending)
        ending.start()
        return ending


def _see_out(command, seen):
    with contextlib.suppress(subprocess.TimeoutExpired):
        command.wait(_LONGEST_DEPLOY)
    command.kill()
    seen.update(status=command.wait(), until=time.monotonic())


def _kill(processes):
    return _signal(processes, signal.SIGKILL)


def _signal(processes, number):
    named = processes and re.search(r": shop/(\w+)", title(processes[0]))
    if send(processes, number):
        return {"pid": processes[0].pid, "worker": named[1] if named else None}
    return None

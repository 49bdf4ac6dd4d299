"""A worker whose calls each have a fate, for the tests of sending ahead."""

import os
import signal
from random import Random

from support import until
from worker_runtime.system import linux

CODE = """
import fcntl, functools, gc, termios
from ipc.job_lane import WorkerEnd
from ipc.memory_file import MemoryFile

BEGUN = os.open("begun", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

@functools.cache
def tickets():  # the lane is sure to be there only once a job has come on it
    gc.unfreeze()
    return next(one for one in gc.get_objects() if type(one) is WorkerEnd).tickets

def behind():
    return int.from_bytes(fcntl.ioctl(tickets(), termios.FIONREAD, bytes(4)), sys.byteorder) // 8

def act(n, fate):
    tickets()
    os.write(BEGUN, b"%d %d\\n" % (n, os.getpid()))
    if fate != "quick":
        mark(fate, n=n, behind=behind(), in_a_series=MemoryFile.count > 0)
    if fate == "crash": os._exit(9)
    if fate == "exit": sys.exit(3)
    if fate == "hang": time.sleep(600)
    if fate == "freeze": os.kill(os.getpid(), signal.SIGSTOP)
    if fate == "self": mop.current().call("w", "action", {"n": -1, "fate": "quick"})
    return n

class W(mop.Worker):
    stop_timeout = 0.2
    @mop.action
    def hold(self): mark("hold"); wait_for("go")
    @mop.action
    def action(self, n, fate): return act(n, fate)
    @mop.on("work")
    def event(self, work): act(*work)
    @mop.on("for all", broadcast=True)
    def broadcast(self, work): act(*work)
    @mop.step(attempts=1)
    def step(self, work): return act(*work)
"""
CONFIG = 'routes.r.steps = ["step"]\n[workers.w]\ntarget = "app:W"\n'


def fates(seed, count, **unusual):
    """Far enough apart for the calls before each to be known as quick."""
    chance, planned = Random(seed), ["quick"] * count
    kinds = [kind for kind, times in unusual.items() for _ in range(times)]
    for stretch, kind in zip(chance.sample(range(1, count // 50), len(kinds)), kinds, strict=True):
        planned[50 * stretch + chance.randrange(16)] = kind
    return planned


def begun(app):
    whole_lines = (app.folder / "begun").read_text().split("\n")[:-1]  # one may be half written
    return [tuple(map(int, line.split())) for line in whole_lines]


def places(planned, *kinds):
    return {n for n, fate in enumerate(planned) if fate in kinds}


def each_began_once(app, planned):
    assert sorted(n for n, _ in begun(app)) == list(range(len(planned)))


def thaw(app, count):
    for mark in app.wait_for_marks("freeze", count):
        until(lambda pid=mark["pid"]: linux.is_stopped(pid))
        os.kill(mark["pid"], signal.SIGCONT)

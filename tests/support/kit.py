"""Imported by the workers under test."""

import ctypes
import json
import os
import time

import mop

FOLDER = os.getcwd()


def mark(what, **more):
    """Leave a record that the test can read, in the order in which things happened."""
    try:
        worker, replica = mop.current().name, mop.current().replica
    except mop.Error:
        worker = replica = None
    record = {"what": what, "worker": worker, "replica": replica, "pid": os.getpid(), "at": time.monotonic()}
    with open(f"{FOLDER}/marks", "ab", buffering=0) as file:
        file.write(json.dumps(record | more, default=str).encode() + b"\n")


def is_open(gate):
    return os.path.exists(f"{FOLDER}/{gate}.gate")


def wait_for(gate):
    while not is_open(gate):
        time.sleep(0.01)


def once(name):
    """True for the first caller, across all processes and restarts."""
    try:
        os.close(os.open(f"{FOLDER}/{name}.once", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def compute_holding_the_gil(seconds=None):
    """One native call, which neither checks for signals nor lets another thread run."""
    if seconds is None:
        sum(range(10**15))
    began = time.thread_time()
    sum(range(10**6))
    sum(range(int(10**6 * seconds / (time.thread_time() - began))))


def sleep_holding_the_gil(seconds):
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        ctypes.PyDLL(None).usleep(int(min(left, 1000) * 1e6))


class Traced(mop.Worker):
    def initialize(self):
        mark("initialize")

    def start(self):
        mark("start")

    def stop(self):
        mark("stop")

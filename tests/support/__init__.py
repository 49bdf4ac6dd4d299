import fcntl
import os
import shutil
import socket
import subprocess
import termios
import time

import psutil
import pytest

PATIENCE = 30


def until(condition, what="the condition", timeout=PATIENCE):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"gave up waiting for {what}")
        time.sleep(0.01)
    return value


def until_reached(goal, count, what):
    """For long work, which may be slow on a busy machine: fail only when `count()` stands still."""
    so_far = 0

    def further():
        now = count()
        return now > so_far and now

    while so_far < goal:
        so_far = until(further, f"more {what}, of {goal}")


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    """Below the kernel's own range and apart for each test process, so nothing takes it in the meantime."""
    global _ports_given
    while True:
        _ports_given += 1
        port = 10000 + os.getpid() % 100 * 200 + _ports_given % 200
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


_ports_given = 0


def need(condition, what):
    """Skip on a user's machine; fail in CI."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return condition


def need_program(name):
    return need(shutil.which(name), f"{name} to be installed")


def need_namespaces():
    works = (
        subprocess.run("unshare --pid --fork --mount-proc true", shell=True, capture_output=True).returncode
        == 0
    )
    need(works, "the privilege to make namespaces with unshare")


def take_terminal():
    """For `preexec_fn`: make stdin the controlling terminal."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)

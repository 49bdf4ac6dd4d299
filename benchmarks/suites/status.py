"""`mop status` and `supervisorctl status`, with 61 workers."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.compare import SUBJECT, Comparison, Figures, at_most, take_turns
from benchmarks.lifecycle import WORKERS
from benchmarks.supervisors import Workload, mop, supervisord
from benchmarks.trial import Setup, TrialFailed, launch

PEER = "supervisorctl"
WORKLOAD = Workload("light_worker", WORKERS)
SETTLE_SECONDS = 2  # supervisord notes that a process is running only at its next tick
CALLS = 11


def run(rounds: int) -> list[Comparison]:
    contenders = {
        SUBJECT: partial(ask, partial(mop, WORKLOAD), ["mop", "status"]),
        PEER: partial(ask, supervisord_with_socket, [PEER, "--configuration", "supervisord.conf", "status"]),
    }
    samples = take_turns(contenders, rounds)
    return [Comparison("The command, from launch to exit, ms", samples["time"], [at_most(1, of=PEER)])]


def supervisord_with_socket(folder: Path) -> list[str]:
    command = supervisord(WORKLOAD, folder)
    with open(folder / "supervisord.conf", "a") as file:
        file.write(f"""
[unix_http_server]
file = {folder}/control

[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface

[supervisorctl]
serverurl = unix://{folder}/control
""")
    return command


def ask(setup: Setup, command: list[str]) -> Figures:
    installed = [Path(sys.executable).with_name(command[0]), *command[1:]]
    with launch(setup) as trial:
        trial.expect("ready", WORKERS)
        time.sleep(SETTLE_SECONDS)
        root = trial.tree.member(trial.tree.root.pid)
        folder, environment, times = root.cwd(), root.environ(), []
        for _ in range(CALLS):
            began = time.monotonic()
            done = subprocess.run(installed, cwd=folder, env=environment, capture_output=True, text=True)
            times.append(time.monotonic() - began)
            if done.stdout.lower().count(" running ") != WORKERS:
                raise TrialFailed(f"{command[0]} did not list every worker:\n{done.stdout}{done.stderr}")
    return {"time": median(times) * 1000}

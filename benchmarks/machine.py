"""The hardware and versions that a set of figures belongs to."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path

import psutil

from benchmarks.supervisors import PM2, has_pm2


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} CPUs, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}, "
        f"load {os.getloadavg()[0]:.2f}\n{', '.join(_versions())}"
    )


def _versions() -> list[str]:
    peers = re.findall(r"^[\w.-]+", Path(__file__).with_name("requirements.txt").read_text(), re.MULTILINE)
    versions = [f"Python {platform.python_version()}"]
    versions += [f"{name} {importlib.metadata.version(name)}" for name in ("mop-supervisor", "pyzmq", *peers)]
    if has_pm2():
        versions.append("pm2 " + json.loads((PM2 / "package.json").read_text())["version"])
        versions.append("node " + subprocess.check_output(["node", "--version"], text=True).strip("v\n"))
    return versions

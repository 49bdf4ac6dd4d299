"""What the suites about routes share: two worker processes, beside one that stores and times the runs."""

import contextlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.compare import Figures
from benchmarks.trial import Setup, launch

PYTHON = shlex.quote(sys.executable)
TESTS = Path(__file__).parents[1] / "tests"
_REDIS = "redis-server --port 0 --unixsocket redis.sock --unixsocketperm 700 --save ''"


@contextlib.contextmanager
def private_rabbitmq() -> Iterator[Any]:
    """A node, or None if there can be none."""
    sys.path.append(str(TESTS))
    from support import rabbit

    if not (rabbit.BIN / "rabbitmq-server").exists():
        print("RabbitMQ is left out: it is not installed.")
        yield None
        return
    with rabbit.Cluster() as cluster:
        yield cluster.nodes[0]


def beside(workers: str, program: str, timing: str, runs: int) -> list[str]:
    """`workers` is a shell command, and `timing` names a function in programs/stepping.py."""
    return timed(workers, f"import stepping, {program}; stepping.{timing}({program}.start, {runs})")


def timed(workers: str, timer: str) -> list[str]:
    """`workers` is a shell command, and `timer` is Python."""
    return ["sh", "-c", f"{workers} & exec {PYTHON} -c {shlex.quote(timer)}"]


def celery_workers(program: str, threads: int = 4) -> str:
    """While tasks wait for confirms, threads have twice the rate of solo or prefork."""
    pool = f"--pool {'threads' if threads > 1 else 'solo'} --concurrency {threads} --prefetch-multiplier 16"
    alone = "--without-gossip --without-mingle --without-heartbeat"
    worker = f"{PYTHON} -m celery --app {program} worker {pool} {alone} --loglevel warning"
    return f"{worker} --hostname a & {worker} --hostname b"


def dbos_workers(program: str) -> str:
    script = f"{PYTHON} {program}.py"
    return f"{script} prepare; {script} a & {script} b"


def with_redis(workers: str, options: str = "") -> str:
    """A private one, which by default stores nothing on disk."""
    return f"{_REDIS} {options} & until [ -S redis.sock ]; do sleep 0.01; done; {workers}"


def with_own_queues(command: list[str], folder: Path, url: str) -> list[str]:
    """For a peer's turn."""
    return ["env", f"BROKER_URL={url}", f"QUEUE={folder.name}", *command]


def empty_step(folder: Path, url: str | None = None, *, each: bool = False) -> list[str]:
    """MOP alone, with a route of that one step."""
    step = '{ step = "nothing", each = true }' if each else '"nothing"'
    configure(folder, url, step, "each_mop:Worker")
    return [sys.executable, "-m", "mop", "run"]


def mop(timing: str, runs: int, folder: Path, url: str | None = None) -> list[str]:
    configure(folder, url, '"first", "second", "third"', "route_mop:Worker")
    return beside(f"{PYTHON} -m mop run", "route_mop", timing, runs)


def configure(folder: Path, url: str | None, steps: str, target: str) -> None:
    broker = f'broker.url = "{url}"' if url else ""
    (folder / "mop.toml").write_text(f"""
name = "{folder.name}"
{broker}
routes.route.steps = [{steps}]
workers.worker = {{ target = "{target}", replicas = 2 }}
""")


def figures(setup: Setup, *events: str) -> Figures:
    with launch(setup) as trial:
        return {event: trial.expect(event)[0].value for event in events}

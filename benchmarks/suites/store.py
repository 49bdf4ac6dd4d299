"""`store.get` against `shared.get`, and `store.put` against diskcache with full syncs."""

import shlex
import sys
from functools import partial
from pathlib import Path

from benchmarks.compare import SUBJECT, Comparison, Samples, at_least, take_turns
from benchmarks.rates import total_rate
from benchmarks.trial import launch

SHARED, DISKCACHE = "shared", "diskcache"


def run(rounds: int) -> list[Comparison]:
    return [*compare_reads(rounds), compare_writes(1, rounds), compare_writes(4, rounds)]


def compare_reads(rounds: int) -> list[Comparison]:
    samples: dict[str, Samples] = {keys: {SUBJECT: [], SHARED: []} for keys in ("one key", "40,000 keys")}
    for _ in range(rounds):
        with launch(partial(workers, "Reader", 1)) as trial:
            for by_space in samples.values():
                for rates in by_space.values():
                    rates.append(trial.expect("rate")[0].value)
    return [
        Comparison(f"Calls of store.get per second, of {keys}", rates, [at_least(0.8, of=SHARED)])
        for keys, rates in samples.items()
    ]


def compare_writes(writers: int, rounds: int) -> Comparison:
    setups = {SUBJECT: partial(workers, "Writer", writers), DISKCACHE: partial(scripts, writers)}
    samples = take_turns({name: partial(total_rate, it, writers) for name, it in setups.items()}, rounds)
    title = f"Calls of store.put per second, {writers} at a time"
    return Comparison(title, samples["rate"], [at_least(1, of=DISKCACHE)])


def workers(target: str, replicas: int, folder: Path) -> list[str]:
    (folder / "mop.toml").write_text(f"""
[workers.w]
target = "storing:{target}"
replicas = {replicas}
settings.writers = {replicas}
""")
    return [sys.executable, "-m", "mop", "run"]


def scripts(writers: int, folder: Path) -> list[str]:
    one = f"{shlex.quote(sys.executable)} storing.py {writers} & "
    return ["sh", "-c", f"{one * writers}sleep infinity"]

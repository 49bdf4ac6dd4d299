"""Counts the types of node in the standard library's source. As a script, it does so with `Pool.map`."""

import ast
import sysconfig
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from reporting import report

LEFT_OUT = {"test", "tests", "idle_test", "site-packages", "dist-packages"}  # some hold bad syntax on purpose
WARM_UP_FILES, WARM_UP_SECONDS = 20, 1.0

Counts = dict[str, int]


def count(file: str) -> Counts:
    return dict(Counter(type(node).__name__ for node in ast.walk(ast.parse(Path(file).read_bytes()))))


def join(parts: Iterable[Counts]) -> Counts:
    total = Counter[str]()
    for counts in parts:
        total.update(counts)
    return dict(total)


def measure(job: Callable[[list[str]], Counts]) -> None:
    """Small jobs come first, until both processes have had the time to start."""
    library = Path(sysconfig.get_path("stdlib"))
    folders = [one for one in library.iterdir() if one.is_dir() and one.name not in LEFT_OUT]
    found = [*library.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))]
    files = sorted(str(file) for file in found if LEFT_OUT.isdisjoint(file.relative_to(library).parts))
    job(files[:WARM_UP_FILES])
    warm_at = time.monotonic() + WARM_UP_SECONDS
    while time.monotonic() < warm_at:
        job(files[:WARM_UP_FILES])
    began = time.perf_counter()
    counts = job(files)
    report("rate", len(files) / (time.perf_counter() - began))
    report("digest", zlib.crc32(repr(sorted(counts.items())).encode()))


if __name__ == "__main__":
    from multiprocessing import Pool

    with Pool(2) as pool:
        measure(lambda files: join(pool.map(count, files)))

"""The three-step route on huey. Each task queues the next, and no result is kept.

huey deletes a task before it runs it, so unlike the others it loses the step that a crash interrupts.
"""

from huey import SqliteHuey
from stepping import step

huey = SqliteHuey(filename="huey.db", fsync=True, results=False, timeout=60)


@huey.task()
def first(run: int) -> None:
    step(0, run)
    second(run)


@huey.task()
def second(run: int) -> None:
    step(1, run)
    third(run)


@huey.task()
def third(run: int) -> None:
    step(2, run)


def start(runs: range) -> None:
    for run in runs:
        first(run)

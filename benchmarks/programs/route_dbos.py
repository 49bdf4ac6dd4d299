"""The three-step route as a queued DBOS workflow. As a script, it is a worker, or makes the database."""

import contextlib
import signal
import sqlite3
import sys

from dbos import DBOS, DBOSClient
from stepping import step

URL = "sqlite:///dbos.db"
THREADS = 32

durable_step = DBOS.step(name="step")(step)


@DBOS.workflow(name="route")
def route(run: int) -> None:
    for index in range(3):
        durable_step(index, run)


def start(runs: range) -> None:
    client = DBOSClient(system_database_url=URL)
    for run in runs:
        client.enqueue({"workflow_name": "route", "queue_name": "runs"}, run)
    client.destroy()


def launch(executor: str) -> None:
    # With no Conductor key and no OTLP, it connects to nothing.
    config = {"name": "bench", "application_version": "1", "enable_otlp": False, "log_level": "WARNING"}
    DBOS(config=config | {"system_database_url": URL, "executor_id": executor})
    DBOS.launch()


def main(threads: int) -> None:
    if sys.argv[1] == "prepare":
        with contextlib.closing(sqlite3.connect("dbos.db")) as db:
            db.execute(
                "PRAGMA journal_mode = WAL"
            )  # faster than its default, and still synced at each commit
        launch("prepare")
        DBOS.register_queue("runs", worker_concurrency=threads, polling_interval_sec=0.01)
        DBOS.destroy()
    else:
        launch(sys.argv[1])
        signal.pause()


if __name__ == "__main__":
    main(THREADS)

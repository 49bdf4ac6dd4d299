"""Harm done to a real application, which the records and the checker must bring to light."""

import contextlib
import fcntl
import shutil
import sqlite3
import subprocess

import pytest

from soak import checker
from soak.application import Application
from soak.evidence import gather


@pytest.fixture
def app(tmp_path):
    app = Application(tmp_path / "shop")
    yield app
    app.tear_down()


def work_briefly(app):
    app.start()
    app.wait_for_marks("stored", 3)
    app.wait_for_marks("accepted", 3, "starter")
    app.wait_for_marks("large_stored")
    app.wind_down()


def test_rows_deleted_from_the_database_are_missed(app, tmp_path):
    work_briefly(app)
    key, run = app.marks("stored")[1]["key"], app.records.select("accepted", route="order")[1]["run"]
    copy = shutil.copy(app.volume.path / "state.db", tmp_path)  # SQLite cannot follow that path
    with contextlib.closing(sqlite3.connect(copy)) as database, database:
        assert (
            database.execute("DELETE FROM entries WHERE key IN (?, ?)", [key.encode(), b"large"]).rowcount
            == 2
        )
        assert database.execute("DELETE FROM runs WHERE id = ?", [run]).rowcount == 1
    shutil.copy(copy, app.volume.path)
    app.read_back()

    problems = checker.problems(gather(app.folder, app.records))
    assert problems.pop("enough_happened")
    assert "the large key held None" in problems.pop("large_values_came_back_whole")[0]
    assert problems == {
        "every_acknowledged_write_is_there": [f"key {key} holds None, not {key[::-1]!r}"],
        "every_accepted_run_ended": [f"run {run} got through its steps, but its status is unknown"],
    }


def test_a_process_that_outlives_its_replica_is_noticed_by_the_next_and_at_the_end(app):
    with open(app.folder / "family.0.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stray = subprocess.Popen(["sleep", "600"], cwd=app.folder, pass_fds=[lock.fileno()])
    try:
        work_briefly(app)
        problems = checker.problems(gather(app.folder, app.records))
    finally:
        stray.kill()
        stray.wait()
    assert problems["no_process_is_left"] == [f"pid {stray.pid} (sleep 600) is still alive"]
    (overlap,) = problems["no_replica_had_two_live_processes"]
    assert overlap.startswith("family.0 began")

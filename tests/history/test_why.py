"""The history of a real MOP, as `mop why` and the service lane give it."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
import time
from pathlib import Path

import psutil
import pytest
from support import alive, until
from support.app import NOBODY
from support.volume import Volume

import mop
from ipc import requests
from mop.history.looking import look
from mop.problems.saved import SavedFile
from mop.state.history_file import Selection
from worker_runtime.client.connection import Connection

OPEN_THEN = re.compile(r"Open then:\n(    .*\n)*    error: noisy")
ONE = 'workers.w.target = "app:W"\n'


def asked(folder, *arguments, **options):
    return Connection(str(folder)).request(requests.GetHistory(*arguments, **options))


def on_disk(folder, name=None, *kinds):
    return look(str(folder), Selection(name, kinds)).entries


def outcomes(entries):
    return [entry["outcome"] for entry in entries]


def contents(folder):
    found = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.stat().st_size, path.stat().st_uid) for path in found}


def test_after_a_kill_of_everything_the_last_hang_and_the_kill_are_still_told(app):
    config = """
    [workers.w]
    target = "app:W"
    work_timeout = 0.3
    stop_timeout = 25
    [workers.noisy]
    target = "app:noisy"
    interval = 0.001
    replicas = 2
    settings.password = "hunter22"
    """
    code = """
    def W():
        print("about to read with hunter22")
        time.sleep(600)  # never ends
    def noisy():
        time.sleep(0.005)
        raise ValueError(f"hunter22 at {time.time()}")
    """
    folder = app.start(config, code, checks=0.2).folder / ".mop"
    (hang,) = until(lambda: on_disk(folder, "w", "restart"))
    until(lambda: any(entry["count"] > 20 for entry in on_disk(folder, "noisy.1")))
    assert alive(hang["pid"])
    assert not on_disk(folder, None, "end")
    until(lambda: on_disk(folder, "noisy", "problem"))
    until(lambda: "noisy" in [problem["worker"] for problem in SavedFile(str(folder)).read().problems])
    everything = [psutil.Process(app.process.pid), *app.tree()]
    for stop in (psutil.Process.suspend, psutil.Process.kill):
        for process in everything:
            with contextlib.suppress(psutil.NoSuchProcess):
                stop(process)
    app.wait()
    if os.geteuid() == 0:
        for path in contents(folder):
            os.chown(path, NOBODY, NOBODY)
    before = contents(folder)

    app.write('workers.other.target = "app:other"', "def other(): pass")
    told = app.cli("why", "w").stdout
    assert "w.0  timeout: do_work ran for longer than 300ms" in told
    assert "app.py:7, in W: time.sleep(600)  # never ends" in told
    assert "about to read with ***" in told
    ending = app.cli("why").stdout
    assert "MOP is not running" in ending and "MOP was killed between" in ending and OPEN_THEN.search(ending)
    failures = json.loads(app.cli("why", "noisy.1", "--json").stdout)
    cycles = [entry for entry in failures if entry["kind"] == "cycle"]
    assert ({entry["replica"] for entry in failures}, len(cycles)) == ({1}, 6)
    assert cycles[-1]["line"]["function"] == "noisy"
    assert contents(folder) == before
    assert not any(b"hunter22" in path.read_bytes() for path in folder.glob("history.*"))

    for path in contents(folder):
        os.chown(path, os.geteuid(), os.getegid())
    app.start()
    assert asked(folder, "w", ("restart",)) == [hang]
    ending = app.cli("why").stdout
    assert "It had run for at least " in ending
    assert f"as pid {app.process.pid}" in ending and "MOP was killed" in ending and OPEN_THEN.search(ending)
    app.stop()
    ending = app.cli("why").stdout
    assert (
        ending.index("MOP stopped: got SIGTERM")
        < ending.index("Before that")
        < ending.index("  MOP was killed")
    )
    assert app.cli("why", "nobody").returncode == 2


def test_slots_and_jobs_have_their_outcomes_across_a_kill(app):
    config = """
    workers.job = { target = "app:job", once = true }
    workers.good = { target = "app:Good", cron = "* * * * * *", catch_up = 0 }
    workers.bad = { target = "app:bad", cron = "* * * * * *" }
    workers.long = { target = "app:long", cron = "* * * * * *", stop_timeout = 0.1 }
    routes.fine = { steps = ["fine"], cron = "* * * * * *" }
    routes.broken = { steps = ["broken"], cron = "* * * * * *" }
    """
    code = """
    def job():
        if is_open("fail"): raise KeyError("no such table")
    class Good(mop.Worker):
        def do_work(self): pass
        @mop.step
        def fine(self, payload): pass
        @mop.step(attempts=1)
        def broken(self, payload): raise ValueError("out of stock")
    def bad(): 1 / 0
    def long(): mark("long"); time.sleep(600)
    """
    folder = app.start(config, code).folder / ".mop"
    wanted = {
        ("good", "succeeded"),
        ("bad", "failed"),
        ("route/fine", "succeeded"),
        ("route/broken", "failed"),
    }
    until(lambda: wanted <= {(it["worker"], it["outcome"]) for it in on_disk(folder, None, "slot")})
    app.client.trigger("good")
    assert outcomes(asked(folder, "good", ("cycle",))) == ["succeeded"]
    assert "slot" in (told := app.cli("why", "bad").stdout) and "in bad: def bad(): 1 / 0" in told
    assert "broken: ValueError: out of stock" in app.cli("why", "broken").stdout
    with pytest.raises(mop.Invalid, match="from 1 to 500"):
        asked(folder, limit=10**9)
    app.wait_for_marks("long")
    app.kill()
    ended = time.time()
    until(lambda: time.time() > ended + 2.1)
    app.start().wait_for_event("cron_slots_missed", "good")
    assert "missed" in outcomes(asked(folder, "good", ("slot",)))
    assert asked(folder, "long", ("slot",))[-1]["detail"] == "MOP itself ended"
    app.wait_for_marks("long", 2)
    app.stop()
    assert outcomes(on_disk(folder, "long", "slot")).count("interrupted") == 2

    app.open("fail")
    assert app.launch().wait() == 1
    assert outcomes(on_disk(folder, "job", "job")) == ["failed", "succeeded", "succeeded"]
    ending = app.cli("why").stdout
    assert "MOP failed to start: job did not succeed: KeyError: 'no such table'" in ending
    assert "exited with 1" in ending and "in job: if is_open" in ending


def test_a_history_that_is_locked_deleted_damaged_or_newer_stops_nothing(app):
    folder = app.start(ONE, "def W(): pass").folder / ".mop"
    file = folder / "history.db"

    def restart_is_written():
        pid = app.worker("w")["pid"]
        app.client.restart("w")
        return lambda: (
            pid in [entry["pid"] for entry in on_disk(folder, "w", "restart") if entry["exit_status"] == 0]
        )

    until(restart_is_written())
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute("BEGIN EXCLUSIVE")
        written = restart_is_written()
        assert "locked" in app.wait_for_event("history_failing")["message"]
        told = app.cli("why", "w")
        assert (told.returncode, told.stdout.count("requested:"), "locked" in told.stderr) == (0, 2, True)
        assert app.status()["healthy"]
    app.wait_for_event("history_recovered")
    until(written)

    def make_newer():
        with contextlib.closing(sqlite3.connect(file)) as db:
            db.execute("PRAGMA user_version = 99")

    harms = {
        "was deleted": file.unlink,
        "is damaged": lambda: file.write_text("x" * 5000),
        "newer MOP": make_newer,
    }
    for count, (words, harm) in enumerate(harms.items(), 1):
        harm()
        until(restart_is_written())
        assert words in app.wait_for_event("history_reset", count=count)["message"]
        until(lambda: on_disk(folder, None, "start"))
    assert [len(app.events(name)) for name in ("history_failing", "history_reset")] == [1, 3]
    assert (folder / "history.db.damaged").read_text() == "x" * 5000
    assert (folder / "history.db.newer").exists()
    assert app.cli("why", "w").stdout.count("requested:") == 5
    assert app.stop() == 0
    file.write_text("x" * 5000)
    told = app.cli("why")
    assert "MOP stopped: got SIGTERM" in told.stdout and "history.db is damaged" in told.stderr


def test_a_disk_that_hangs_holds_up_neither_restarts_nor_the_stop(app):
    folder = app.start(ONE, "def W(): pass").folder / ".mop"
    until(lambda: on_disk(folder, None, "start"))
    os.mkfifo(folder / "history.db-journal")  # SQLite waits for ever to open it
    app.client.restart("w")
    assert "slow to answer" in app.wait_for_event("history_failing")["message"]
    app.client.restart("w")
    assert (app.status()["healthy"], app.stop(), len(app.events("history_failing"))) == (True, 0, 1)
    (folder / "history.db-journal").unlink()
    assert outcomes(on_disk(folder, None, "end")) == ["stopped"]


def test_a_full_volume_holds_entries_back_and_still_tells_a_stop_from_a_kill(app, monkeypatch):
    with contextlib.closing(Volume(app, "2m", monkeypatch)) as disk:
        disk.start(ONE, "def W(): pass", checks=0.2)
        until(lambda: on_disk(disk.path, None, "start"))
        free = shutil.disk_usage(disk.path).free
        (disk.path / "filler").write_bytes(bytes(free - 300_000))  # the reserve is 512 KiB
        app.client.restart("w")
        assert "volume is full" in app.wait_for_event("history_failing")["message"]
        assert (outcomes(asked(disk.path, "w", ("restart",))), on_disk(disk.path, "w")) == (["requested"], [])
        disk.empty()
        app.wait_for_event("history_recovered")
        assert on_disk(disk.path, "w", "restart")
        disk.fill()
        app.stop()
        assert outcomes(on_disk(disk.path, None, "end")) == ["stopped"]


def test_it_moves_with_the_state_folder_and_keeps_its_retention(app):
    first, second, link = app.folder / "one", app.folder / "two", app.folder / "live"
    app.write("history_retention = 3\n" + ONE, "def W(): pass", checks=0.1)
    for release in (first, second):
        release.mkdir()
        for name in ("mop.toml", "app.py", "kit.py"):
            shutil.copy(app.folder / name, release)
    link.symlink_to(first)
    app.config = link / "mop.toml"
    app.start()
    (app.folder / "next").symlink_to(second)
    (app.folder / "next").replace(link)
    app.wait_for_event("state_dir_moved")
    shutil.rmtree(first)
    moved = app.folder / "live.state/.mop"
    Connection(str(moved)).request(requests.Restart("w"))
    until(lambda: on_disk(moved, "w", "restart"))
    until(lambda: not on_disk(moved))
    assert not app.events("history_failing") + app.events("history_reset")


def test_a_state_folder_of_the_first_release_has_no_history_and_is_left_alone(app):
    released = Path(__file__).parents[1] / "released/0.1.0/sqlite"
    folder = Path(shutil.copytree(released, app.write(ONE).folder / ".mop"))
    before = contents(folder)
    told = [app.cli("why", *name) for name in ([], ["w"])]
    assert [it.returncode for it in told] == [0, 0]
    assert "has no end" in told[0].stdout and "nothing on w" in told[1].stdout
    assert contents(folder) == before

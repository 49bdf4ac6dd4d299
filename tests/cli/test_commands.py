import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import alive
from support.app import MOP

ONE = '[workers.w]\ntarget = "app:W"\n'


@pytest.mark.parametrize("command", [["status"], ["health"], ["why", "w"], ["stack", "w"], ["shutdown"]])
def test_with_nothing_running_a_command_says_so_and_exits_3(app, command):
    result = app.write(ONE).cli(*command)
    assert (result.returncode, "not running" in result.stderr) == (3, True)


def test_a_socket_left_by_a_killed_mop_is_not_running_either(app):
    app.start(ONE, "W = Traced").kill()
    assert app.cli("status").returncode == 3


def test_status_as_a_table_and_as_json(app):
    app.start(ONE + "replicas = 2", "def W(): pass")
    status = json.loads(app.cli("status", "--json").stdout)
    assert (status["name"], status["state"], status["pid"]) == ("shop", "RUNNING", app.process.pid)
    assert [(it["name"], it["replica"], it["healthy"], it["last_restart"]) for it in status["workers"]] == [
        ("w", 0, True, None),
        ("w", 1, True, None),
    ]
    assert all(
        it["memory_bytes"] > 10**6 and it["uptime_seconds"] >= 0 and it["next_run"]
        for it in status["workers"]
    )
    rows = [line.split()[:3] for line in app.cli("status").stdout.splitlines() if line.startswith("w.")]
    assert rows == [[f"w.{it['replica']}", "running", str(it["pid"])] for it in status["workers"]]


def test_commands_need_neither_the_applications_variables_nor_a_file_that_parses(app):
    app.start(ONE + 'settings.dsn = "${DSN}"', "W = Traced", env={"DSN": "x"})
    assert app.cli("health").returncode == 0
    app.config.write_text("[[[")
    assert app.cli("health").returncode == 0


def test_an_unknown_worker_is_a_mistake_that_lists_the_known(app):
    result = app.start(ONE, "W = Traced").cli("why", "nobody")
    assert (result.returncode, result.stderr) == (2, "mop: there is no worker named 'nobody'; there are: w\n")


def test_shutdown_returns_when_it_is_over(app):
    app.start(ONE, "class W(mop.Worker):\n    def stop(self): time.sleep(0.5); mark('stop')")
    assert app.cli("shutdown").returncode == 0
    assert app.marks("stop")
    assert not alive(app.process.pid)
    assert app.wait() == 0


@pytest.mark.parametrize("command", [MOP, [*MOP, "run"], [Path(sys.executable).with_name("mop")]])
def test_every_way_to_run_finds_the_file_through_mop_config(app, command):
    app.write(ONE, "def W(): mark('here', folder=os.getcwd()); mop.current().supervisor.shutdown()")
    assert subprocess.run(command, env={"MOP_CONFIG": str(app.config)}, cwd="/", timeout=30).returncode == 0
    assert app.marks()[0]["folder"] == str(app.folder)


def test_check_prints_the_plan_and_calls_no_hook(app):
    code = """
    class Db(Traced):
        start_priority, stop_priority, stop_timeout = 1, 1, "1m"
    class W(Traced):
        cron, timezone = "0 6 * * *", "Asia/Tokyo"
        def __init__(self): mark("made")
        def do_work(self): mark("cycle")
    """
    result = app.write(ONE + 'replicas = 2\n[workers.db]\ntarget = "app:Db"', code).cli("check")
    assert result.returncode == 0
    assert "Start order\n  1. db\n  2. w x2\n\nStop order\n  1. db\n  2. w x2\n" in result.stdout
    assert "Longest possible stop: 1m20s" in result.stdout
    assert result.stdout.count("06:00:00 JST") == 3
    assert "db both starts and stops before w" in result.stdout
    assert not app.marks()
    assert not (app.folder / ".mop").exists()


def test_check_names_every_target_that_does_not_import(app):
    (app.folder / "dies.py").write_text("import os\nos._exit(5)")
    config = 'workers.a.target = "app:Tracd"\nworkers.b.target = "nowhere:W"\nworkers.c.target = "dies:W"'
    result = app.write(config, "").cli("check")
    assert result.returncode == 1
    assert all(
        part in result.stderr for part in ("did you mean 'Traced'?", "no module named 'nowhere'", "code 5")
    )
    assert "Traceback" not in result.stderr


def test_init_overwrites_nothing(app):
    (app.folder / "app.py").write_text("mine")
    assert app.cli("init").returncode == 2
    assert (app.folder / "app.py").read_text() == "mine"
    assert not app.config.exists()


def test_a_payload_that_is_nested_too_deep_is_a_mistake(app):
    result = app.write(ONE).cli("routes", "start", "any", "[" * 100_000)
    assert (result.returncode, result.stderr) == (2, "mop: the payload is nested too deep\n")

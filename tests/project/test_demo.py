import re
import shlex
import shutil
import socket
import sys

import pytest
from support import PATIENCE, free_port, need_program, until
from support.web import fetch


@pytest.fixture
def make_demo(checkout, app):
    """Runs the Makefile's target on a copy of the example, in this environment as it is."""
    leftovers = shutil.ignore_patterns(".mop", "__pycache__")
    shutil.copytree(checkout / "docs/examples/census", app.folder, ignore=leftovers, dirs_exist_ok=True)
    make = [need_program("make"), "-f", checkout / "Makefile", f"--assume-old={sys.prefix}/installed", "demo"]

    def launch(port, seconds):
        variables = [
            f"VENV={sys.prefix}",
            "MOP_CONFIG=mop.toml",
            f"DEMO_PORT={port}",
            f"DEMO_SECONDS={seconds}",
        ]
        # The shell drops the --config that `launch` adds.
        return app.launch(["sh", "-c", f"exec {shlex.join(map(str, make + variables))}"])

    return launch


def test_the_demo_shows_its_progress_explains_its_deadlock_and_ends_in_order(make_demo):
    port = free_port()
    app = make_demo(port, seconds=6)

    address = rf"Open the dashboard: http://127\.0\.0\.1:{port}(\S+)#/\?run=census-1\n"
    path = until(lambda: re.search(address, app.text), "the address")[1]
    assert (fetch(port, path).status, fetch(port, "/dashboard", "POST", path).status) == (
        200,
        200,
    )  # it signs in
    assert app.process.wait(4 * PATIENCE) == 0

    rest = text = app.text
    for expected in (
        "[report.0] started census-1",
        "[longest.0] worker_auto_restart: timeout: do_work ran for longer than 2s",
        "in announce_record",
        "with self.lock:",
        "[longest.0] worker_restarted",
        "[report.0] census of",
        "application_draining: a shutdown was requested",
        "[parser.0] worker_stopped",
        "application_shutdown",
    ):
        _, found, rest = rest.partition(expected)
        assert found, f"{expected!r} is missing, or out of order"
    assert text.count("worker_auto_restart") == 1
    assert "Traceback" not in text
    done, total = map(int, re.findall(r"\[report\.0\] \[#+\.*\] (\d+) of (\d+) files", text)[0])
    assert 0 < done < total
    assert f"census of {total:,} files" in text
    assert re.search(r"\[longest\.0\] the longest function so far is \w+ in \S+\.py, at \d+ lines", text)


def test_a_port_in_use_ends_the_demo_with_the_reason(make_demo):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        app = make_demo(taken.getsockname()[1], seconds=6)
        assert app.wait() != 0
    assert "cannot listen on" in app.text
    assert "Open the dashboard" not in app.text


def test_stopping_make_stops_the_demo_in_order_and_the_next_one_goes_on(make_demo):
    for beginning in ("started census-1", "going on with census-1"):
        app = make_demo(free_port(), seconds=600)
        until(lambda app=app: "application_running" in app.text, "the start")
        app.stop()
        assert beginning in app.text
        assert "application_shutdown" in app.text

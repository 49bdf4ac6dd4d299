import json
import os
import signal
import sys
import tracemalloc

import psutil
import pytest
from support import alive, free_port, need_program, until

from mop.builtins import command
from worker_runtime.errors import Refused

REDIS = """
[workers.redis]
command = ["redis-server", "--port", "0", "--unixsocket", "r.sock", "--unixsocketperm", "700", "--save", ""]
probe = { command = ["redis-cli", "-s", "r.sock", "ping"] }
start_priority = 10

[workers.user]
target = "app:User"
"""
USER = r"""
import socket
def ping():
    with socket.socket(socket.AF_UNIX) as server:
        server.connect("r.sock"); server.sendall(b"PING\r\n")
        return server.recv(100).decode().strip()
class User(mop.Worker):
    def initialize(self): mark("initialize", answer=ping())
    def stop(self): time.sleep(0.2); mark("stop", answer=ping())
"""


def test_redis_serves_a_later_worker_from_initialize_to_stop_and_is_restarted_when_frozen(app):
    need_program("redis-server")
    frozen = app.start(REDIS, USER, checks=0.5).worker("redis")["pid"]
    assert psutil.Process(frozen).name() == "redis-server"
    os.kill(frozen, signal.SIGSTOP)
    restart = app.wait_for_restart("redis")["last_restart"]
    was_in_a_probe = restart["reason"] == "unresponsive"  # which then waits, so that checks are missed
    assert was_in_a_probe or (restart["reason"], "SIGSTOP" in restart["detail"]) == ("unhealthy", True)
    assert not alive(frozen)
    assert app.stop() == 0
    assert [(mark["what"], mark["answer"]) for mark in app.marks()] == [
        ("initialize", "+PONG"),
        ("stop", "+PONG"),
    ]
    assert any("ready to accept connections" in message.lower() for message in app.messages("redis"))


SERVER = """
import http.server, sys, kit
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if kit.is_open("sick") else 204); self.end_headers()
    def log_message(self, *_): pass
kit.mark("launched"); kit.wait_for("listen")
with http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler) as server:
    server.timeout = 0.05
    while not kit.is_open("deaf"): server.handle_request()
kit.wait_for("never")
"""


@pytest.mark.parametrize(
    ("probe", "fault", "detail"),
    [
        ('tcp = "127.0.0.1:PORT"', "deaf", "refused"),
        ('http = "http://127.0.0.1:PORT/up"', "sick", "HTTP status 503"),
    ],
)
def test_a_probe_gates_the_start_and_is_the_health_check(app, probe, fault, detail):
    config = f'[workers.web]\ncommand = ["{sys.executable}", "server.py", "PORT"]\nprobe = {{ {probe} }}\nstart_priority = 1\n'
    (app.folder / "server.py").write_text(SERVER)
    app.write(
        config.replace("PORT", str(free_port())) + '[workers.later]\ntarget = "app:Traced"', "", checks=0.3
    )
    app.launch().wait_for_marks("launched")
    assert (app.worker("web")["state"], app.marks("initialize")) == ("starting", [])
    app.open("listen")
    app.wait_for_state("RUNNING")
    app.open(fault)
    assert detail in app.wait_for_event("worker_auto_restart", "web")["message"]
    assert app.stop() == 0


@pytest.mark.parametrize(
    ("end", "detail"),
    [
        ("exit 0", "exited with code 0"),
        ("exit 5", "exited with code 5"),
        ("kill -TERM $$", "SIGTERM"),
        ("kill -SEGV $$", "SIGSEGV"),
    ],
)
def test_a_program_that_ends_is_restarted_with_its_own_status(app, end, detail):
    script = f"until test -e end.gate; do sleep 0.02; done; rm end.gate; {end}"
    app.start(f'workers.p.command = ["sh", "-c", "{script}"]', "").open("end")
    restart = app.wait_for_restart("p")["last_restart"]
    assert (restart["reason"], restart["stack"]) == ("exited", None)
    assert detail in restart["detail"]


def test_a_program_that_ends_before_its_probe_passes_fails_the_start(app):
    app.write('workers.p = { command = ["sh", "-c", "echo bad flag; exit 4"], probe.command = ["false"] }')
    assert app.launch().wait() == 1
    assert "exited with code 4 during start" in app.events("worker_start_failed")[0]["message"]
    assert "bad flag" in app.messages("p")


def test_only_the_end_of_a_probes_output_is_kept_and_an_endless_one_is_ended():
    settings = {"env": {}, "ids": {}, "directory": None}
    tracemalloc.start()
    try:
        with pytest.raises(Refused, match=r"(?s)sh exited with .*3: .*last words$"):
            command._run(["sh", "-c", "yes | head -c 30000000; echo last words; exit 3"], settings, 60)
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    with pytest.raises(TimeoutError):
        command._run(["yes"], settings, 0.05)


def test_a_program_whose_probe_never_passes_says_why(app):
    app.write('workers.p = { command = ["sleep", "600"], probe.command = ["sh", "-c", ">probed; false"] }')
    app.launch()
    until((app.folder / "probed").exists, "the first probe")
    assert app.stop() == 0
    assert any("the program" in line and "the probe failed" in line for line in app.messages("p"))


def test_arguments_and_env_reach_the_program_as_text_and_stop_signal_ends_it(app):
    script = 'trap "echo got QUIT; exit" QUIT; echo "$1|$WHO"; while :; do sleep 0.05; done'
    command = json.dumps(["sh", "-c", script, "-", "a; $(b) *"])
    app.start(f'workers.p = {{ command = {command}, env.WHO = "me", stop_signal = "QUIT" }}', "")
    until(lambda: "a; $(b) *|me" in app.messages("p"))
    assert app.stop() == 0
    assert "got QUIT" in app.messages("p")


@pytest.mark.parametrize("schedule", ["interval = 0.05", 'cron = "* * * * * *"'])
def test_with_a_schedule_the_program_is_the_cycle_and_a_bad_exit_an_error(app, schedule):
    app.start(f'[workers.p]\ncommand = ["sh", "-c", "test ! -e fail.gate"]\n{schedule}', "")
    assert app.wait_for_worker("p", lambda it: it["stats"]["execution_count"])["stats"]["errors_count"] == 0
    app.open("fail")
    assert app.wait_for_worker("p", lambda it: it["stats"]["errors_count"])["restarts"] == 0
    until(lambda: any("sh exited with code 1" in message for message in app.messages("p")))


def test_work_timeout_ends_a_scheduled_program(app):
    app.start(
        'workers.p = { command = ["sleep", "600"], interval = 1, work_timeout = 0.3, stop_timeout = 2 }', ""
    )
    assert app.wait_for_restart("p")["last_restart"]["reason"] == "timeout"


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("no-such-program", "was not found on PATH"),
        ("./app.py", "not an executable file"),
        ("sleep 5", "each argument an item"),
    ],
)
def test_a_missing_executable_gives_one_clear_line(app, program, message):
    assert app.write(f'workers.p.command = ["{program}"]', "").launch().wait() == 2
    (line,) = app.text.splitlines()
    assert "workers.p.command" in line
    assert message in line


def test_a_runs_last_line_is_logged_with_it_even_without_a_newline(app):
    app.start('workers.p = { command = ["printf", "all done"], interval = "1h" }')
    until(lambda: "all done" in app.messages("p"))

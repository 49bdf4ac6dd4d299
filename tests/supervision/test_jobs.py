"""`once`, `restart` and `--exit-with`."""

import signal

import pytest
from support import alive, free_port, until
from support.app import MOP
from support.web import fetch

import mop

MIGRATE_THEN_WEB = """
workers.db = { target = "app:Traced", start_priority = 1 }
workers.migrate = { target = "app:Migrate", once = true, start_priority = 10 }
workers.web.target = "app:Traced"
"""
MIGRATE = """
class Migrate(Traced):
    cron = "0 0 1 1 *"
    def start(self):
        signal.signal(signal.SIGTERM, lambda *_: os._exit(9))
        threading.Thread(target=self.wait, args=[600]).start()
    def do_work(self):
        mark("cycle")
        wait_for("migrate")
        if is_open("bad"): raise OSError("no such table")
        if once("more"): return mop.AGAIN
"""


def states(app):
    return {it["name"]: it["state"] for it in app.status()["workers"]}


def test_later_priorities_wait_for_a_job_which_then_has_no_process_until_it_is_triggered(app):
    pid = app.write(MIGRATE_THEN_WEB, MIGRATE, checks=0.05).launch().wait_for_marks("cycle")[0]["pid"]
    app.client.restart("db")
    assert (app.status()["state"], app.marks(worker="web")) == ("STARTING", [])
    app.open("migrate")
    app.wait_for_state("RUNNING")
    assert app.story()[-4:] == ["cycle migrate", "stop migrate", "initialize web", "start web"]
    job = app.worker("migrate")
    assert (job["state"], job["pid"], job["healthy"], job["restarts"]) == ("completed", None, True, 0)
    assert (len(app.marks("cycle")), alive(pid), app.status()["healthy"]) == (2, False, True)

    app.open("bad")
    failed = app.cli("trigger", "migrate")
    assert failed.returncode == 1
    assert "migrate.0 failed: OSError: no such table" in failed.stderr
    assert "app.py" in failed.stderr
    job = app.worker("migrate")
    assert (job["state"], job["problem"], job["last_restart"]) == ("failed", "OSError: no such table", None)
    assert not app.status()["healthy"]
    assert "no such table" in app.cli("why", "migrate").stdout

    app.close("bad")
    app.client.trigger("migrate")
    assert (states(app)["migrate"], app.status()["healthy"]) == ("completed", True)
    app.client.scale("migrate", 2)
    assert [mark["replica"] for mark in app.marks("cycle")] == [0, 0, 0, 0, 1]
    assert app.client.reload() == []
    assert (app.stop(), len(app.marks("cycle")), len(app.events("worker_completed"))) == (0, 5, 3)


@pytest.mark.parametrize(
    ("table", "told"),
    [
        ('command = ["sh", "-c", "exit 3"]', "sh exited with code 3"),
        ('command = ["sleep", "600"], start_timeout = 2, stop_timeout = 0.5', "ran for longer than 2s"),
        ('command = ["sleep", "600"], work_timeout = 0.1, stop_timeout = 600', "ran for longer than 100ms"),
        ('target = "app:Untidy"', "exited with code 1 during stop"),
        ('target = "app:Quitter"', "exited with code 0 during initialize"),
    ],
)
def test_a_job_that_fails_fails_the_start(app, table, told):
    code = """
    class Untidy(mop.Worker):
        def do_work(self): pass
        def stop(self): raise OSError("not flushed")
    class Quitter(Untidy):
        def initialize(self): sys.exit(0)
    """
    config = (
        f'workers.job = {{ {table}, once = true, start_priority = 1 }}\nworkers.web.target = "app:Traced"'
    )
    assert (app.write(config, code).launch().wait(), app.marks()) == (1, [])
    assert told in app.text
    assert app.events("application_error")[0]["message"] == "job did not succeed"


def test_stopping_a_job_during_the_start_lets_nothing_go_on_without_it(app):
    code = "class Migrate(mop.Worker):\n    def do_work(self): mark('cycle'); self.wait(600)"
    app.write(MIGRATE_THEN_WEB, code).launch().wait_for_marks("cycle")
    app.cli("stop", "migrate")
    assert (app.wait(), app.marks(worker="web")) == (1, [])


def test_mistakes_with_once_and_restart(app):
    app.write("""
    workers.a = { command = ["true"], once = true, cron = "@daily" }
    workers.b = { command = ["true"], once = true, restart = "never" }
    workers.c = { target = "app:W", restart = "never" }
    workers.d = { command = ["true"], restart = "unless-stopped" }
    """)
    assert [line.strip() for line in app.cli("check").stderr.splitlines()[1:]] == [
        "workers.a: has both once and cron; keep one",
        "workers.b.restart: is only for a command that keeps running",
        "workers.c.restart: is only for a command that keeps running",
        "workers.d.restart: must be always, on-failure or never, not 'unless-stopped'",
    ]
    code = "class W(mop.Worker):\n    @mop.step\n    def parse(self, it): pass"
    told = app.write('workers.w = { target = "app:W", once = true }', code).cli("check").stderr
    assert "there is no do_work to run" in told
    assert "move its steps and subscriptions" in told
    app.write('workers.w.target = "app:W"\nworkers.p.command = ["true"]')
    refused = app.cli("run", "--exit-with", "w")
    assert (refused.returncode, refused.stderr.split()[-1], "w never ends" in refused.stderr) == (
        2,
        "p",
        True,
    )


def until_its_gate(name):
    """It exits with the status that the gate holds."""
    return f'["sh", "-c", "until [ -s {name}.gate ]; do sleep 0.02; done; n=$(cat {name}.gate); rm {name}.gate; exit $n"]'


def test_a_program_is_restarted_or_left_down_as_restart_says(app):
    config = f"""
    workers.early = {{ command = ["true"], restart = "never", start_priority = 1 }}
    workers.always.command = {until_its_gate("always")}
    workers.retried = {{ command = {until_its_gate("retried")}, restart = "on-failure" }}
    workers.never = {{ command = {until_its_gate("never")}, restart = "never" }}
    workers.probed = {{ command = ["sleep", "600"], restart = "never", probe.command = ["sh", "-c", "! [ -e sick.gate ]"] }}
    workers.off = {{ command = ["false"], once = true, enabled = false }}
    """
    app.start(config, checks=0.2)
    assert (states(app)["early"], states(app)["off"]) == ("completed", "disabled")
    for name, status in (("always", 0), ("retried", 3), ("never", 3)):
        (app.folder / f"{name}.gate").write_text(str(status))
    app.open("sick")
    app.wait_for_worker("probed", lambda it: it["restarts_by_reason"].get("unhealthy"))
    app.close("sick")
    for name in ("always", "retried", "probed"):
        app.wait_for_restart(name)
    never = app.wait_for_worker("never", lambda it: it["state"] == "failed")
    assert (never["healthy"], never["problem"], never["restarts"]) == (False, "exited with code 3", 0)
    assert "never.0: exited with code 3" in app.cli("health").stdout
    (app.folder / "retried.gate").write_text("0")
    assert app.wait_for_worker("retried", lambda it: it["state"] == "completed")["healthy"]
    app.client.start("never")
    app.client.restart("retried")
    app.client.stop("early")
    assert [states(app)[name] for name in ("never", "retried", "early")] == ["running", "running", "stopped"]


def test_an_early_failure_fails_the_start_whatever_restart_says(app):
    assert app.write('workers.p = { command = ["false"], restart = "never" }').launch().wait() == 1


def test_a_critical_program_that_is_left_failed_ends_the_application(app):
    app.start(f'workers.p = {{ command = {until_its_gate("p")}, restart = "never", critical = true }}')
    (app.folder / "p.gate").write_text("3")
    assert app.wait() == 1
    assert app.events("application_draining")[0]["message"] == "the critical worker p has failed"


@pytest.mark.parametrize(
    ("table", "status"),
    [
        ('target = "app:returns", once = true', 0),
        ('target = "app:exits", once = true', 0),
        ('target = "app:exits", once = true, replicas = 2', 5),
        ('target = "app:raises", once = true', 1),
        ('command = ["sh", "-c", "exit 7"], once = true', 7),
        ('command = ["sh", "-c", "kill -9 $$"], once = true', 137),
        ('command = ["sh", "-c", "exit 7"]', 7),
        ('command = ["true"]', 0),
        ('command = ["sh", "-c", "exit 7"], cron = "0 0 1 1 *"', 7),
        ('target = "app:raises", passive = true', 1),
    ],
)
def test_a_batch_exits_with_its_jobs_status_after_an_ordered_stop(app, table, status):
    code = """
    def returns(): pass
    def exits(): sys.exit(5 * mop.current().replica)
    def raises(): raise OSError
    """
    app.write(
        f'workers.job = {{ {table} }}\nworkers.db = {{ target = "app:Traced", start_priority = 1 }}', code
    )
    assert app.launch([*MOP, "run", "--exit-with", "job"]).wait() == status
    assert app.story() == ["initialize db", "start db", "stop db"]
    assert status or not [line for line in app.lines() if line["level"] != "INFO"]


@pytest.mark.parametrize("how", ["signal", "stop"])
def test_a_batch_is_supervised_while_it_runs_and_fails_if_it_is_stopped_first(app, how):
    port, code = (
        free_port(),
        "class Migrate(mop.Worker):\n    def do_work(self): mark('cycle'); self.wait(600)",
    )
    config = MIGRATE_THEN_WEB.replace("once = true", "once = true, start_timeout = 3")
    app.start(
        f'admin.listen = "127.0.0.1:{port}"{config}',
        code,
        checks=0.1,
        command=[*MOP, "run", "--exit-with", "migrate"],
    )
    assert fetch(port, "/actuator/health/readiness").status == 200
    first = app.worker("db")["pid"]
    app.cli("signal", "db", "KILL")
    assert app.wait_for_restart("db")["pid"] != first
    if how == "signal":
        until(lambda: (app.worker("migrate")["call_age_seconds"] or 0) > 3.2, "start_timeout to pass")
    assert states(app) == {"admin": "running", "db": "running", "migrate": "running", "web": "stopped"}
    app.process.send_signal(signal.SIGTERM) if how == "signal" else app.cli("stop", "migrate")
    assert (app.wait(), len(app.marks("cycle")), app.marks(worker="web")) == (1, 1, [])


def test_a_job_that_waits_for_a_later_worker_is_told_at_once(app):
    code = """
    class Web(mop.Worker):
        @mop.step
        def ping(self, it): pass
    def job():
        try: mop.current().supervisor.routes.start("ping").wait()
        except mop.Error as error: mark(type(error).__name__)
    """
    app.start(
        'workers.job = { target = "app:job", once = true, start_priority = 1 }\nworkers.web.target = "app:Web"',
        code,
    )
    assert app.story() == [f"{mop.Deadlock.__name__} job"]


def test_a_passive_command_waits_for_a_trigger_and_as_a_batch_gets_a_stop_at_once_and_first(app):
    script = "trap 'cat marks > at_the_signal; exit 0' TERM; echo >> runs; while [ -e long.gate ]; do sleep 0.02; done"
    table = f'command = ["sh", "-c", "{script}"], passive = true, stop_timeout = 600'
    app.start(
        f'workers.batch = {{ {table} }}\nworkers.db = {{ target = "app:Traced", stop_priority = 1 }}', ""
    )
    runs = app.folder / "runs"
    app.client.trigger("batch")
    assert (app.stop(), runs.read_text()) == (0, "\n")
    app.open("long")
    (app.folder / "marks").unlink()
    app.start(command=[*MOP, "run", "--exit-with", "batch"])
    until(lambda: runs.read_text() == "\n\n", "the batch to begin")
    assert (app.stop(), app.story()[-1]) == (1, "stop db")
    assert '"stop"' not in (app.folder / "at_the_signal").read_text()


def test_a_programs_exit_is_not_laid_to_the_probe_that_was_running(app):
    probe = '["sh", "-c", "if [ -e slow.gate ]; then echo 3 > 3; mv 3 w.gate; sleep 600; fi"]'
    table = f'command = {until_its_gate("w")}, restart = "never", probe.command = {probe}'
    app.start(f"workers.w = {{ {table} }}", checks=0.2).open("slow")
    assert app.wait_for_worker("w", lambda it: it["state"] == "failed")["problem"] == "exited with code 3"

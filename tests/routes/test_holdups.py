"""What the commands say of a run that does not get on."""

import contextlib
import subprocess

from support import PATIENCE, until
from support.app import MOP

import mop
from ipc import requests
from worker_runtime.client.connection import Connection

CONFIG = """
workers.w = { target = "app:W", busy_timeout = 0.1 }
workers.off.target = "app:Off"
routes.fan.steps = [{ step = "bug", each = true }]
routes.tick = { steps = ["idle"], cron = "* * * * * *" }
"""
CODE = """
class W(mop.Worker):
    @mop.step(backoff="5m")
    def bug(self, item):
        if item == "bad": raise ValueError("a bug\\nof two lines")
        while item == "hang" and not self.stopping: time.sleep(0.01)
    @mop.step
    def pooled(self, _):
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool: return str(pool.submit(mop.current_step).exception())
    @mop.step(backoff=0.01)
    def flaky(self, item):
        if item == "once" and once("flaky"): raise OSError("no luck")
        if item == "last": raise mop.Requeue
class Off(mop.Worker):
    @mop.step
    def idle(self, payload): pass
"""


def first_note(app, *arguments):
    command = [*MOP, "routes", *arguments, "--config", app.config]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as waiting,
        contextlib.ExitStack() as end,
    ):
        end.callback(waiting.kill)
        return waiting.stderr.readline().strip()


def test_retries_hangs_unserved_steps_and_cancelled_slots_are_told(app, broker):
    routes = app.start(broker + CONFIG, CODE, checks=0.2).client.routes
    ask = Connection(str(app.folder / ".mop")).request
    app.client.stop("off")
    assert "not in a thread, pool or process" in routes.start("pooled").wait(PATIENCE)

    retried = "parts are being retried, such as f@@bug[1] at bug; attempt 1 failed: ValueError: a bug"
    assert first_note(app, "start", "fan", '["good", "bad"]', "--id", "f", "--wait") == f"mop: {retried}"
    routes.start("bug", "bad", run_id="plain")
    own = until(lambda: ask(requests.DescribeRun("plain"))["retry"])
    assert (own["run_id"], own["step_id"], own["attempt"]) == ("plain", "bug", 1)

    mended = routes.start(mop.Route("mended").step("flaky", each=True), ["once", "last"])
    until(lambda: mended.progress().done == 1)
    until(lambda: ask(requests.DescribeRun(mended.id))["retry"] is None, "a part's success to count")
    mended.cancel()

    routes.start("fan", ["bad", "hang"], run_id="h")
    told = "w.0: the step bug of run h@@bug[1] has been running"
    until(lambda: any(it["message"].startswith(told) for it in app.status()["problems"]))
    shown = app.cli("routes", "show", "h").stdout
    assert "running_parts: h@@bug[1] on w.0 for " in shown
    assert f"held_up: {retried.replace('f@@bug[1]', 'h@@bug[0]')}\n" in shown
    assert app.cli("status").stdout.count("the step bug of run h@@bug[1] for ") == 1
    assert ", run h@@bug[1])" in app.cli("stack", "w").stdout

    slot = until(lambda: ask(requests.ListRuns("tick", "running"))["runs"])[0]["id"]
    note = first_note(app, "wait", slot)
    assert note.startswith("mop: the step idle has no consumer") and note.endswith(": off is stopped")
    routes.get(slot).cancel()

    def ends():
        entries = ask(requests.GetHistory("route/tick", ("slot",)))
        return [it["detail"] for it in entries if it["outcome"] == "interrupted"]

    assert until(ends) == ["its run was cancelled"]

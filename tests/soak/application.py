"""Runs the workers under a real MOP, from the first start to the last stop."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from unittest import mock

import support
from support.app import MOP, App

import mop
from soak.checks.compute import IDLE_TIMEOUT, MOST_REPLICAS
from soak.evidence import LOG, Records
from soak.processes import describe, titled
from soak.volume import Volume
from soak.waiting import TIME_TO_RECOVER, within

_REPLICAS = {
    "plain:Writer": 2,
    "plain:Starter": 1,
    "plain:Publisher": 1,
    "plain:Caller": 1,
    "plain:Listener": 2,
    "plain:Steps": 2,
    "plain:Clock": 2,
    "plain:Family": 1,
    "plain:Auditor": 1,
    "runs:Planner": 1,
    "runs:Parts": 2,
    "runs:Programs": 1,
    "compute:Hauler": 1,
    "compute:Model": f'{{ min = 0, max = {MOST_REPLICAS} }}\nidle_timeout = "{IDLE_TIMEOUT}s"',
}
_WITH_A_TEMPLATE = {"runs:Parts", "compute:Model"}
# The checks of these three count on their number of replicas.
_WITHOUT_A_SPARE = {"runs:Programs", "compute:Hauler", "compute:Model"}
_RUNS_TO_A_CALL = 2000
_LARGEST_ON_RABBITMQ = 2**20 + 1  # the parent holds a few copies of it, which must not look like a leak


def _name(target):
    return target.partition(":")[2].lower()


class Application(App):
    def __init__(self, folder, servers_config="", seconds=0):
        super().__init__(folder)
        self._servers_config = servers_config
        self._editions = dict.fromkeys(_REPLICAS, 0)
        self._has_spare = "plain:Steps"
        self._release = 0
        self.records = Records(self.folder)
        shutil.copytree(Path(__file__).with_name("shop"), self.folder, dirs_exist_ok=True)
        shutil.copy(Path(support.__file__).with_name("kit.py"), self.folder)
        (self.folder / "once").mkdir()
        self._replace("release", "0")
        self._write_config()
        # Room for the large values and MOP's reserve, and several times what the runs and keys add.
        self.volume = Volume(self.folder / ".mop", 192 + seconds // 15)
        with mock.patch.dict(os.environ, MOP_STATE_DIR=str(self.volume.path)):
            self._client = mop.connect(self.config)

    def launch(self):
        self._record("launched", wall=time.time())
        with open(self.folder / LOG, "ab") as log:  # one log for all the parents
            return super().launch([*self.volume.inside(self.folder), *MOP], stdout=log, stderr=log)

    def tear_down(self):
        with contextlib.closing(self.volume):
            super().tear_down()

    def edit_config(self, pick):
        """Give one worker new settings and the spare replica, and return its name.

        The total stays, or it would look like a leak.
        """
        target = pick(list(_REPLICAS))
        self._has_spare = self._has_spare if target in _WITHOUT_A_SPARE else target
        self._editions[target] = max(self._editions.values()) + 1
        self._write_config()
        return _name(target)

    def deploy(self):
        """Returns the new release, and the process of the command."""
        self._release += 1
        self._replace("release", str(self._release))
        command = [*MOP, "restart", "--all", "--config", self.config]
        environment = os.environ | {"MOP_STATE_DIR": str(self.volume.path)}
        with open(self.folder / "deploys.log", "ab") as log:
            return self._release, subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def wind_down(self):
        """Whatever has not ended in time is for the checker to report."""
        self.open("quiet")
        within(TIME_TO_RECOVER, self._all_idle)
        ended = set()
        within(TIME_TO_RECOVER, lambda: self._all_ended(ended))
        self._look_at_rest()
        self._stop_cleanly()

    def read_back(self):
        """Under a new parent, which knows only what is on disk."""
        self.start()
        runs = list(self._runs("accepted"))
        for prefix in "0123456789abcdef":  # of tokens, and of "count"
            self._audit("read_keys", prefix=prefix)
        for first in range(0, len(runs), _RUNS_TO_A_CALL):
            self._audit("read_runs", runs=runs[first : first + _RUNS_TO_A_CALL])
        self._audit("read_large")
        self._stop_cleanly()

    def _audit(self, action, **arguments):
        self.client.call("auditor", action, arguments, timeout=TIME_TO_RECOVER)

    def _look_at_rest(self):
        """Under the parent that the faults have left."""

        def models():
            return titled(self.tree(), "mop: shop/model.")

        def takes_a_write():
            with contextlib.suppress(mop.Error):
                return self.client.store.increment("at rest") > 0

        within(TIME_TO_RECOVER, lambda: not models())
        seen = {"models": describe(models()), "answer": None}
        with contextlib.suppress(mop.Error):
            seen["answer"] = self.client.call("model", "predict", {"tokens": "rest"})
        seen["takes_a_write"] = within(support.PATIENCE, takes_a_write)
        self._record("at_rest", **seen)

    def _record(self, what, **seen):
        record = {"what": what, "worker": None, "replica": None, "pid": 0, "at": time.monotonic()}
        with open(self.folder / "marks", "a") as marks:
            marks.write(json.dumps(record | seen) + "\n")

    def _stop_cleanly(self):
        status = self.stop()
        assert status == 0, f"MOP stopped with exit status {status}"

    def _all_idle(self):
        """A cycle that began before the quiet may be waiting for the broker, and yet have a run accepted."""
        return all(
            replica["state"] == "running" and (not replica["call"] or replica["name"] in ("clock", "family"))
            for replica in self.status()["workers"]
        )

    def _all_ended(self, ended):
        accepted = self._runs("accepted")
        for run in accepted - ended:
            with contextlib.suppress(mop.Error):
                if self.client.routes.get(run).status() != "running":
                    ended.add(run)
        orders = self._runs("accepted", route="order")
        return accepted <= ended and orders <= self._runs("step", step="notify")

    def _runs(self, what, **fields):
        return {record["run"] for record in self.records.select(what, **fields)}

    def _replace(self, name, text):
        """At once, since MOP or a worker may be reading it."""
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").replace(self.folder / name)

    def _write_config(self):
        tables = (
            f"""
[workers.{_name(target)}]
target = "{target}"
replicas = {_REPLICAS[target] + 1 if target == self._has_spare else _REPLICAS[target]}
template = {json.dumps(target in _WITH_A_TEMPLATE)}
stop_timeout = "2s"
settings.edition = {edition}
settings.largest_payload = {_LARGEST_ON_RABBITMQ if self._servers_config else 2**24}
"""
            for target, edition in self._editions.items()
        )
        top = 'log_format = "json"\nhealth.interval = 0.5\n' + (self._servers_config or 'name = "shop"\n')
        self._replace("mop.toml", top + (self.folder / "routes.toml").read_text() + "".join(tables))

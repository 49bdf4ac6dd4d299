"""Runs the workers under a real MOP, from the first start to the last stop."""

import contextlib
import shutil
from pathlib import Path

import support
from support.app import App

import mop
from soak.evidence import LOG, read_records, select
from soak.waiting import within

_REPLICAS = {
    "writer": 2,
    "starter": 1,
    "publisher": 1,
    "caller": 1,
    "listener": 2,
    "steps": 2,
    "clock": 2,
    "family": 1,
    "auditor": 1,
}
_ROUTE = 'routes.order.steps = ["prepare", { step = "notify", mode = "detached" }, "finish"]\n'
_TIME_TO_RECOVER = 120  # a replica's backoff reaches 30 s, and the broker may be starting


class Application(App):
    def __init__(self, folder, servers_config=""):
        super().__init__(folder)
        self._servers_config = servers_config
        self._editions = dict.fromkeys(_REPLICAS, 0)
        self._has_spare = "steps"
        shutil.copy(Path(__file__).with_name("workers.py"), self.folder)
        shutil.copy(Path(support.__file__).with_name("kit.py"), self.folder)
        self._write_config()

    def launch(self):
        with open(self.folder / LOG, "ab") as log:  # one log for all the parents
            return super().launch(stdout=log, stderr=log)

    def edit_config(self, pick):
        """Give one worker new settings and the spare replica. The total stays, or it would look like a leak."""
        self._has_spare = pick(list(_REPLICAS))
        self._editions[self._has_spare] = max(self._editions.values()) + 1
        self._write_config()

    def wind_down(self):
        """Whatever has not ended in time is for the checker to report."""
        self.open("quiet")
        within(_TIME_TO_RECOVER, self._all_running)
        done = set()
        within(_TIME_TO_RECOVER, lambda: self._all_ended(done))
        self._stop_cleanly()

    def read_back(self):
        """Under a new parent, which knows only what is on disk."""
        self.start()
        self.client.call("auditor", "read_back", {"runs": self._runs("accepted")}, timeout=_TIME_TO_RECOVER)
        self._stop_cleanly()

    def _stop_cleanly(self):
        status = self.stop()
        assert status == 0, f"MOP stopped with exit status {status}"

    def _all_running(self):
        return all(replica["state"] == "running" for replica in self.status()["workers"])

    def _all_ended(self, done):
        accepted = set(self._runs("accepted"))
        for run in accepted - done:
            with contextlib.suppress(mop.Error):
                if self.client.routes.get(run).status() == "done":
                    done.add(run)
        return accepted <= done and accepted <= set(self._runs("step", step="notify"))

    def _runs(self, what, **fields):
        return [record["run"] for record in select(read_records(self.folder), what, **fields)]

    def _write_config(self):
        tables = (
            f"""
            [workers.{name}]
            target = "workers:{name.title()}"
            replicas = {_REPLICAS[name] + (name == self._has_spare)}
            stop_timeout = "2s"
            settings.edition = {edition}
            """
            for name, edition in self._editions.items()
        )
        self.write(self._servers_config + _ROUTE + "".join(tables), checks=0.5)

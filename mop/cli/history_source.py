"""Asks the running MOP for its history, or else reads the state folder."""

import os
from datetime import datetime

from ipc import requests
from ipc.replies import HistoryEntry, RestartRecord
from mop.cli.common import FAILED, MISTAKE, NOT_RUNNING, QUICK, Failure, clear_errors, names_in
from mop.history.entries import of_restart
from mop.history.looking import look
from mop.state.finding import running_for
from mop.state.history_file import Selection
from worker_runtime.client.connection import Connection
from worker_runtime.errors import Error, NotFound, NotRunning, Refused, Timeout, Unavailable

_OF_EACH_SORT, _MOST = 20, 500


class Source:
    def __init__(self, config: str) -> None:
        with clear_errors():
            self._folder = running_for(config)
        self._connection: Connection | None = Connection(self._folder)
        self.is_running, self.workers = False, list[str]()
        self.trouble: str | None = None

    def entries(self, request: requests.GetHistory) -> list[HistoryEntry]:
        """Oldest first."""
        if self._connection:
            try:
                answer: list[HistoryEntry] = self._connection.request(request, QUICK)
            except NotRunning as error:
                if not os.path.isdir(self._folder):
                    raise Failure(error, NOT_RUNNING) from None
                self._connection = None
            except Timeout:
                self._connection = None
            except (Unavailable, Refused) as error:  # what it remembers of restarts can still be had
                is_older = isinstance(error, Refused)
                self.is_running = True
                self.trouble = "the running MOP is too old to keep a history" if is_older else str(error)
                return []
            except Error as error:
                raise Failure(error, FAILED) from None
            else:
                self.is_running = True
                return answer[::-1]
        found = look(self._folder, Selection(*request))
        self.is_running, self.workers, self.trouble = bool(found.running), found.workers, found.trouble
        return found.entries[::-1]

    def restarts(self, name: str) -> list[RestartRecord] | None:
        """Those in the memory of a MOP that answers."""
        return self._connection.request(requests.GetRestarts(name), QUICK) if self._connection else None


def of_worker(source: Source, name: str, config: str) -> tuple[list[HistoryEntry], bool]:
    """Also whether it is part of a running MOP, and has not restarted in that."""

    def entries(name: str) -> list[HistoryEntry]:
        return source.entries(requests.GetHistory(name, (), _MOST, _OF_EACH_SORT))

    found, route = entries(name), name.removeprefix("route/")
    with clear_errors():
        try:
            if (restarts := source.restarts(name)) is not None:
                return _with_restarts(found, name, restarts), not restarts
        except NotFound:
            if not found and route not in names_in(config, "routes"):
                raise
    workers = dict.fromkeys([*names_in(config), *source.workers])
    whole, _, replica = name.rpartition(".")
    if found or name in workers or (whole in workers and replica.isdecimal()) or source.trouble:
        return found, False
    if f"route/{route}" in workers or route in names_in(config, "routes"):
        return entries(f"route/{route}"), False
    raise Failure(f"there is no worker named {name!r}; there are: {', '.join(workers)}", MISTAKE)


def _with_restarts(found: list[HistoryEntry], name: str, restarts: list[RestartRecord]) -> list[HistoryEntry]:
    """The history may have lost some that MOP remembers."""
    moment = datetime.fromisoformat

    def is_told(restart: RestartRecord) -> bool:
        return any(
            (entry["kind"], entry["replica"], entry["outcome"])
            == ("restart", restart["replica"], restart["reason"])
            and moment(entry["since"] or entry["time"]) <= moment(restart["time"]) <= moment(entry["time"])
            for entry in found
        )

    others = [
        of_restart(name.removesuffix(f".{one['replica']}"), one) for one in restarts if not is_told(one)
    ]
    return sorted([*found, *others], key=lambda entry: moment(entry["time"]))

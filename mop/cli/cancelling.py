"""Cancels runs, and tells no more of the outcome than this instance can know."""

import difflib

from ipc import requests
from mop.cli.common import MISTAKE, PATIENCE, Failure, ask
from mop.route_model.run import owner_of
from worker_runtime.units import format_count

_SENT = "The cancel is sent to every instance"


def cancel(config: str, request: requests.CancelRuns) -> str:
    status = ask(config, requests.GetStatus())
    is_shared = status["broker"]["engine"] != "sqlite"
    count: int = ask(config, request, PATIENCE)
    if request.run_id:
        return _of_one_run(config, owner_of(request.run_id), count, is_shared)
    which = f"of the route {request.route}" if request.route else f"at the step {request.step}"
    # A route that was built in code, or another application's, is not among these.
    known = [*status["steps"], *status["routes"]] if request.route else list(status["steps"])
    nearest = [] if count else difflib.get_close_matches(request.route or request.step, known, n=1)
    hint = f"; did you mean {nearest[0]}?" if nearest and nearest[0] not in request else "."
    if is_shared:
        counted = f"Cancelled {format_count(count, 'run')} {which} that this instance knows of"
        return f"{counted}{hint} {_SENT}, for any others."
    if not count and (request.route or request.step) not in known:
        raise Failure(f"no run {which} was running, and MOP knows no such name{hint}".rstrip("."), MISTAKE)
    return f"Cancelled {format_count(count, 'run')} {which}." if count else f"No run {which} was running."


def _of_one_run(config: str, run_id: str, count: int, is_shared: bool) -> str:
    try:
        status = ask(config, requests.GetRun(run_id), PATIENCE)["status"]
    except Failure:  # the cancel stands all the same
        status = "running"
    if status == "running" or (status == "cancelled" and count):
        if count:
            return f"Cancelled {run_id}."
        if is_shared:
            return f"{_SENT}. This one cannot tell whether a run {run_id} was running."
        return f"The run {run_id} was not running."
    ended = f"The run {run_id} has already ended ({status})"
    if count:
        return f"{ended}. Cancelled {format_count(count, 'child run')} of it."
    return f"{ended}. {_SENT}, for any child run of it." if is_shared else f"{ended}; nothing was cancelled."

"""`mop why`."""

import json
import time

import click

from ipc import requests
from mop.cli.common import FAILED, complete_worker, config_option, names_in
from mop.logs.text import printable
from worker_runtime.units import parse_duration

_A_DAY = 86400.0


@click.command()
@click.argument("name", required=False, shell_complete=complete_worker)
@click.option(
    "--since", type=parse_duration, metavar="DURATION", help="Look back so far, as in 12h. With no name, 1d."
)
@click.option("--json", "as_json", is_flag=True, help="Print the entries as JSON.")
@config_option
def why(name: str | None, since: float | None, as_json: bool, config: str) -> None:
    """Tell a worker's restarts, failed cycles, slots and jobs.

    With no name, tell how MOP last ended, and what went wrong of late.
    It works whether or not MOP is running.
    """
    from mop.cli import history_source, history_text, timeline

    source = history_source.Source(config)
    if name is None:
        found = source.entries(requests.GetHistory(None, ("start", "end"), 10))
        period = _A_DAY if since is None else since
        troubles = [] if source.trouble else timeline.troubles(source.entries, time.time() - period)
        lines = history_text.of_mop(found, source.is_running)
        lines += [] if source.trouble else ["", *timeline.lines(troubles, period)]
        found = sorted(found + troubles, key=timeline.moment)
    else:
        name = name.encode(errors="replace").decode()
        found, is_steady = history_source.of_worker(source, name, config)
        if since is not None:
            found = [entry for entry in found if timeline.moment(entry).timestamp() >= time.time() - since]
        lines = history_text.of_worker(found)
        if is_steady:
            lines.append(f"{name} has not restarted since MOP started.")
        elif not found:
            lines.append(f"The history has nothing on {name}{' in that time' * (since is not None)}.")
            if name.removeprefix("route/") in names_in(config, "routes"):
                lines.append("It keeps only a route's cron slots. For its runs, see `mop routes list`.")
    click.echo(json.dumps(found, indent=2) if as_json else "\n".join(lines))
    if source.trouble:
        click.echo(f"mop: {printable(source.trouble)}", err=True)
        raise SystemExit(0 if found or source.is_running else FAILED)

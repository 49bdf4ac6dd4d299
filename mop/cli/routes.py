"""`mop routes` and its subcommands."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ipc import requests
from mop.cli.common import (
    INTERRUPTED,
    MISTAKE,
    PATIENCE,
    Failure,
    as_json_text,
    ask,
    clear_errors,
    config_option,
)
from mop.logs.text import encodable, printable
from worker_runtime.errors import NotRunning
from worker_runtime.units import format_count

if TYPE_CHECKING:
    from datetime import datetime

    from worker_runtime.client.routes import Handle


def _file(config: str) -> str:
    """--config may come before the subcommand or after it."""
    context = click.get_current_context()
    given_here = context.get_parameter_source("config") is ParameterSource.COMMANDLINE
    return config if given_here or context.parent is None else str(context.parent.params["config"])


@click.group(invoke_without_command=True)
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
@click.pass_context
def routes(context: click.Context, config: str, as_json: bool) -> None:
    """Show routes and their counts; start, await, list, cancel and retry runs."""
    if context.invoked_subcommand is None:
        from mop.cli.routes_text import render_routes

        found = ask(config, requests.GetRoutes(), PATIENCE)
        click.echo(as_json_text(found) if as_json else render_routes(found))


@routes.command("start", context_settings={"ignore_unknown_options": True})  # so that -1 is a payload
@click.argument("route")
@click.argument("payload", metavar="[JSON]", default="null")
@click.option("--wait", is_flag=True, help="Wait for the run to end, and print its result.")
@click.option("--id", "run_id", help="The run's id. If the route has such a run already, no new one starts.")
@click.option("--delay", metavar="DURATION", help="Hold the run for so long, as in 2h.")
@click.option(
    "--at", metavar="TIME", help="Hold it until then, as in 2030-01-07T09:00; local if it has no offset."
)
@click.option(
    "--priority", type=click.Choice(["high", "normal", "low"]), default="normal", help="Higher goes first."
)
@config_option
def _start(
    route: str,
    payload: str,
    wait: bool,
    run_id: str | None,
    delay: str | None,
    at: str | None,
    priority: str,
    config: str,
) -> None:
    """Start a run, and print its id."""
    from mop.connecting import connect
    from worker_runtime.client.run_ids import fresh_id

    try:
        value = json.loads(payload)
    except RecursionError:
        raise Failure("the payload is nested too deep", MISTAKE) from None
    except ValueError as error:
        example = """'{"n": 1}', or for text '"/data/in"'"""
        raise Failure(f"the payload is not JSON ({error}); quote it, as in {example}", MISTAKE) from None
    terms: dict[str, Any] = {"delay": delay, "at": None if at is None else _time(at), "priority": priority}
    run_id = fresh_id() if run_id is None else run_id  # so that Ctrl-C can name it at any time
    with _interruptible(run_id, "goes on if it was stored"):
        client = connect(_file(config)).routes
        if wait:  # `start` would sit out the sync steps, with no bar
            (handle,) = client.start_many(route, [value], run_ids=[run_id], **terms)
        else:
            handle = client.start(route, value, run_id=run_id, **terms)
    if not handle.is_new:
        click.echo(f"mop: the run {printable(handle.id)} exists already; nothing was started", err=True)
    click.echo(_result_of(handle, _file(config)) if wait else handle.id)


@routes.command("wait")
@click.argument("run_id", metavar="ID", type=encodable)
@config_option
def _wait(run_id: str, config: str) -> None:
    """Wait for a run to end, and print its result."""
    from mop.connecting import connect

    with clear_errors():
        handle = connect(_file(config)).routes.get(run_id)
    click.echo(_result_of(handle, _file(config)))


def _result_of(handle: "Handle", config: str) -> str:
    from mop.cli.progress import following

    story = requests.DescribeRun(handle.id)
    with _interruptible(handle.id, "goes on"), following(handle, lambda: ask(config, story)):
        try:
            return as_json_text(handle.wait())
        except NotRunning as error:
            again = f"mop routes wait {shlex.quote(handle.id)}"
            raise NotRunning(f"{error}; the run is stored, so once MOP is back, use `{again}`") from None


@contextlib.contextmanager
def _interruptible(run_id: str, fate: str) -> Iterator[None]:
    try:
        with clear_errors():
            yield
    except KeyboardInterrupt:
        stop = f"mop routes cancel {shlex.quote(run_id)}"
        raise Failure(
            f"stopped waiting, but the run {run_id} {fate}; `{stop}` ends it", INTERRUPTED
        ) from None


def _time(text: str) -> "datetime":
    from datetime import datetime

    try:
        return datetime.fromisoformat(text)
    except ValueError:
        example = "2030-01-07T09:00 or 2030-01-07T09:00+01:00"
        raise Failure(f"--at takes a date and time, as in {example}, not {text!r}", MISTAKE) from None


@routes.command("cancel")
@click.argument("run_id", metavar="[ID]", required=False, type=encodable)
@click.option("--route", metavar="NAME", type=encodable, help="Cancel every run of this route.")
@click.option("--step", metavar="NAME", type=encodable, help="Cancel every run that is at this step.")
@config_option
def _cancel(run_id: str | None, route: str | None, step: str | None, config: str) -> None:
    """Let no further step of a run begin."""
    from mop.cli import cancelling

    given = [name for name in (run_id, route, step) if name is not None]
    if len(given) != 1 or not given[0]:
        raise Failure("give one of a run's id, --route and --step", MISTAKE)
    request = requests.CancelRuns(run_id or "", route or "", step or "")
    click.echo(printable(cancelling.cancel(_file(config), request)))


@routes.command("list")
@click.option("--route", metavar="NAME", type=encodable, help="Only the runs of this route.")
@click.option("--status", type=click.Choice(["running", "done", "failed", "cancelled"]), help="Only these.")
@click.option("--search", metavar="TEXT", type=encodable, help="Only those with this in their id or error.")
@click.option(
    "--limit",
    type=click.IntRange(1, 1000),
    default=50,
    metavar="N",
    help="The runs in a page.  [default: 50]",
)
@click.option("--cursor", type=encodable, metavar="TEXT", help="Go on from an earlier page.")
@click.option("--json", "as_json", is_flag=True, help="Print the page as JSON.")
@config_option
def _list(
    route: str | None,
    status: str | None,
    search: str | None,
    limit: int,
    cursor: str | None,
    as_json: bool,
    config: str,
) -> None:
    """List the runs that this instance knows, newest first."""
    from mop.cli.routes_text import render_page

    page = ask(_file(config), requests.ListRuns(route, status, search, cursor, limit), PATIENCE)
    if as_json:
        click.echo(as_json_text({"runs": page["runs"], "cursor": page["cursor"]}))
        return
    click.echo(render_page(page) if page["runs"] else f"No {'more ' if cursor else ''}runs were found.")
    if page["cursor"]:
        click.echo(f"mop: there may be more; repeat this with --cursor {page['cursor']}", err=True)


@routes.command("show")
@click.argument("run_id", metavar="ID", type=encodable)
@click.option("--full", is_flag=True, help="Print all of a long payload or result.")
@config_option
def _show(run_id: str, full: bool, config: str) -> None:
    """Show one run, with its progress, its payload and any error."""
    import textwrap

    from ipc.large import reference_in
    from mop.cli.routes_text import abridged, state_of
    from worker_runtime.values import decode

    run = ask(_file(config), requests.GetRun(run_id), PATIENCE)
    shown = {
        key: value
        for key, value in run.items()
        if key != "payload" and (key, value) != ("priority", "normal")
    }
    if run["status"] == "running":
        shown |= state_of(ask(_file(config), requests.DescribeRun(run_id), PATIENCE))
    if tolerated := ask(_file(config), requests.CountTolerated(run_id), PATIENCE):
        listing = f"mop routes list --search {shlex.quote(run_id + '@@')}"
        shown["tolerated"] = f"{format_count(tolerated, 'failed part')}; see `{listing}`"
    if payload := run["payload"]:
        with clear_errors():
            large = reference_in(payload)
            text = f"({large.size:,} bytes)" if large else as_json_text(decode(payload, in_outline=True))
        shown["result" if run["status"] == "done" else "payload"] = text if full else abridged(text)
    for key, value in shown.items():
        if value not in (None, ""):
            text = printable(str(value))
            click.echo(f"{key}:\n{textwrap.indent(text, '  ')}" if "\n" in text else f"{key}: {text}")


@routes.command("failed")
@click.option("--json", "as_json", is_flag=True, help="Print them as JSON.")
@config_option
def _failed(as_json: bool, config: str) -> None:
    """List the latest 1,000 failed runs, newest first."""
    from mop.cli.routes_text import render_failed

    runs = ask(_file(config), requests.GetFailedRuns(), PATIENCE)
    click.echo(as_json_text(runs) if as_json else render_failed(runs))


@routes.command("retry")
@click.argument("run_id", metavar="[ID]", required=False, type=encodable)
@click.option("--all", "everything", is_flag=True, help="Retry every failed run.")
@config_option
def _retry(run_id: str | None, everything: bool, config: str) -> None:
    """Take a failed run up again, from its failed step."""
    if everything == (run_id is not None):
        raise Failure("give either a run's id or --all", MISTAKE)
    count = ask(_file(config), requests.RetryRuns(run_id), PATIENCE)
    click.echo(f"Retrying {format_count(count, 'run')}.")


@routes.command("discard")
@click.argument("run_id", metavar="[ID]", required=False, type=encodable)
@click.option("--tolerated", is_flag=True, help="Delete every failed part that its run went on without.")
@config_option
def _discard(run_id: str | None, tolerated: bool, config: str) -> None:
    """Delete a failed run for good."""
    if tolerated == (run_id is not None):
        raise Failure("give either a run's id or --tolerated", MISTAKE)
    count = ask(_file(config), requests.DiscardRun(run_id), PATIENCE)
    click.echo(f"Discarded {format_count(count, 'tolerated part') if run_id is None else printable(run_id)}.")

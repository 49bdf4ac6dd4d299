"""Commands that look at a running instance and change nothing."""

import json
import textwrap

import click

from ipc import requests
from mop.cli.common import FAILED, ask, config_option
from mop.logs.text import printable


def _block(title: str, text: str | None) -> None:
    if text:
        click.echo(f"  {title}:\n{textwrap.indent(printable(text), '    ')}")


@click.command()
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
@click.option("--all", "everyone", is_flag=True, help="Show every instance on the bus.")
def status(config: str, as_json: bool, everyone: bool) -> None:
    """Show the application's state and a table of its workers."""
    found = ask(config, requests.GetInstances() if everyone else requests.GetStatus())
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        from mop.cli.table import render_status

        click.echo("\n\n".join(map(render_status, found if everyone else [found])))


@click.command()
@config_option
def health(config: str) -> None:
    """Exit 0 if all is well, else 1.

    Well means RUNNING, with every enabled worker healthy. Made for a container's health check.
    """
    found = ask(config, requests.GetHealth())
    if not found["healthy"]:
        click.echo(printable("\n  ".join([f"unhealthy ({found['state']})", *found["unwell"]])))
        raise SystemExit(FAILED)
    click.echo("healthy")


@click.command()
@click.argument("name")
@config_option
def why(name: str, config: str) -> None:
    """Explain a worker's recent restarts, oldest first."""
    from datetime import datetime

    from worker_runtime.signals import describe_exit

    restarts = ask(config, requests.GetRestarts(name))
    if not restarts:
        click.echo(f"{name} has not restarted since MOP started.")
    for restart in sorted(restarts, key=lambda restart: datetime.fromisoformat(restart["time"])):
        reason = click.style(restart["reason"], bold=True)
        click.echo(
            f"{restart['time']}  {name}.{restart['replica']}  {reason}: {printable(restart['detail'])}"
        )
        if restart["exit_status"] is not None and restart["reason"] != "exited":
            click.echo(f"  The process {describe_exit(restart['exit_status'])}.")
        _block("Last lines", "\n".join(restart["last_lines"]))
        _block("Stacks", restart["stack"])
        click.echo()


@click.command()
@click.argument("name")
@config_option
def stack(name: str, config: str) -> None:
    """Print a worker's live Python stacks. This works even while native code holds the GIL."""
    replicas = ask(config, requests.GetStacks(name))
    if not replicas:
        click.echo(f"{name} has no replicas.")
    for replica in replicas:
        pid = f", pid {replica['pid']}" if replica["pid"] else ""
        click.secho(f"{name}.{replica['replica']} ({replica['state']}{pid})", bold=True)
        click.echo(textwrap.indent(printable(replica["stack"] or "It gave no stacks."), "  "))

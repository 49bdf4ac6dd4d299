"""Commands that change a running instance."""

import contextlib

import click

from ipc import requests
from mop.cli.common import Failure, ask, config_option

_LAST_WORDS = 3.0  # bounded, since from another container the pid is someone else's


@click.command()
@config_option
def shutdown(config: str) -> None:
    """Stop the application in order, and return when that is over."""
    from worker_runtime import linux

    pid = ask(config, requests.Shutdown())
    with contextlib.suppress(Failure):  # it has gone already
        ask(config, requests.Shutdown(wait=True), timeout=None)
    linux.wait_for_exit(pid, _LAST_WORDS)
    click.echo("MOP has stopped.")

"""Commands that change a running instance."""

import contextlib
import os

import click

from ipc import requests
from mop.cli.common import MISTAKE, NOT_RUNNING, Failure, ask, complete_worker, config_option, worker_argument
from mop.logs.text import printable
from worker_runtime.units import format_count

_LAST_WORDS = 3.0  # bounded, since from another container the pid is someone else's


def _tell(done: str, harms: list[str]) -> None:
    click.echo(printable("\n  ".join([f"{done}, but:", *harms])) if harms else f"{done}.")


@click.command()
@config_option
def shutdown(config: str) -> None:
    """Stop the application in order, and return when that is over."""
    from worker_runtime.system import linux

    pid = ask(config, requests.Shutdown())
    harms = []
    with contextlib.suppress(Failure):  # it has gone already
        harms = ask(config, requests.Shutdown(wait=True), timeout=None)
    linux.wait_for_exit(pid, _LAST_WORDS)
    _tell("MOP has stopped", harms)


@click.command()
@click.argument("name", required=False, shell_complete=complete_worker)
@click.option(
    "--all", "everything", is_flag=True, help="Deploy: reread the file, and restart all your workers."
)
@click.option("--force", is_flag=True, help="Needed for the built-in workers admin, http and scripts.")
@config_option
def restart(name: str | None, everything: bool, force: bool, config: str) -> None:
    """Restart a worker, one replica at a time.

    The import is tried first. If a replica then fails to start, the others are left as they are.
    With --all, workers go in start order, jobs run again in their place, and a failure halts it.
    """
    if everything == (name is not None):
        raise click.UsageError("Give either a worker's name or --all.")
    if name is None:
        click.echo(printable(f"Deployed: {'; '.join(_reload(config, True)) or 'no worker is running'}."))
    else:
        _tell(f"Restarted {name}", ask(config, requests.Restart(name, force), timeout=None)["harms"])


def _signal_number(text: str) -> int:
    import signal

    if text.isascii() and text.isdigit() and len(text) < 3:
        return int(text)
    if (name := "SIG" + text.upper().removeprefix("SIG")) not in signal.Signals.__members__:
        raise ValueError(f"{text!r} is no signal; use a name such as HUP or USR1")
    return signal.Signals[name].value


@click.command("signal")
@worker_argument
@click.argument("number", type=_signal_number, metavar="SIGNAL")
@config_option
def send_signal(name: str, number: int, config: str) -> None:
    """Send a signal, such as HUP, to the top process of each replica."""
    click.echo(printable(f"Signalled {', '.join(ask(config, requests.Signal(name, number)))}."))


@click.command()
@worker_argument
@config_option
def stop(name: str, config: str) -> None:
    """Stop one worker, and leave the rest running.

    It stays stopped until `mop start`, a change to its table, or the next run of MOP.
    """
    _tell(f"Stopped {name}", ask(config, requests.StopWorker(name), timeout=None)["harms"])


@click.command()
@worker_argument
@config_option
def start(name: str, config: str) -> None:
    """Start a worker that was stopped, or has ended."""
    ask(config, requests.StartWorker(name), timeout=None)
    click.echo(f"Started {name}.")


def _count_or_auto(text: str) -> int | None:
    if text != "auto" and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ValueError(f"{text!r} is neither a whole number nor auto")
    return None if text == "auto" else int(text)


@click.command()
@worker_argument
@click.argument("replicas", type=_count_or_auto, metavar="N|auto")
@config_option
def scale(name: str, replicas: int | None, config: str) -> None:
    """Change a worker's number of replicas.

    This lasts until its table changes, or MOP exits. With auto, it follows its range again.
    """
    outcome = ask(config, requests.Scale(name, replicas), timeout=None)
    done = "follows its work" if replicas is None else f"has {format_count(replicas, 'replica')}"
    _tell(f"{name} {done}", outcome["harms"])
    if outcome["stopped"]:
        click.echo(f"It is stopped; `mop start {name}` starts it.")


@click.command()
@worker_argument
@click.option("--no-wait", is_flag=True, help="Return without waiting for the cycle to end.")
@config_option
def trigger(name: str, no_wait: bool, config: str) -> None:
    """Run one cycle now, on a free replica, or run a job again. Exits 1 if it fails."""
    ask(config, requests.Trigger(name, wait=not no_wait), timeout=None)
    click.echo(f"Triggered {name}." if no_wait else f"{name} ran one cycle.")


@click.command()
@config_option
def reload(config: str) -> None:
    """Reread the file, and apply what has changed.

    Only workers whose tables changed are touched. A file with a mistake changes nothing.
    """
    click.echo(printable(f"Reloaded: {'; '.join(_reload(config, False)) or 'nothing has changed'}."))


def _reload(config: str, restart_all: bool) -> list[str]:
    from mop.state.finding import in_use_for, running_for

    try:
        told: list[str] = ask(config, requests.Reload(restart_all), timeout=None)
    except Failure as failure:
        used = in_use_for(config) if failure.status == NOT_RUNNING else None
        if used is None or used == os.path.realpath(running_for(config)):
            raise
        refusal = f"nothing was changed: state_dir can change only when MOP restarts; it is using {used}"
        raise Failure(refusal, MISTAKE) from None
    return told

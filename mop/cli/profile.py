"""Commands that show where a live worker's code is, and where its time goes."""

from __future__ import annotations

import itertools
import os
import re
from typing import TYPE_CHECKING

import click

from ipc import requests
from mop.cli.common import FAILED, INTERRUPTED, MISTAKE, Failure, ask, config_option, worker_argument
from mop.logs.text import one_line, printable
from worker_runtime.units import format_count

if TYPE_CHECKING:
    from ipc.replies import HotLine, Profile

_TIME_TO_ANSWER = 20.0
_LINES_SHOWN = 10
_LIBRARIES = r".*/(?:(?:site|dist)-packages|lib/python3[.\d]*)/"


@click.command()
@worker_argument
@click.option("--native", is_flag=True, help="Show native frames too. This pauses the worker for a moment.")
@config_option
def stack(name: str, native: bool, config: str) -> None:
    """Print a worker's live Python stacks. This works even while native code holds the GIL."""
    import textwrap

    replicas = ask(config, requests.GetStacks(name, native), _TIME_TO_ANSWER)
    if not replicas:
        click.echo(f"{name} has no replicas.")
    for replica in replicas:
        pid = f", pid {replica['pid']}" if replica["pid"] else ""
        run = f", run {one_line(run_id)}" if (run_id := replica.get("call_run")) else ""
        number = f".{replica['replica']}"
        click.secho(f"{name.removesuffix(number)}{number} ({replica['state']}{pid}{run})", bold=True)
        click.echo(textwrap.indent(printable(replica["stack"] or "It gave no stacks."), "  "))


@click.command()
@worker_argument
@click.option(
    "--seconds", type=click.IntRange(1, 300), default=10, show_default=True, help="How long to sample."
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, writable=True, readable=False),
    help="Where to write the flame graph.  [default: a new file, NAME-profile.svg]",
)
@config_option
def profile(name: str, seconds: int, output: str | None, config: str) -> None:
    """Sample a worker while it works, print its hottest lines, and write a flame graph."""
    if output is not None and not (output and os.path.isdir(os.path.dirname(output) or ".")):
        raise Failure(f"cannot write {output!r}: there is no such folder", MISTAKE)
    if os.isatty(2):
        click.echo(f"Sampling {printable(name)} for {seconds} s...", err=True)
    try:
        found: Profile = ask(config, requests.Profile(name, seconds), seconds + _TIME_TO_ANSWER)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    click.echo(printable(_report(found)))
    if found["flame_graph"]:
        try:
            path = _write(found["flame_graph"], name, output)
        except OSError as error:
            where = output or "this folder"
            raise Failure(f"cannot write the flame graph to {where}: {error.strerror}", FAILED) from None
        click.echo(f"\nFlame graph: {printable(path)}")


def _report(found: Profile) -> str:
    name, seconds = found["worker"], f"{found['seconds']:.0f} s"
    if not found["samples"]:
        parts = [
            f"No Python code of {name} was at work in {seconds}. `mop stack {name}` shows where it waits."
        ]
    else:
        samples, replicas = format_count(found["samples"], "sample"), len(found["replicas"])
        parts = [f"{name}: {samples} of {format_count(replicas, 'replica')} in {seconds}"]
        parts.append(_table("Hottest lines", found["lines"]))
        if found["own_lines"] and found["own_lines"][:_LINES_SHOWN] != found["lines"][:_LINES_SHOWN]:
            parts.append(_table("Your lines, with the libraries that they call", found["own_lines"]))
    return "\n\n".join(filter(None, [*parts, "\n".join(found["notes"])]))


def _table(title: str, lines: list[HotLine]) -> str:
    rows = [title]
    for line in lines[:_LINES_SHOWN]:
        file = re.sub(_LIBRARIES, "", line["file"])
        rows.append(f"{line['percent']:6.1f}%  {file}:{line['line']} in {line['function']}")
        rows += [f"           {line['code']}"] * bool(line["code"])
    return "\n".join(rows)


def _write(graph: str, name: str, output: str | None) -> str:
    """Only a file that was asked for by name is replaced."""
    for number in itertools.count(1):
        path = output or f"{name}-profile{f'-{number}' * (number > 1)}.svg"
        if output or not os.path.lexists(path):
            break
    with open(path, "w" if output else "x", encoding="utf-8") as file:
        file.write(graph)
    return path

"""The status as text for people."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, cast

import click

from mop.logs.text import first_line, one_line, place_in_code, printable
from worker_runtime.units import format_duration, format_size

if TYPE_CHECKING:
    from ipc.stats import StandardStats
    from ipc.status import ReplicaStatus, RoutesOverview, Status

_HEADINGS = ("WORKER", "STATE", "PID", "UP", "CPU", "MEMORY", "CALLS", "ERRORS", "RESTARTS", "NOW")


def paint(text: str, **style: Any) -> str:
    """click drops the colours again where the output is no terminal."""
    return text if os.environ.get("NO_COLOR") else click.style(text, **style)


def columns(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Never wraps or cuts a cell, so that `grep` finds every name."""
    cells = [[one_line("-" if cell is None else str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return [paint(lines[0], dim=True), *lines[1:]]


def render_status(status: Status) -> str:
    state = paint(status["state"], fg="green" if status["healthy"] else "yellow", bold=True)
    where = f"instance {status['instance']} on {status['host']}, pid {status['pid']}"
    lines = [
        f"{printable(status['name'])} is {state}, up {format_duration(status['uptime_seconds'])} ({where})"
    ]
    workers = status["workers"]
    heading, *rows = columns(_HEADINGS, [_row(worker) for worker in workers])
    lines += ["", heading]
    troubled = {(it["worker"], it["replica"]) for it in status.get("problems", ())}
    lines += [
        paint(row, fg="red") if troubled & {(it["name"], it["replica"]), (it["name"], None)} else row
        for row, it in zip(rows, workers, strict=True)
    ]
    lines += cron_table(status)
    if status["scripts"]:
        scripts = [
            [name, it["kind"], it["version"] or None, first_line(it["broken"] or it["last_error"])]
            for name, it in status["scripts"].items()
        ]
        lines += ["", *columns(("SCRIPT", "KIND", "VERSION", "LAST ERROR"), scripts)]
    notes = [f"{_name(worker)}: {note}" for worker in workers for note in _notes(worker)]
    notes += _scaling_notes(status)
    if status["log_lines_dropped"]:
        notes.append(
            f"{status['log_lines_dropped']:,} log lines were dropped, because stdout did not take them"
        )
    for block in (list(_problem_lines(status)), list(map(printable, notes))):
        lines += ["", *block] if block else []
    return "\n".join(lines)


def _problem_lines(status: Status) -> Iterator[str]:
    if "problems" not in status:  # another instance may be older
        yield "It runs an older MOP, which keeps no list of problems; `mop status` there has more."
        yield from (one_line(f"{_name(it)}: {it['problem']}") for it in status["workers"] if it["problem"])
        return
    now = datetime.fromisoformat(status["time"])
    for problem in status["problems"]:
        severity = problem["severity"]
        label = paint(severity, fg="red" if severity == "error" else "yellow", bold=True)
        age = (now - datetime.fromisoformat(problem["since"])).total_seconds()
        yield f"{label}, for {format_duration(max(1, round(age)))}: {one_line(problem['message'])}"
        if line := problem["line"]:
            yield f"  {one_line(place_in_code(line))}"


def _scaling_notes(status: Status) -> list[str]:
    notes = dict.fromkeys(status["without_replicas"], "has no replicas")
    for name, it in status.get("autoscaling", {}).items():  # another instance may be older
        if it["pinned"]:
            notes[name] = f"is pinned at {it['replicas']}; `mop scale {name} auto` releases it"
        elif name in notes:
            notes[name] = "is idle, and starts a replica when work comes"
    notes |= {name: f"is stopped; `mop start {name}` starts it" for name in status.get("stopped", ())}
    return [f"{name} {note}" for name, note in notes.items()]


def _name(worker: ReplicaStatus) -> str:
    return f"{worker['name']}.{worker['replica']}"


def _row(worker: ReplicaStatus) -> list[object]:
    up, cpu, memory = worker["uptime_seconds"], worker["cpu_percent"], worker["memory_bytes"]
    stats = cast("StandardStats", worker["stats"])
    return [
        _name(worker),
        worker["state"],
        worker["pid"],
        None if up is None else format_duration(up),
        None if cpu is None else f"{cpu:.0f}%",
        memory and format_size(memory),
        stats["execution_count"],
        stats["errors_count"],
        worker["restarts"],
        _doing(worker),
    ]


def _doing(worker: ReplicaStatus) -> str | None:
    if worker["call"]:
        run = f" of run {run_id}" if (run_id := worker.get("call_run")) else ""  # an instance may be older
        return f"{worker['call']}{run} for {format_duration(worker['call_age_seconds'] or 0)}"
    if worker["next_run"]:
        return f"next run in {format_duration(max(0, _seconds_until(worker['next_run'])))}"
    return None


def _seconds_until(time: str) -> float:
    return (datetime.fromisoformat(time) - datetime.now(UTC)).total_seconds()


def _notes(worker: ReplicaStatus) -> Iterator[str]:
    if last := worker["last_restart"]:
        yield f"last restart {last['time']}, {last['reason']}: {last['detail']}"
    if saved := worker["saved_state"]:
        yield f"saved state: {saved['state']}"


def cron_table(overview: RoutesOverview) -> list[str]:
    rows = [
        [name, it["cron"], it["timezone"], it["next_run"] and _slot(it["next_run"])]
        for name, it in overview.get("cron_routes", {}).items()  # another instance may be older
    ]
    return ["", *columns(("ROUTE", "CRON", "ZONE", "NEXT RUN"), rows)] if rows else []


def _slot(time: str) -> str:
    wait = _seconds_until(time)
    when = f"in {format_duration(max(0, wait))}" if wait > -1 else f"{format_duration(-wait)} late"
    return f"{datetime.fromisoformat(time).isoformat(timespec='seconds')}, {when}"

"""The history's entries as `mop why` prints them. Each function takes them oldest first."""

import textwrap
from collections.abc import Iterator

import click

from ipc.replies import HistoryEntry
from ipc.status import CodeLine
from mop.events.origin import Origin
from mop.logs.text import place_in_code, printable
from worker_runtime.system.signals import describe_exit
from worker_runtime.units import format_duration

_ENDS = {
    "stopped": "stopped",
    "error": "ended with an error",
    "failed_start": "failed to start",
    "killed": "was killed",
}


def of_worker(entries: list[HistoryEntry]) -> list[str]:
    """Of failures with the same frames only the latest shows them, unless a restart does."""
    lines: list[str] = []
    showing = {_frames(entry): entry for entry in sorted(entries, key=lambda it: it["kind"] == "restart")}
    for entry in entries:
        is_restart = entry["kind"] == "restart"
        body = list(_body(entry, with_stack=is_restart or showing[_frames(entry)] is entry))
        lines += [headline(entry), *body, *[""] * bool(body or is_restart)]
    return lines


def _frames(entry: HistoryEntry) -> str:
    return (entry["stack"] or "").rstrip().rpartition("\n")[0]


def of_mop(entries: list[HistoryEntry], is_running: bool) -> list[str]:
    """From its starts and ends."""
    lines, ends = [], [entry for entry in entries if entry["kind"] == "end"]
    latest_start = entries[-1] if entries and entries[-1]["kind"] == "start" else None
    if is_running:
        since = f" since {latest_start['time']}, as pid {latest_start['pid']}" if latest_start else ""
        lines.append(f"MOP has been running{since}." if since else "MOP is running.")
    elif latest_start:
        lines.append(f"MOP started at {latest_start['time']}, and left no record of its end.")
    else:
        lines.append("MOP is not running.")
    if not ends:
        return [*lines, "The history has no earlier end." if entries else "The history has no end of it."]
    *earlier, last = ends
    lines += ["", headline(last), *_body(last, with_stack=True)]
    if last["problems"]:
        lines.append("  Open then:")
    for problem in last["problems"]:
        lines.append(f"    {problem['severity']}: {printable(problem['message'])} (since {problem['since']})")
        lines += [f"      {_place(problem['line'])}"] if problem["line"] else []
    return lines + ["", "Before that:", *map(headline, reversed(earlier))] * bool(earlier)


def headline(entry: HistoryEntry) -> str:
    kind, outcome, seconds = entry["kind"], entry["outcome"], entry["seconds"]
    who = "" if entry["worker"] is None else f"{Origin(entry['worker'], entry['replica'])}  "
    took = ""
    if kind != "end" and seconds and seconds >= 0.001:
        took = f" {'in' if outcome == 'succeeded' else 'after'} {format_duration(seconds)}"
    if kind == "restart":
        what = outcome
    elif kind == "end":
        what = f"MOP {_ENDS.get(outcome, outcome)}"
    elif outcome == "missed":
        what = "slots missed" if entry["count"] > 1 else "slot missed"
    else:
        what = " ".join(filter(None, [kind, entry["slot"], outcome]))
    joint = " " if outcome == "killed" else ": "
    detail = entry["detail"] and joint + printable(entry["detail"])
    return f"{entry['time']}  {printable(who)}{click.style(what, bold=True)}{took}{detail}"


def _body(entry: HistoryEntry, *, with_stack: bool) -> Iterator[str]:
    kind, status = entry["kind"], entry["exit_status"]
    if entry["since"]:
        yield f"  This is the latest of {entry['count']:,} like it, since {entry['since']}."
    if kind == "end":
        exited = "" if status is None else f", and exited with {status}"
        at_least = "at least " * (entry["outcome"] == "killed")  # it counts to the last sign of life
        lasted = at_least + format_duration(entry["seconds"] or 0)
        yield f"  It had run for {lasted} as pid {entry['pid']}{exited}."
    elif status is not None and entry["outcome"] != "exited":
        yield f"  The process {describe_exit(status)}."
    if entry["line"] and kind != "problem":
        yield f"  {_place(entry['line'])}"
    title = "Traceback" if entry["outcome"] == "failed" else "Stacks"
    for name, text in (
        ("Last lines", "\n".join(entry["last_lines"])),
        (title, with_stack and entry["stack"]),
    ):
        if text:
            yield f"  {name}:\n{textwrap.indent(printable(text.rstrip()), '    ')}"


def _place(line: CodeLine) -> str:
    return printable(f"At {place_in_code(line)}")

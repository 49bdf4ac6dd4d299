"""Routes and runs as text for people."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ipc.status import ANY_STEP
from mop.cli.progress import holdups, how_far
from mop.cli.table import columns, cron_table
from mop.logs.text import first_line, one_line, printable
from worker_runtime.units import format_count, format_duration

if TYPE_CHECKING:
    from ipc.replies import RunPage, RunRecord, RunStory
    from ipc.status import RouteItem, RoutesOverview

_PARTS_SHOWN, _LINES_SHOWN, _CHARACTERS_SHOWN = 5, 10, 800


def _route_notes(overview: RoutesOverview) -> Iterator[str]:
    if overview["broker"]["problem"]:
        yield f"routes are held up: {overview['broker']['problem']}"
    for name, step in overview["steps"].items():
        if not step["consumers"] and name != ANY_STEP:
            yield f"the step {name} has no consumer, and {step['waiting']:,} waiting"
        if step["failed"]:
            runs = format_count(step["failed"], "failed run")
            yield f"the step {name} has {runs}; see `mop routes failed`"


def _describe(item: RouteItem) -> str:
    if "step" in item:
        what = item["step"]
    elif "route" in item:
        what = f"route {item['route']}"
    else:
        what = f"{item['shape']} by {item['key']}" if "key" in item else item["shape"]
    if each := item.get("each"):
        what += " for each" if each is True else f" for each of {each}"
    if "name" in item:
        what += f", as {item['name']}"
    return f"{what}, tolerating {item['tolerate']:,}" if "tolerate" in item else what


def _tree(item: RouteItem, lead: str = "", indent: str = "") -> Iterator[tuple[str, RouteItem]]:
    """The item and all inside it, each with its line. `indent` goes before the lines of its branches."""
    yield lead + _describe(item), item
    if "shape" not in item:
        return
    for number, (name, branch) in enumerate(item["branches"].items(), 1):
        fork, stem = ("└─ ", "   ") if number == len(item["branches"]) else ("├─ ", "│  ")
        label = f"{name}: " if "key" in item else ""
        if "shares" in item:
            label = f"{item['shares'][name] * 100:.3g}%: "
        yield from _tree(branch, indent + fork + label, indent + stem)


def render_routes(overview: RoutesOverview) -> str:
    shown = set()

    def counts(name: str) -> list[object]:
        step = overview["steps"][name]
        shown.add(name)
        return [step["worker"], step["waiting"], step["running"], step["failed"]]

    rows = [
        [route, line, item["mode"], *(counts(item["step"]) if "step" in item else [None] * 4)]
        for route, items in overview["routes"].items()
        for whole in items
        for line, item in _tree(whole)
    ]
    rows += [["-", name, None, *counts(name)] for name in overview["steps"] if name not in shown]
    if not rows:
        return "There are no routes, and no worker offers a step."
    table = columns(("ROUTE", "STEP", "MODE", "WORKER", "WAITING", "RUNNING", "FAILED"), rows)
    table += cron_table(overview)
    notes = list(map(printable, _route_notes(overview)))
    return "\n".join([*table, "", *notes] if notes else table)


def state_of(story: RunStory) -> dict[str, str | None]:
    """What `show` adds for a run that is running."""
    progress, parts = story["progress"], story["parts_at_work"]
    at_work = [
        f"{one_line(it['run_id'])} on {it['replica']} for {format_duration(it['seconds'])}"
        for it in parts[:_PARTS_SHOWN]
    ]
    return {
        "progress": how_far(progress["done"], progress["total"]) if progress else None,
        "running": story["at_work"] and f"on {story['at_work']}",
        "running_parts": "\n".join(at_work + ["and others"] * (len(parts) > _PARTS_SHOWN)),
        "held_up": "\n".join(map(one_line, holdups(story).values())),
    }


def abridged(text: str) -> str:
    head = "\n".join(text[:_CHARACTERS_SHOWN].split("\n")[:_LINES_SHOWN])
    return text if head == text else f"{head}\n... --full prints all {len(text):,} characters"


def render_page(page: RunPage) -> str:
    rows = [
        [*map(it.get, ("id", "route", "status", "step_id", "started", "ended")), first_line(it["error"])]
        for it in page["runs"]
    ]
    return "\n".join(columns(("RUN", "ROUTE", "STATUS", "STEP", "STARTED", "ENDED", "ERROR"), rows))


def render_failed(runs: list[RunRecord]) -> str:
    rows = [
        [it["id"], it["route"], it["step_id"], it["ended"], (it["error"] or "").partition("\n")[0]]
        for it in runs
    ]
    return (
        "\n".join(columns(("RUN", "ROUTE", "STEP", "FAILED", "ERROR"), rows))
        if rows
        else "No run has failed."
    )

"""An alert's JSON."""

import contextlib
import os
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from ipc.status import Problem
from mop.alerts.folding import News
from mop.logs.text import place_in_code, printable

Alert = dict[str, Any]

_NAMED_IN_TEXT, _MOST_STILL_OPEN = 10, 3
LATE_AFTER = 15.0
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_MENTION_OR_LINK = re.compile(r"(?<!\w)@(?=\w)|\](?=\()")


def word(
    news: News, application: str, instance: str | None, time: str, still_open: Iterable[Problem] = ()
) -> Alert:
    first, *others = news.problems
    host, ids = os.uname().nodename, [problem["id"] for problem in others]
    heading = "Cleared" if news.status == "cleared" else first["severity"].capitalize()
    message = first["message"]
    if news.status == "cleared" and first["kind"] == "step_failing":  # its runs may have failed for good
        message = f"the step {first['step']} no longer fails time after time"
    lines = [f"{heading} in {application} on {host}: {message}"]
    if news.status == "cleared":
        related = [it for it in still_open if _are_related(it, first)]
        lines += [f"Still open: {it['message']}" for it in related[:_MOST_STILL_OPEN]]
    if (line := first["line"]) and news.status == "open":
        lines.append(place_in_code(line))
    if ids:
        shown = ", ".join(
            [it.partition(":")[2] for it in ids[:_NAMED_IN_TEXT]] + ["…"] * (len(ids) > _NAMED_IN_TEXT)
        )
        lines.append(f"And {len(ids):,} more of this kind: {shown}")
    return {
        "status": news.status,
        **first,
        "others": ids,
        "application": application,
        "instance": instance,
        "host": host,
        "time": time,
        "text": _inert("\n".join(lines)),
        "mrkdwn": False,
    }


def dated_if_late(alert: Alert, now: float) -> Alert:
    """A chat shows only the text, under the time of its arrival."""
    with contextlib.suppress(KeyError, TypeError, ValueError):  # it may come from a damaged file
        if now - (made := datetime.fromisoformat(alert["time"])).timestamp() > LATE_AFTER:
            return alert | {"text": f"Delayed from {made.isoformat(timespec='seconds')}. {alert['text']}"}
    return alert


def _are_related(one: Problem, other: Problem) -> bool:
    is_about_one = bool(one["step"] or one["worker"])
    return is_about_one and one["worker"] == other["worker"] and one["step"] == other["step"]


def _inert(text: str) -> str:
    """An error may quote anyone's input, which must not call a channel together or pose as a link."""
    return _MENTION_OR_LINK.sub("\\g<0>\u200b", printable(text).translate(_ESCAPES))

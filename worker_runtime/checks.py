"""Asks a worker `is_healthy` and `get_stats`, from the main thread or the side thread."""

import json
import logging
import threading
from collections.abc import Callable
from typing import Any

from ipc.calls import Checked
from worker_runtime import failures
from worker_runtime.errors import Refused
from worker_runtime.runner import NoAnswerYet, Runner

MAX_STATS_BYTES = 64 * 1024

_Hook = Callable[[], Any]


class Checker:
    def __init__(
        self,
        runner: Runner,
        log: logging.Logger,
        is_healthy: _Hook | None,
        get_stats: _Hook | None,
        get_backlog: _Hook | None = None,
    ) -> None:
        self._runner, self._log = runner, log
        self._is_healthy, self._get_stats, self._get_backlog = is_healthy, get_stats, get_backlog
        self._one_at_a_time = threading.Lock()
        self._logged_aside: set[str] = set()

    def check(self, *, aside: bool) -> Checked:
        with self._one_at_a_time:
            if not aside:
                self._runner.forget_side_calls()
            call = self._runner.call_aside if aside else self._runner.call
            healthy, detail = self._ask_health(call, aside)
            return Checked(healthy, detail, self._ask_stats(call, aside))

    def _ask_health(self, call: Callable[[_Hook], Any], aside: bool) -> tuple[bool | None, str]:
        if self._is_healthy is None:
            return True, ""
        try:
            answer = call(self._is_healthy)
            return (True, "") if answer else (False, f"is_healthy returned {answer!r:.100}")
        except NoAnswerYet:
            return None, ""
        except Refused as error:
            return False, str(error)
        except Exception as error:
            self._report("is_healthy", error, aside)
            return (None, "") if aside else (False, f"is_healthy raised {failures.summarize(error)}")

    def _ask_stats(self, call: Callable[[_Hook], Any], aside: bool) -> str | None:
        if self._get_stats is None and self._get_backlog is None:
            return None
        try:
            stats = dict((self._get_stats and call(self._get_stats)) or {})
            if self._get_backlog:
                stats["backlog"] = call(self._get_backlog)
            text = json.dumps(stats, default=_plain)
            if len(text) > MAX_STATS_BYTES:
                raise Refused(f"it returned {len(text):,} bytes of JSON, over the limit of 64 KiB")
        except NoAnswerYet:
            return None
        except Exception as error:
            self._report("get_stats", error, aside)
            return None
        return text

    def _report(self, hook: str, error: Exception, aside: bool) -> None:
        if not aside:
            self._log.error("%s failed\n%s", hook, failures.explain(error))
        elif hook not in self._logged_aside:
            self._logged_aside.add(hook)
            self._log.warning(
                "%s raised on the side thread that answers during a long call, which is no failure: %s",
                hook,
                failures.summarize(error),
            )


def _plain(value: Any) -> object:
    """Numbers such as Decimal and numpy's stay numbers; the rest becomes text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return float(value) if hasattr(value, "__float__") else str(value)

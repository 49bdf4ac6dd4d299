"""What is remembered of one replica across its processes: counts and restarts."""

import json
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ipc.jsonable import jsonable
from ipc.requests import CountEvents

KEPT_RESTARTS = 20
FAILING_AFTER = 3


@dataclass
class Restart:
    reason: str
    time: str
    detail: str
    replica: int
    pid: int | None
    stack: str | None = None
    exit_status: int | None = None
    last_lines: list[str] = field(default_factory=list)


@dataclass
class History:
    executions: int = 0
    processed: int = 0
    errors: int = 0
    errors_in_a_row: int = 0
    last_error: str | None = None
    last_traceback: str = ""
    seconds: float = 0.0
    last_execution: float | None = None
    first_started: float | None = None
    own_stats: str = "{}"
    restart_counts: Counter[str] = field(default_factory=Counter)
    restarts: deque[Restart] = field(default_factory=lambda: deque(maxlen=KEPT_RESTARTS))

    @property
    def failing(self) -> bool:
        return self.errors_in_a_row >= FAILING_AFTER

    def count_cycle(self, time: float, seconds: float, error: str | None) -> None:
        self.executions += 1
        self.seconds += seconds
        self.last_execution = time
        self.errors_in_a_row = self.errors_in_a_row + 1 if error else 0
        if error:
            self.errors, self.last_error = self.errors + 1, error

    def count_events(self, time: float, report: CountEvents) -> None:
        self.executions += report.events
        self.processed += report.processed
        self.errors += report.errors
        self.seconds += report.seconds
        self.errors_in_a_row, self.last_error = report.errors_in_a_row, report.last_error
        self.last_execution = time if report.events else self.last_execution

    def add_restart(self, restart: Restart) -> None:
        self.restart_counts[restart.reason] += 1
        self.restarts.append(restart)

    def stats(
        self,
        *,
        running: bool,
        schedule: str,
        lifetime: float,
        pulls_events: bool,
        show_time: Callable[[float], str],
    ) -> dict[str, Any]:
        own = jsonable(json.loads(self.own_stats))
        return {
            **own,
            **({"backlog": own.get("backlog"), "messages_processed": self.processed} if pulls_events else {}),
            "state": "running" if running else "stopped",
            "execution_count": self.executions,
            "errors_count": self.errors,
            "last_execution": self.last_execution and show_time(self.last_execution),
            "schedule": schedule,
            "total_duration_ms": round(self.seconds * 1000, 3),
            "avg_duration_ms": round(self.seconds * 1000 / (self.executions or 1), 3),
            "throughput_per_sec": round(self.executions / lifetime, 6) if lifetime else 0.0,
        }

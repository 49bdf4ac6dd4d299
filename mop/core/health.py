"""What answers and silences say about one process."""

from collections.abc import Mapping
from dataclasses import dataclass

Activity = Mapping[int, tuple[bool, float, int]]
"""For each thread: whether it is runnable, its CPU seconds, and its voluntary context switches."""

_CPU_PER_SWITCH = 0.001


def is_computing(before: Activity, after: Activity) -> bool:
    """Whether some thread computed, or waited for a CPU, between two samples.

    A share of the CPU cannot tell: threads that wait for a deadlocked GIL wake every 5 ms, and so use more
    than a starved worker does. But they give the CPU up each time, which a computing thread does not.
    """
    for thread, (runnable, cpu, switches) in after.items():
        _, earlier_cpu, earlier_switches = before.get(thread, (False, 0.0, 0))
        new_switches = switches - earlier_switches
        if (runnable and not new_switches) or cpu - earlier_cpu >= _CPU_PER_SWITCH * (new_switches + 1):
            return True
    return False


@dataclass
class Health:
    failures: int = 0
    detail: str = ""
    busy: bool = False
    silent_since: float | None = None
    """Set while a check is unanswered."""
    _missed: bool = False
    _verdict_owed: bool = False

    def ask(self, now: float) -> None:
        if self.silent_since is None:
            self.silent_since = now

    def answer(self, healthy: bool | None, detail: str) -> None:
        """With no verdict, an answer still ends a run of missed heartbeats."""
        if self.silent_since is None:
            return  # both lanes answered one check
        self._verdict_owed = healthy is None
        if healthy is False:
            self.failures, self.detail = self.failures + 1, detail
        elif healthy or self._missed:
            self.failures, self.detail = 0, ""
        self.silent_since, self.busy, self._missed = None, False, False

    def call_ended(self, now: float) -> bool:
        """That is a sign of life. Returns whether to ask for a verdict that the side thread did not give."""
        if is_due := self.silent_since is not None or self._verdict_owed:
            self.silent_since, self._verdict_owed = now, False
        return is_due

    def judge_silence(self, now: float, *, computing: bool, timed_call: bool, busy_timeout: float) -> None:
        assert self.silent_since is not None
        self.busy = timed_call or (computing and now - self.silent_since < busy_timeout)
        if not self.busy:
            self.failures, self._missed = self.failures + 1, True
            self.detail = (
                "computing for longer than busy_timeout" if computing else "silent, and using no CPU"
            )

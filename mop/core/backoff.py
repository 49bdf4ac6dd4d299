"""What a replica's unplanned restarts add up to: a delay, a crash loop, or the end of a critical worker."""

from collections import deque
from random import Random

FIRST_DELAY = 0.1
LONGEST_DELAY = 30.0
HEALTH_TO_FORGET = 60.0


class Backoff:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._streak = 0
        self._healthy_since: float | None = None

    def healthy(self, now: float) -> None:
        if self._healthy_since is None:
            self._healthy_since = now

    def unhealthy(self, now: float) -> None:
        self._streak = self._streak_at(now)
        self._healthy_since = None

    def failed(self, now: float) -> float:
        """Count a restart, and return how long it must wait."""
        self.unhealthy(now)
        self._streak += 1
        if self._streak == 1:
            return 0.0
        delay: float = FIRST_DELAY * 2 ** min(self._streak - 2, 16)
        return min(LONGEST_DELAY, delay * self._random.uniform(1.0, 1.25))

    def crash_looping(self, now: float) -> bool:
        return self._streak_at(now) >= 2

    def _streak_at(self, now: float) -> int:
        recovered = self._healthy_since is not None and now - self._healthy_since >= HEALTH_TO_FORGET
        return 0 if recovered else self._streak


class RestartBudget:
    """Holds at most one more than the allowed number of restarts."""

    def __init__(self) -> None:
        self._times: deque[float] = deque()

    def spend(self, now: float, allowed: int, window: float) -> bool:
        """Count a restart, and return whether it is within the budget."""
        self._times.append(now)
        while self._times[0] < now - window or len(self._times) > allowed + 1:
            self._times.popleft()
        return len(self._times) <= allowed

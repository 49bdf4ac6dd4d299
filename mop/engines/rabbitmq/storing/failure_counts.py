"""Failed runs by step. The broker tells only their total, unless they are all downloaded."""

from collections import Counter
from collections.abc import Iterable

from ipc.status import ANY_STEP


class FailureCounts:
    def __init__(self) -> None:
        self._known: Counter[str] = Counter()
        """As of the last scan, with the failures that this instance has heard of since."""
        self._during_the_scan: Counter[str] = Counter()
        self.total = 0

    @property
    def known(self) -> int:
        return self._known.total()

    @property
    def unexplained(self) -> int:
        return self.total - self.known

    @property
    def by_step(self) -> Counter[str]:
        """Each step has those that it must have, whichever others were taken elsewhere."""
        gone = max(0, -self.unexplained)
        certain = Counter(
            {step: count - gone for step, count in self._known.items() if step and count > gone}
        )
        certain[ANY_STEP] = self.total - certain.total()
        return +certain

    def add(self, step: str) -> None:
        self._known[step] += 1
        self._during_the_scan[step] += 1
        self.total += 1

    def assume(self, counts: Iterable[tuple[str, int]]) -> None:
        self._known.update(dict(counts))

    def begin_recount(self) -> None:
        self._during_the_scan.clear()

    def end_recount(self, counts: Counter[str]) -> None:
        self._known = counts + self._during_the_scan
        self.total = self.known

"""Events without end, for one subscriber that handles them all and one that is stuck in its first."""

from typing import Any

from reporting import report

import mop

BURST = 1000
REPORT_EVERY = 100_000


class Keen(mop.Worker):
    """Publishes the next burst once it has handled the last, so that none of its own is dropped."""

    def start(self) -> None:
        self.handled = 0
        self.publish_burst()

    def publish_burst(self) -> None:
        for number in range(self.handled, self.handled + BURST):
            # No topic repeats, which would hide anything that the parent keeps for each.
            self.bus.publish(f"order.{number}", {"number": number, "note": "x" * 100})

    @mop.on("order.*")
    def count(self, order: dict[str, Any]) -> None:
        self.handled += 1
        if self.handled % REPORT_EVERY == 0:
            report("handled", self.handled)
        if self.handled % BURST == 0:
            self.publish_burst()


class Stuck(mop.Worker):
    @mop.on("order.*")
    def hold(self, order: dict[str, Any]) -> None:
        self.wait(86400)

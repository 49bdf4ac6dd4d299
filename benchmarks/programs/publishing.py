"""Events without end, for one subscriber that handles them all and one that is stuck in its first."""

import asyncio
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
        asyncio.run(self.publish_together(range(self.handled, self.handled + BURST)))

    async def publish_together(self, numbers: range) -> None:
        # No topic repeats, which would hide anything that the parent keeps for each.
        publish = self.aio.bus.publish
        await asyncio.gather(*(publish(f"order.{n}", {"number": n, "note": "x" * 100}) for n in numbers))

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

"""Counts one item's stock, and asks for more when it runs low."""

import mop


class Stock(mop.Worker):
    @mop.action
    def receive(self, count: int):
        """Add a delivery, and return the new level."""
        return self.store.increment("level", count)

    @mop.on("order.created")
    def take(self, order):
        self.store.increment("level", -order["count"])

    def do_work(self):
        if self.store.get("level", 0) < self.settings["reorder_below"]:
            self.bus.publish("stock.low", self.settings["item"])

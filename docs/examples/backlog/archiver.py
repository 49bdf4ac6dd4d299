"""Drains a table in short cycles, so that a stop or a health check never waits for more than one batch."""

import sqlite3

import mop


class Archiver(mop.Worker):
    def initialize(self):
        self.db = sqlite3.connect(":memory:")  # in place of your database
        self.db.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, archived DEFAULT FALSE)")
        self.db.executemany("INSERT INTO orders DEFAULT VALUES", [()] * self.settings["orders"])

    def do_work(self):
        batch = "SELECT id FROM orders WHERE NOT archived LIMIT :batch"
        with self.db:
            done = self.db.execute(f"UPDATE orders SET archived = TRUE WHERE id IN ({batch})", self.settings)
        self.log.info("archived %d orders", done.rowcount)
        there_may_be_more = done.rowcount == self.settings["batch"]
        return mop.AGAIN if there_may_be_more else None

    def stop(self):
        self.db.close()

"""Calls a script, or an action that does nothing, a call at a time."""

from reporting import Meter

import mop


class Callee(mop.Worker):
    @mop.action
    def nothing(self) -> None:
        pass


def call_script() -> None:
    worker, meter = mop.current(), Meter()
    while not worker.stopping:
        assert worker.scripts.run("fee", {"amount": 100_000}) == 260
        meter.tick()


def call_action() -> None:
    worker, meter = mop.current(), Meter()
    while not worker.stopping:
        worker.call("callee", "nothing")
        meter.tick()

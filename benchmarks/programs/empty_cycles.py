from reporting import Meter

import mop


class Worker(mop.Worker):
    interval = 0

    def start(self) -> None:
        self.meter = Meter()

    def do_work(self) -> None:
        self.meter.tick()

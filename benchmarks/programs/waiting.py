"""A worker that reports its start and its stop, and waits in between."""

import signal

from reporting import report


def run_alone() -> None:
    stop_signals = {signal.SIGTERM, signal.SIGINT}  # pm2 sends the second
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    report("ready")
    signal.sigwait(stop_signals)
    report("stopped")


def mop_worker() -> type:
    import mop  # here, so that the peers' workers do not pay for it

    class Worker(mop.Worker):
        def start(self) -> None:
            report("ready")

        def stop(self) -> None:
            report("stopped")

    return Worker

"""Turns a fresh fork of the keeper into a worker's process, and ends it."""

import _thread
import atexit
import faulthandler
import logging
import os
import resource
import signal
import socket
import sys
import threading

from setproctitle import setproctitle

from ipc.channels import Replier, lane_path
from ipc.link import Launch
from worker_runtime import context, leash, linux, output
from worker_runtime.host import Host
from worker_runtime.lanes import serve_aside, serve_main

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def set_title(role: str, launch: Launch) -> None:
    title = f"{role}: {launch.application}/{launch.worker}.{launch.replica}"
    setproctitle(title.encode(errors="surrogateescape").decode(errors="replace"))  # a folder's name is bytes


def serve_worker(
    launch: Launch,
    keeper: int,
    to_keeper: socket.socket,
    dumps: int,
    keepers_own: tuple[int, ...],
    checks: int,
    checks_aside: int,
    listener: int | None = None,
) -> None:
    linux.die_with_parent(keeper)
    os.setpgid(0, 0)
    for descriptor in keepers_own:
        os.close(descriptor)
    set_title("mop", launch)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (launch.descriptor_limit, hard_limit))
    atexit._clear()  # a preloaded module's handlers tidy what all the workers share
    output.capture(launch.log_level)
    faulthandler.enable(dumps)
    faulthandler.register(linux.STACK_SIGNAL, dumps)
    _reseed_numpy()

    here = context.Context(launch.worker, launch.replica, launch.state_dir, launch.incarnation)
    here.listener = listener
    for descriptor in filter(None, (checks, checks_aside, listener)):
        os.set_inheritable(descriptor, False)
    context.activate(here)
    _handle_signals(here, to_keeper)
    host = Host(here)
    folder = linux.short_path(linux.open_folder(launch.state_dir))
    lifecycle = Replier(lane_path(folder, launch.incarnation))
    leash.write(to_keeper, leash.LISTENING)
    # A threading.Thread would be waited for, and would copy many more of the fork server's pages.
    _thread.start_new_thread(serve_aside, (host, checks_aside, to_keeper, dumps))

    serve_main(host, lifecycle, checks)
    leash.write(to_keeper, leash.FINISHED)
    # What an interpreter does at its end, and a forked process skips.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    logging.shutdown()
    output.exit_now(0)


def _reseed_numpy() -> None:
    """`random` reseeds itself after a fork; a preloaded numpy does not."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _handle_signals(here: context.Context, to_keeper: socket.socket) -> None:
    def on_stop_signal(number: int, frame: object) -> None:
        here.stopping.set()
        leash.write(to_keeper, number)  # asyncio may have taken over the wake-up descriptor

    to_keeper.setblocking(False)
    # Python's handler waits for native code to return; the wake-up descriptor does not.
    signal.set_wakeup_fd(to_keeper.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for number in _STOP_SIGNALS:
        signal.signal(number, on_stop_signal)
        signal.siginterrupt(number, False)

    # A forked child must obey SIGTERM, even one sent before it has run a line: hold it over the fork.
    saved = threading.local()

    def hold() -> None:
        saved.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, saved.mask)

    def reset_in_child() -> None:
        signal.set_wakeup_fd(-1)
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) is on_stop_signal:
                signal.signal(number, signal.SIG_DFL)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=reset_in_child)

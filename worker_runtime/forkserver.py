"""The fork server: an interpreter that has imported the runtime and `preload`, and forks one keeper for
each request. With `once` it becomes the keeper itself, which is the `spawn` start method."""

import gc
import os
import signal
import socket
import sys
import traceback

from worker_runtime import keeper, linux, loader, signals

DESCRIPTORS_PER_REQUEST = 4


def main(arguments: list[str]) -> None:
    parent, requests_fd, lock, once = map(int, arguments[:4])
    folder, *preload = arguments[4:]
    del sys.argv[1:]
    linux.die_with_parent(parent)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signals.do_nothing)
    os.set_inheritable(requests_fd, False)
    os.set_inheritable(lock, False)
    sys.path.insert(0, folder)
    if once:
        loader.preload_later(preload)
    else:
        loader.preload_now(preload)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps keepers
    gc.freeze()  # or each child's first collection copies every page that it shares
    gc.enable()

    with socket.socket(fileno=requests_fd) as requests:
        while descriptors := socket.recv_fds(requests, 1, DESCRIPTORS_PER_REQUEST)[1]:
            if once or _fork() == 0:
                requests.close()
                _become_keeper(lock, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)  # a preloaded module's threads must not keep it alive


def _fork() -> int | None:
    try:
        return os.fork()
    except OSError as error:  # the closed link tells the parent, which tries again later
        print(f"cannot fork: {error}", file=sys.stderr)
        return None


def _become_keeper(lock: int, descriptors: list[int]) -> None:
    try:
        keeper.main(lock, *descriptors)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)

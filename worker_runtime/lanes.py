"""A worker's two loops: the lifecycle lane on the main thread, the health lane on a side thread."""

import os
import socket

from ipc import calls
from ipc.channels import Replier
from worker_runtime import leash, output, stacks
from worker_runtime.host import Host


def serve_lifecycle(host: Host, lane: Replier) -> None:
    pid = os.getpid()
    try:
        while True:
            while host.runner.loop and not lane.readable():
                host.runner.run_tasks(lane.fileno())
            request = lane.receive()
            reply = host.handle(request)
            if os.getpid() != pid:  # a hook forked, and its child returned
                output.exit_now(0)
            if type(request) is calls.Stop:
                return  # the exit is the reply
            lane.send(reply)
    except SystemExit as request_to_exit:
        output.exit_because(host.context.log if os.getpid() == pid else None, request_to_exit)


def serve_health(host: Host, lane: Replier, to_keeper: socket.socket, dumps: int) -> None:
    try:
        while True:
            if lane.wait(to_keeper.fileno()):
                lane.receive()
                lane.send(host.check_aside())
                continue
            notes = leash.read(to_keeper)
            if leash.DUMP_TASKS in notes:
                stacks.write_tasks(host.runner.loop, dumps)
            if leash.STOPPING in notes:
                host.context.stopping.set()
            if not notes:
                return
    except SystemExit as request_to_exit:
        output.exit_because(host.context.log, request_to_exit)

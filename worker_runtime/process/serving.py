"""A worker's loops: the main thread's, and those of side threads for the keeper's notes and for checks."""

import os
import select
import socket
from functools import cached_property, partial
from time import perf_counter
from typing import TYPE_CHECKING

from ipc import calls
from ipc.channels import Replier
from ipc.heartbeat import Answerer
from ipc.job_lane import WorkerEnd
from ipc.watch import Watch
from worker_runtime import failures
from worker_runtime.process import ending, output
from worker_runtime.process.process_host import ProcessHost
from worker_runtime.stacks import stack_answer
from worker_runtime.system import keeper_notes, linux, unpatched

if TYPE_CHECKING:
    from worker_runtime.process.overlapping import OverlappingCalls

_MOST_JOBS_IN_A_ROW = 16  # then the worker's own tasks and greenlets get a turn


class _MainThread:
    def __init__(self, host: ProcessHost, lifecycle: Replier, checks: int) -> None:
        self._host, self._lifecycle, self._checks = host, lifecycle, checks
        self._health, self._poller = Answerer(checks, host.check), linux.Poller()
        self._poller.register(lifecycle, select.POLLIN)
        self._poller.register(checks, select.POLLIN)
        self._jobs: WorkerEnd | None = None
        self._job_lane_is_coming = False
        self._expects_more = False
        """It has just served an action, whose caller may make the next within microseconds."""
        self._side_by_side: OverlappingCalls | None = None

    def wait_for_calls(self) -> None:
        runner, poller, lifecycle = self._host.runner, self._poller, self._lifecycle.fileno()
        while True:
            if runner.loop:
                runner.run_tasks(poller.fileno())
                ready = poller.poll(0, 3)
            elif select.select is not unpatched.select:  # gevent's, which runs the worker's greenlets
                select.select([poller], [], [])
                ready = poller.poll(None, 3)
            else:
                ready = (self._expects_more and self._watch.look()) or poller.poll(None, 3)
            self._expects_more = False
            for descriptor, _ in ready:
                if descriptor == lifecycle:
                    if not self._serve_lifecycle():
                        return
                    continue
                try:
                    self._serve_checks() if descriptor == self._checks else self._serve_jobs()
                except ConnectionError:  # the keeper will call `stop` in the dead parent's place
                    poller.unregister(descriptor)

    @cached_property
    def _watch(self) -> Watch:
        return Watch(partial(self._poller.poll, 0, 3))

    def _serve_lifecycle(self) -> bool:
        """Returns whether more may come."""
        while self._lifecycle.readable():
            request = self._lifecycle.receive()
            if self._side_by_side and type(request) in (calls.Drain, calls.Stop):
                self._side_by_side.finish()
            reply = self._host.handle(request)
            if type(request) is calls.Stop:
                return False  # the exit is the reply
            if type(reply) is calls.Description:
                self._job_lane_is_coming = reply.needs_job_lane
            self._lifecycle.send(reply)
        return True

    def _serve_checks(self) -> None:
        if self._job_lane_is_coming:  # before the first check
            self._job_lane_is_coming, self._jobs = False, WorkerEnd(self._health.socket)
            self._poller.register(self._jobs.tickets, select.POLLIN)
        elif not self._health.answer():
            raise ConnectionResetError

    def _serve_jobs(self) -> None:
        host, jobs = self._host, self._jobs
        assert jobs is not None
        for _ in range(_MOST_JOBS_IN_A_ROW):
            if host.exit_code is not None:
                self._poller.unregister(jobs.tickets)
                return
            if (request := jobs.begin_next()) is None:
                return
            if type(request) is calls.Overlapping:
                self._overlapping(jobs).begin(request, jobs.count - 1)
                continue
            began = perf_counter()
            jobs.reply(host.handle(request), perf_counter() - began, jobs.count - 1)
            self._expects_more = type(request) is calls.Action
            if not (jobs.requests or host.runner.loop):  # the poller is the cheaper way to learn of more
                return

    def _overlapping(self, jobs: WorkerEnd) -> "OverlappingCalls":
        if self._side_by_side is None:
            from worker_runtime.process.overlapping import OverlappingCalls

            self._side_by_side = OverlappingCalls(self._host, jobs)
        return self._side_by_side


def serve_main(host: ProcessHost, lifecycle: Replier, checks: int) -> None:
    try:
        _MainThread(host, lifecycle, checks).wait_for_calls()
    except SystemExit as request_to_exit:
        host.exit_code = failures.exit_code(request_to_exit)
        if os.getpid() != host.pid:
            output.exit_now(host.exit_code)
        host.context.log.error("the worker is ending its process\n%s", failures.explain(request_to_exit))


def serve_aside(host: ProcessHost, checks: int, to_keeper: socket.socket, dumps: int) -> None:
    """Runs no user code, so that only a held GIL keeps it from answering the keeper."""
    host.locks.ignore_this_thread()
    poller = unpatched.poll()
    poller.register(to_keeper, select.POLLIN)
    poller.register(checks, select.POLLIN)
    while True:
        if to_keeper.fileno() not in dict(poller.poll()):
            poller.unregister(checks)  # the first check during a long call; many workers never get one
            unpatched.start_new_thread(check_aside_for_ever, (host, checks))
            continue
        notes = keeper_notes.read(to_keeper)
        if keeper_notes.DUMP_STACKS in notes:
            stack_answer.write(dumps, host.runner, host.busy_event_threads())
        if keeper_notes.STOPPING in notes:
            host.context.stopping.set()
        if not notes:
            return


def check_aside_for_ever(host: ProcessHost, checks: int) -> None:
    host.locks.ignore_this_thread()
    health = Answerer(checks, host.check_aside)
    try:
        while health.answer():
            pass
    except SystemExit as request_to_exit:
        ending.end_from_a_thread(host.context.log, request_to_exit)

"""Carries out the core's decisions on one replica's process, and tells the core what the process does."""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING

from ipc import calls, codec, link
from ipc.wire import Message
from mop.config.file import ConfigError
from mop.core.effects import Cause, Do
from mop.core.replica import Phase, Replica
from mop.crew.history import History
from mop.crew.jobs import Job, Loss, Pause
from mop.crew.reports import Reporter
from mop.crew.vitals import Vitals
from mop.logs.origin import Origin
from mop.processes.process import WorkerProcess
from worker_runtime.units import format_duration

if TYPE_CHECKING:
    from mop.crew.crew import Crew


_PAUSE = 0.05


class Driver:
    def __init__(self, crew: Crew, replica: Replica) -> None:
        self._crew, self._loop, self.replica = crew, crew.loop, replica
        self.name = replica.group.name
        self.origin = Origin(self.name, replica.index)
        self.history, self.vitals = History(), Vitals()
        self.report = Reporter(crew.journal, self.origin, self.history)
        self.process: WorkerProcess | None = None
        self.job: Job | None = None
        self.description = calls.Description(b"", False, False, [], [], [])
        """Of this process's own code, which in a rolling restart is not every replica's."""
        self.incarnation = 0
        self._program_pid: int | None = None
        self._turn = 0
        self._was_running = self._killed = False
        self.memory_excused = 0
        """Up to this size it is not replaced while idle, or one that starts too large would never rest."""
        self._pause = self._loop.timer(self.feed)
        self._timer = self._loop.timer(lambda: replica.on_time(self._loop.now))

    @property
    def pid(self) -> int | None:
        """The process that users think of: for a command, the program itself."""
        return self.process.pid and (self._program_pid or self.process.pid) if self.process else None

    # Effects

    def carry_out(self, action: Do, cause: Cause | None) -> None:
        process, report = self.process, self.report
        match action:
            case Do.FEED:
                self.feed()
            case Do.ARM:
                self._timer.set(self.replica.next_deadline())
            case Do.LAUNCH:
                self._launch()
            case Do.REPORT_START:
                self._report_start(cause)
            case Do.REPORT_RESTART | Do.REPORT_FAILURE if cause:
                report.failure(process, cause, restarting=action is Do.REPORT_RESTART)
            case _ if process:
                self._order(process, action)

    def _order(self, process: WorkerProcess, action: Do) -> None:
        match action:
            case Do.CHECK | Do.CHECK_ASIDE:
                aside = action is Do.CHECK_ASIDE
                process.check(partial(self._on_checked, aside), aside=aside)
            case Do.INITIALIZE:
                policy = self.replica.policy
                options = {
                    "health_interval": self._crew.config.health.interval,
                    "timezone": getattr(self._crew.config.timezone, "key", None),
                    "stop_timeout": policy.stop_timeout,
                    "concurrency": policy.concurrency if policy.enabled else 0,
                }
                process.ask(calls.Initialize(codec.encode(options)), self._on_step)
            case Do.START:
                process.ask(calls.Start(), self._on_step)
            case Do.STOP:
                process.ask(calls.Stop(), lambda reply: None)
            case Do.TERMINATE | Do.TERMINATE_AT_ONCE:
                if self.replica.cause and self.replica.cause.wants_stacks:
                    process.kill_fork_server_if_stuck()
                process.tell_keeper(link.Terminate(at_once=action is Do.TERMINATE_AT_ONCE))
            case Do.KILL:
                self._kill(process)
            case Do.ABANDON:
                self.report.event(logging.ERROR, "worker_abandoned", "a process outlived SIGKILL")
                process.abandon()

    def feed(self) -> None:
        """Ask each source in turn, starting after the one that was served last."""
        replica, sources = self.replica, self._crew.sources
        if not replica.free or self.process is None:
            return
        for offset in range(1, len(sources) + 1):
            turn = (self._turn + offset) % len(sources)
            job = sources[turn].take(self)
            if isinstance(job, Pause):
                self._turn = turn - 1
                self._pause.after(_PAUSE)
                return
            if job:
                self._turn, self.job = turn, job
                replica.begin_call(self._loop.now, job.label, job.timeout, is_cycle=job.is_cycle)
                self.process.ask(job.request, self._on_job_reply)
                return
        self._timer.set(replica.next_deadline())

    def _launch(self) -> None:
        self._program_pid, self._was_running, self._killed = None, False, False
        self.report.launched()
        worker = self._crew.config.workers[self.name]
        grace = self.replica.policy.stop_timeout
        self.process = self._crew.nursery.launch(worker, self.replica.index, grace, self)
        self.incarnation = self.process.incarnation
        self._crew.by_incarnation[self.incarnation] = self

    def _report_start(self, cause: Cause | None) -> None:
        self._was_running = True
        if self.history.first_started is None:
            self.history.first_started = self._loop.now
        self.vitals.begin(self.pid, self._loop.now)
        size, self.memory_excused = self.memory_to_watch(), 0
        if size > (self.replica.policy.max_memory or 0):
            self.memory_excused = size * 5 // 4
            message = "it starts over max_memory, so it is replaced after every call, or once it has grown"
            self.report.event(logging.WARNING, "worker_too_large", message)
        if self.process:
            self.process.catch_up()
        self.report.started(self.pid, cause)

    def _kill(self, process: WorkerProcess) -> None:
        self._killed = True
        grace = format_duration(self.replica.policy.stop_timeout)
        what = "it" if process.pid else "a process that it started"
        why = "the stop was cut short" if self._crew.hurried else f"{what} did not stop within {grace}"
        process.dump_stacks(partial(self.report.killed, why))
        process.tell_keeper(link.KillAll())

    # Replies

    def _on_described(self, reply: calls.Description | calls.Failed) -> None:
        if isinstance(reply, calls.Description) and self.replica.phase is Phase.IMPORTING and self.process:
            try:
                self._crew.described(self.replica.group, reply)
                self.description = reply
            except ConfigError as error:
                reply = calls.Failed(str(error))
            self.process.set_grace(self.replica.policy.stop_timeout)
        self._on_step(reply)

    def _on_step(self, reply: Message) -> None:
        if isinstance(reply, calls.Started):
            self._program_pid = reply.program_pid
        if isinstance(reply, calls.Failed):
            self.replica.step_failed(self._loop.now, reply.error, reply.traceback)
        else:
            self.replica.step_done(self._loop.now)

    def _on_checked(self, aside: bool, reply: calls.Checked | calls.Failed) -> None:
        if isinstance(reply, calls.Failed):
            reply = calls.Checked(False, f"the check raised {reply.error}")
        if reply.stats is not None:
            self.history.own_stats = reply.stats
        self.replica.event_in_progress(self._loop.now, reply.longest_event)
        self.replica.check_answered(self._loop.now, reply.healthy, reply.detail, aside=aside)

    def _on_job_reply(self, reply: Message) -> None:
        job, self.job = self.job, None
        try:
            if job:
                job.on_reply(reply)
        finally:
            self.replica.call_ended(self._loop.now, self.memory_to_watch())

    def memory_to_watch(self) -> int:
        return self.vitals.memory(self.pid) if self.replica.policy.max_memory else 0

    # The process's events

    def on_output(self, level: int, text: str, one_record: bool) -> None:
        self._crew.journal.output(self.origin, level, text, one_record, self.incarnation)

    def on_listening(self) -> None:
        if self.replica.phase is Phase.IMPORTING and self.process:
            self.process.ask(self._crew.config.workers[self.name].describe_request(), self._on_described)

    def on_signalled(self) -> None:
        self.replica.signalled(self._loop.now)

    def on_exit(self, how: str, status: int | None, stacks: str) -> None:
        replica, call = self.replica, self.replica.call
        stopping = replica.phase is Phase.STOPPING
        self.report.exited(status, self.incarnation)
        if stopping and status and call and call.label != "import" and not self._killed:
            message = f"{how} during {call.label}\n{stacks}".rstrip()
            self.report.event(logging.ERROR, "worker_stop_failed", message)
        job, self.job = self.job, None
        replica.exited(self._loop.now, how, stacks)
        if job:
            cause = replica.cause
            requested = stopping and (cause is None or cause.planned)
            detail = cause.detail if cause and not requested else f"the process {how}"
            job.on_loss(Loss(detail, requested, stacks or self.report.stack_of_this_process))

    def on_gone(self) -> None:
        self._crew.carry_out_effects()  # those still waiting are about this process, not the next
        self.process = None
        del self._crew.by_incarnation[self.incarnation]
        if self._was_running and not self.replica.wanted:
            self.report.event(logging.INFO, "worker_stopped", "all its processes have ended")
        self.replica.gone(self._loop.now)

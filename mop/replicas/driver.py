"""Carries out the core's decisions on one replica's process, and tells the core what the process does."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ipc import calls, codec, link
from ipc.records import Details
from ipc.wire import Message
from mop.config.file import ConfigError
from mop.config.workers import WorkerConfig
from mop.core.effects import Cause, Do
from mop.core.policy import Tier
from mop.core.replica import Phase, Replica
from mop.events import workers
from mop.events.origin import Origin
from mop.processes.cpus import Threads
from mop.processes.process import WorkerProcess
from mop.replicas.feeder import Feeder
from mop.replicas.history import History
from mop.replicas.jobs import Job
from mop.replicas.reports import Reporter
from mop.replicas.usage import ProcessUsage
from worker_runtime.system import linux
from worker_runtime.units import format_duration

if TYPE_CHECKING:
    from mop.replicas.supervisor import Supervisor

_FEED = Do.FEED


class Driver:
    def __init__(self, supervisor: Supervisor, replica: Replica) -> None:
        self._supervisor, self._loop, self.replica = supervisor, supervisor.loop, replica
        self.name, self._emit = replica.group.name, supervisor.events.emit
        self.origin = Origin(self.name, replica.index)
        self.history, self.usage = History(), ProcessUsage()
        self.report = Reporter(supervisor.events, supervisor.journal, self.origin, self.history)
        self.process: WorkerProcess | None = None
        self.description = calls.Description(b"", False, False, [], [], [])
        """Of this process's own code, which in a rolling restart is not every replica's."""
        self.actions: dict[str, calls.Manner] = {}
        self.steps: dict[str, calls.OfferedStep] = {}
        self.incarnation = 0
        self._was_running = self._killed = False
        self._moving_to_a_template = False
        """Its process has found `prepare` where none was expected, and is ending unknown to the core."""
        self.threads: int | None = None
        self.memory_excused = 0
        """Up to this size it is not replaced while idle, or one that starts too large would never rest."""
        self.feeder = Feeder(supervisor, self)
        self._timer = self._loop.timer(lambda: replica.on_time(self._loop.now))

    @property
    def pid(self) -> int | None:
        """The process that users think of: for a command, the program itself."""
        return self.process.pid and (self.process.program_pid or self.process.pid) if self.process else None

    @property
    def job(self) -> Job | None:
        """The one that is running."""
        return call if isinstance(call := self.replica.call, Job) else None

    @property
    def _worker(self) -> WorkerConfig:
        return self._supervisor.config.workers[self.name]

    def _threads(self) -> Threads:
        return self._supervisor.factory.cpus.threads(
            self._worker, self.replica.policy, self.replica.group.size
        )

    # Effects

    def carry_out(self, action: Do, cause: Cause | None) -> None:
        if action is _FEED:
            self.replica.feed_pending = False
            self.feed()
            return
        process, report = self.process, self.report
        match action:
            case Do.ARM:
                self._timer.set(self.replica.next_deadline())
            case Do.RECALL:
                self.feeder.recall()
            case Do.LAUNCH:
                self._launch()
            case Do.REPORT_START:
                self._report_start(cause)
            case Do.REPORT_COMPLETION:
                self._emit(workers.WorkerCompleted(self.origin))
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
                policy, threads = self.replica.policy, self._threads()
                self.threads = threads.fixed
                options = {
                    "threads": threads.fixed,
                    "thread_limit": threads.limit,
                    "cpus_to_share": threads.cpus_to_share,
                    "seat": process.seat if policy.tier is Tier.USER else 0,
                    "once": policy.once,
                    "application": self._supervisor.config.name,
                    "awaited": self.replica.awaited,
                    "on_cron": policy.cron is not None,
                    "health_interval": self._supervisor.config.health.interval,
                    "timezone": getattr(self._supervisor.config.timezone, "key", None),
                    "start_timeout": policy.start_timeout,
                    "busy_timeout": policy.busy_timeout,
                    "stop_timeout": policy.stop_timeout,
                    "concurrency": policy.concurrency if policy.enabled else 0,
                }
                process.ask(calls.Initialize(codec.encode(options)), self._on_hook_reply)
            case Do.START:
                process.ask(calls.Start(), self._on_hook_reply)
            case Do.DRAIN:
                process.ask(calls.Drain(), lambda reply: self.replica.call_ended(self._loop.now))
            case Do.STOP:
                process.ask(calls.Stop(), lambda reply: None)
            case Do.TERMINATE | Do.TERMINATE_AT_ONCE:
                self._terminate(process, at_once=action is Do.TERMINATE_AT_ONCE)
            case Do.SIGNAL_DESCENDANTS:
                process.tell_keeper(link.SignalDescendants())
            case Do.KILL:
                self._kill(process)
            case Do.ABANDON:
                self._emit(workers.WorkerAbandoned(self.origin))
                process.abandon()

    def feed(self) -> None:
        if self.process:
            self.feeder.feed(self.process)
            if not self.replica.calls:
                self._timer.set(self.replica.next_deadline())

    def send_signal(self, number: int) -> bool:
        """Returns whether it has a top process to take it."""
        process, worker = self.process, self._worker
        if worker.runs_program_each_cycle:
            is_up = self.job is not None
        else:
            is_up = bool(process and process.program_pid) or self.replica.phase is Phase.RUNNING
        if not (process and process.pid and is_up):
            return False
        process.tell_keeper(link.SignalTop(number, worker.runs_program))
        return True

    def _launch(self) -> None:
        self._was_running = self._killed = self._moving_to_a_template = False
        self.feeder.exiting = False
        self.report.launched()
        replica = self.replica
        self.process = self._supervisor.factory.launch(
            self._worker, replica.index, replica.policy, self, self._place
        )
        self.incarnation = self.process.incarnation
        self._supervisor.by_incarnation[self.incarnation] = self

    def _place(self, process: WorkerProcess) -> None:
        if self.replica.phase is not Phase.IMPORTING:  # it is being called off
            return
        templates = self._supervisor.factory.templates
        template = templates.to_fork(self._worker)
        if template and template.building:
            self.replica.await_template(self._loop.now, waiting=True)
            templates.wait(self.name, self, partial(self._on_template, process))
        else:
            process.fork(template.server if template else None, self._threads().limit)

    def _on_template(self, process: WorkerProcess, failure: Cause | None) -> None:
        if process is not self.process:
            return
        if failure:
            self.replica.template_failed(self._loop.now, failure)
        else:
            self.replica.await_template(self._loop.now, waiting=False)
            self._place(process)

    def _report_start(self, cause: Cause | None) -> None:
        self._was_running = True
        if self.history.first_started is None:
            self.history.first_started = self._loop.now
        self.usage.begin(self.pid, self._loop.now)
        size, self.memory_excused = self.memory_to_watch(), 0
        if size > (self.replica.policy.max_memory or 0):
            self.memory_excused = size * 5 // 4
            self._emit(workers.WorkerTooLarge(self.origin))
        if self.process:
            self.process.catch_up()
        self.report.started(self.pid, cause)

    def _terminate(self, process: WorkerProcess, *, at_once: bool) -> None:
        cause, call = self.replica.cause, self.replica.call
        if cause and cause.wants_stacks:
            process.kill_fork_server_if_stuck()
        process.tell_keeper(link.Terminate(at_once))
        if call and self.job and call.timeout is not None and self._loop.now >= call.began + call.timeout:
            # Its own programs have had their time.
            process.tell_keeper(link.SignalDescendants(linux.since_boot() - (self._loop.now - call.began)))

    def _kill(self, process: WorkerProcess) -> None:
        self._killed = True
        grace = format_duration(self.replica.policy.stop_timeout)
        what = "it" if process.pid else "a process that it started"
        why = "the stop was cut short" if self._supervisor.hurried else f"{what} did not stop within {grace}"
        process.dump_stacks(
            partial(self.report.killed, why, self.replica.call.label if self.replica.call else None)
        )
        process.tell_keeper(link.KillAll())

    # Replies

    def _on_described(self, reply: calls.Description | calls.Failed) -> None:
        if isinstance(reply, calls.Description) and self.replica.phase is Phase.IMPORTING and self.process:
            templates = self._supervisor.factory.templates
            if reply.prepares and not self.process.from_template and templates.found_prepare(self._worker):
                self._moving_to_a_template = True
                self.process.tell_keeper(link.KillAll())
                return
            try:
                self._supervisor.described(self.replica.group, reply)
                self.description, self.steps = reply, {step.name: step for step in reply.steps}
                self.actions = {action.name: action.manner for action in reply.actions}
                if reply.needs_job_lane:
                    self.feeder.open_lane(self.process)
            except (ConfigError, OSError) as error:
                reply = calls.Failed(str(error))
            self.process.set_limits(self.replica.policy.stop_timeout, self.replica.policy.memory_limit)
        self._on_hook_reply(reply)

    def _on_hook_reply(self, reply: Message) -> None:
        if isinstance(reply, calls.Failed):
            self.replica.hook_failed(self._loop.now, reply.error, reply.traceback)
        else:
            self.replica.hook_done(self._loop.now)

    def _on_checked(self, aside: bool, reply: calls.Checked | calls.Failed) -> None:
        if isinstance(reply, calls.Failed):
            reply = calls.Checked(False, f"the check raised {reply.error}", traceback=reply.traceback)
        if reply.healthy is not None:
            self.history.check_traceback = reply.traceback
        if reply.stats is not None:
            self.history.own_stats = reply.stats
        self.replica.event_in_progress(self._loop.now, reply.longest_event)
        self.replica.check_answered(
            self._loop.now, reply.healthy, reply.detail, aside=aside, deadlocked=reply.deadlocked
        )

    def memory_to_watch(self) -> int:
        if not (self.replica.group.policy.max_memory and self.process):
            return 0
        return self.usage.own_memory(
            self.pid, 0 if self.process.program_pid else self.process.preloaded_bytes
        )

    # The process's events

    def on_output(self, level: int, text: str, details: Details | None) -> None:
        self._supervisor.journal.output(self.origin, level, text, details, self.incarnation)

    def on_listening(self) -> None:
        if self.replica.phase is Phase.IMPORTING and self.process:
            request = self._worker.describe_request(self.replica.index)
            self.process.ask(request._replace(watched=self._supervisor.config.watch), self._on_described)

    def on_signalled(self) -> None:
        self.replica.signalled(self._loop.now)

    def on_exit(self, how: str, status: int | None, stacks: str) -> None:
        self.feeder.close_lane()
        if self._moving_to_a_template or not self.process:
            return
        replica, call = self.replica, self.replica.call
        jobs = [one for one in replica.slots.running if isinstance(one, Job)]
        stopping = replica.phase is Phase.STOPPING
        self.report.exited(status, self.incarnation)
        if (
            stopping
            and status
            and call
            and call.label != "import"
            and not (self._killed or self.feeder.exiting)
        ):
            self._emit(workers.WorkerStopFailed(self.origin, how, call.label, stacks))
        reason, of_a_program = self.process.exit_reason, self.process.program_pid is not None
        replica.exited(self._loop.now, how, stacks, reason, status, of_a_program=of_a_program)
        for job in jobs:
            job.lost(self.feeder.loss(how, stacks, stopping))

    def on_gone(self) -> None:
        self._supervisor.carry_out_effects()  # those still waiting are about this process, not the next
        self.process = None
        del self._supervisor.by_incarnation[self.incarnation]
        if self._moving_to_a_template:
            if self.replica.phase is Phase.IMPORTING:
                self._launch()
                return
            self.replica.exited(self._loop.now, "was killed")
        if self._was_running and (self.replica.asleep or not self.replica.wanted) and not self.replica.ending:
            self._emit(workers.WorkerStopped(self.origin))
        self.replica.gone(self._loop.now)

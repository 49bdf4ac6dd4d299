"""What a replica's processes go through, one after another.

A process goes IMPORTING, IMPORTED, INITIALIZING, STARTING, RUNNING, and from any of those to STOPPING. Once
nothing of it is left, the replica is DOWN, waits in BACKOFF, or launches the next at once.
"""

from __future__ import annotations

from mop.core import endings, limits
from mop.core.backoff import Backoff
from mop.core.calls import CYCLE, Call, Kind, Losses
from mop.core.effects import Cause, Do, Effect, Reason
from mop.core.group import Group, Surroundings
from mop.core.health import Health
from mop.core.slots import Slots
from mop.core.standing import RUNNING, Standing
from mop.core.standing import Phase as Phase
from worker_runtime.units import SHARE_BEFORE_DESCENDANTS, format_duration

WAIT_AFTER_KILL = 5.0
# A SIGTERM for every process may reach a worker just before the parent, and must not pass for a restart.
WAIT_AFTER_SIGNAL = 0.25


_START_HOOKS = {Phase.IMPORTING: "import", Phase.INITIALIZING: "initialize", Phase.STARTING: "start"}


class Replica(Standing):
    def __init__(self, group: Group, index: int, surroundings: Surroundings) -> None:
        super().__init__(group, index, surroundings)
        self._start_seconds = 0.0
        self.next_cycle: float | None = None
        self._again = False
        self._deadline: float | None = None
        self.feed_pending, self._feed = False, Effect(Do.FEED, self)
        self._new_process()

    def _new_process(self) -> None:
        self.slots, self.health = Slots(), Health()
        self.calls = self.slots.calls
        self.event: Call | None = None
        self._cycles = 0
        self._kill_at: float | None = None
        """Set once the clocks of a stop have started."""
        self._leaving: tuple[Cause, Call] | None = None
        """Why it is to be replaced, and over which call, once the calls that overlap have ended."""
        self._verdict: Cause | None = None
        """On a job whose last cycle has just ended."""
        self._drained = False
        self._alive = self._killed = self._signalled = self._check_due = self._asked_aside = False

    # What others may ask

    @property
    def free(self) -> bool:
        return not self.calls and self.phase is RUNNING and not self._signalled

    @property
    def call(self) -> Call | None:
        """The one that is running, or the oldest of those that overlap."""
        return self.calls[0] if self.calls else None

    def has_room(self, now: float) -> bool:
        """For a call behind or beside those in flight."""
        if not self.slots.has_room(now) or self._signalled or self._leaving:
            return False
        if self._check_due and not self.slots.overlapping:
            return False
        most = None if self.group.policy.has_do_work else self.group.policy.max_cycles
        return self.phase is RUNNING and (most is None or self._cycles + len(self.calls) < most)

    @property
    def may_cycle(self) -> bool:
        return (self.group.policy.scheduled or self._again) and not self._around.draining

    def cycle_due(self, now: float) -> bool:
        return self.next_cycle is not None and self.next_cycle <= now and self.may_cycle

    def next_deadline(self) -> float | None:
        if self.free and self.may_cycle:
            return self.next_cycle
        return self._deadline

    # Orders

    def launch(self, now: float) -> None:
        self._on_request |= not self.wanted
        self._forget_ending()
        self.wanted, self.asleep = True, False
        if self.phase in (Phase.DOWN, Phase.BACKOFF):
            self._alive, self._start_seconds = True, 0.0
            self._do(Do.LAUNCH)
            self._begin_hook(Phase.IMPORTING, now)

    def admit(self, now: float) -> None:
        if self.phase is Phase.IMPORTED and self.group.admitted and self._may_start:
            self._do(Do.INITIALIZE)
            self._begin_hook(Phase.INITIALIZING, now)

    def stop(self, now: float) -> None:
        self._around.changed |= self.wanted or bool(self.ending)
        if self.wanted and self.policy.is_job and self.group.admitted and not self._around.draining:
            self._fail_the_start()  # or later priorities would go on without it
        self.wanted = self.asleep = self.slept = False
        self.cause = self.ending = None
        if self.phase is Phase.BACKOFF:
            self._enter(Phase.DOWN)
        self._begin_stop(now)

    def sleep(self, now: float) -> None:
        """It must be `free`. `launch` wakes it."""
        self.asleep = self.slept = True
        self._begin_stop(now)

    def replace(self, now: float, cause: Cause) -> None:
        """A planned restart."""
        self._forget_ending()
        self.cause, self._delay, self._around.changed = cause, 0.0, True
        self.wanted, self.asleep = True, False
        self._on_request = cause.reason is Reason.REQUESTED
        if self._on_request:  # it may bring other code
            self.losses, self.requested_at, self.failure_since_request = Losses(), now, ""
        self._do(Do.REPORT_RESTART, cause)
        self.launch(now) if self.phase in (Phase.DOWN, Phase.BACKOFF) else self._begin_stop(now)

    def kill(self, now: float) -> None:
        self.wanted = self.asleep = self.slept = False
        self.cause = None
        if self.phase in (Phase.DOWN, Phase.BACKOFF):
            self._enter(Phase.DOWN)
        elif not self._killed:
            self._kill(now)

    def send(self, now: float, call: Call) -> None:
        """It must be `free`, or have room."""
        if call.kind is CYCLE:
            self.next_cycle = None
        self.slots.add(call, now)
        if call.timeout is not None and (len(self.calls) == 1 or call.overlap):
            due, earlier = call.overdue_at, self._deadline if len(self.calls) > 1 else None
            if due is not None and (earlier is None or due < earlier):
                self._arm(due)

    # Events

    def hook_done(self, now: float) -> None:
        """The import, `initialize` or `start` has returned."""
        self._start_seconds += now - self.slots.end_first(now).began
        if self.phase is Phase.IMPORTING:
            self._enter(Phase.IMPORTED)
            self.admit(now)
        elif self.phase is Phase.INITIALIZING and self._may_start:
            self._do(Do.START)
            self._begin_hook(Phase.STARTING, now)
        elif self.phase is Phase.INITIALIZING:
            self._enter(Phase.IMPORTED)  # waits for its turn to stop
        elif self.phase is Phase.STARTING:
            self._started(now)
        else:
            self._continue(now)

    def await_template(self, now: float, *, waiting: bool) -> None:
        """A template keeps its own time, so the limit on the import begins once the wait is over."""
        if self.phase is Phase.IMPORTING:
            self.calls[0].began = now
            self._arm(None if waiting else now + self.policy.start_timeout)

    def template_failed(self, now: float, cause: Cause) -> None:
        if self.phase is Phase.IMPORTING:
            self._end_process(now, cause)

    def hook_failed(self, now: float, error: str, traceback: str) -> None:
        hook = self.slots.end_first(now)
        if self.phase in _START_HOOKS:
            self._end_process(now, Cause(Reason.EXITED, f"{hook.label} failed: {error}", traceback))
        else:
            self._continue(now)

    def cycle_ended(self, now: float, again: bool, error: str | None = None, status: int = 0) -> None:
        """Comes just before `call_ended`."""
        self._again = again
        if self.group.policy.once and not again:
            self._verdict = Cause(Reason.EXITED, error or "its cycle has returned", status=status)
        self.losses.cycle_ended()
        if again or self.policy.cron is None:
            self.next_cycle = now if again else now + self.policy.interval

    def call_ended(self, now: float, memory: int = 0, seconds: float | None = None) -> None:
        call, calls, policy = self.slots.end_first(now, seconds), self.calls, self.group.policy
        self._cycles += call.kind is CYCLE or not policy.has_do_work
        if self.phase is RUNNING and not self._signalled:
            if self._verdict:
                self._end_process(now, self._verdict, call)
                return
            self._deadline = None
            if calls and (timeout := calls[0].timeout) is not None:
                self._arm(now + timeout)
            self._check_due = self.health.call_ended(now)
            if (memory or policy.max_cycles) and self._recycle(now, memory):
                return
        self._after_a_call(now)

    def overlapping_call_ended(self, now: float, call: Call, memory: int, exited: Cause | None) -> None:
        """The deadline is left as it is. Should it come too early, the next is looked for then."""
        self.slots.end_overlapping(call)
        self._cycles += not self.policy.has_do_work
        if self.phase is RUNNING and (exited or not self._signalled):
            self._check_due = self.health.call_ended(now)
            if cause := exited or self._wear(memory):
                self._leave_once_drained(cause, call)
            if not self.calls:
                self._arm(None)
            if self._leave_if_drained(now):
                return
        self._after_a_call(now)

    def recalled(self, now: float, count: int) -> list[Call]:
        """So many, the latest, will never begin in this process."""
        calls = self.slots.withdraw(count)
        if self.phase is Phase.STOPPING and self.calls:
            self._review_declared_time(now)
        return calls

    def ask_for_work(self) -> None:
        """Once, however often this is called before the next `FEED` is carried out."""
        if not self.feed_pending:
            self.feed_pending = True
            self._around.emit(self._feed)

    def call_exited(self, now: float, cause: Cause) -> None:
        """In place of `call_ended`, for a call that has raised SystemExit."""
        call = self.slots.end_first(now)
        if self.phase is RUNNING:
            self._end_process(now, cause, call)
        else:
            self._continue(now)

    def check_answered(
        self, now: float, healthy: bool | None, detail: str, *, aside: bool, deadlocked: bool = False
    ) -> None:
        if aside:
            self._asked_aside = False
            if healthy is None and (self.call is None or self.call.is_check):
                return  # the call has ended, so the main thread has been asked
        else:
            self.slots.end_first(now)
        if self.phase is RUNNING:
            self._check_due = False
            self.health.answer(True if self.policy.built_in else healthy, detail)
            if self._weigh_health(now, Reason.DEADLOCK if deadlocked else Reason.UNHEALTHY):
                return
        if not aside:
            self._continue(now)

    def count_cycles(self, now: float, count: int) -> None:
        """Cycles that ran on the worker's own threads."""
        self._cycles += count
        if self.free:
            self._recycle(now, 0)

    def event_in_progress(self, now: float, age: float) -> None:
        """The age of the oldest call on an EventWorker's threads, which the parent does not see begin."""
        began, limit = now - age, self.policy.work_timeout
        if not age or not self.event or abs(self.event.began - began) > self._around.health.interval / 2:
            self.event = Call("process_event", began=began) if age else None
        if self.phase is RUNNING and limit and age > limit:
            self._end_process(
                now, Cause(Reason.TIMEOUT, f"process_event ran for longer than {format_duration(limit)}")
            )

    def health_round(self, now: float, *, computing: bool, memory: int = 0) -> None:
        if self.phase is not RUNNING or not self.policy.enabled or self._signalled:
            return
        if self.health.silent_since is not None:
            timed = self.call is not None and self.call.timeout is not None
            busy_timeout = self.policy.busy_timeout
            self.health.judge_silence(now, computing=computing, timed_call=timed, busy_timeout=busy_timeout)
            if self._weigh_health(now, Reason.UNRESPONSIVE):
                return
        if self.call is None and self._recycle(now, memory):
            return
        self.health.ask(now)
        self._check_due = True
        if self.call is None:
            self._continue(now)
        elif self.slots.overlapping or now - self.call.began >= self._around.health.interval / 2:
            self.half_round()

    def half_round(self) -> None:
        """A check has waited long enough for the call in progress: ask the side thread."""
        outlasting = self.call is not None and not self.call.is_check
        if self.phase is RUNNING and self._check_due and outlasting and not self._asked_aside:
            self._asked_aside = True
            self._do(Do.CHECK_ASIDE)

    def signalled(self, now: float) -> None:
        """Someone else sent SIGTERM, so the process says `stopping` and is of no further use."""
        if self.phase not in (Phase.DOWN, Phase.BACKOFF, Phase.STOPPING) and not self._signalled:
            self._signalled = True
            if self.phase is RUNNING:
                self._arm(now + WAIT_AFTER_SIGNAL)
                self._recall()

    def exited(
        self,
        now: float,
        how: str,
        stacks: str = "",
        reason: Reason = Reason.EXITED,
        status: int | None = None,
        *,
        of_a_program: bool = False,
    ) -> None:
        """The worker's own process has ended; its descendants may live on."""
        call, self._alive = self.call, False
        self.slots.withdraw(len(self.calls))
        if call and not (of_a_program and call.is_check):  # its checks run in another process
            how = f"{how} during {call.title}"
        cause = Cause(reason, how, stacks, status=status)
        if self.phase is not Phase.STOPPING:
            self._end_process(now, cause, call)
        elif self.ending and not self.ending.status and status != 0:  # what it had buffered may be lost
            self._fail_for_good(endings.failure(cause))
            self._do(Do.REPORT_FAILURE, cause)
            self._begin_stop(now)
        else:
            self._start_clocks(now)

    def gone(self, now: float) -> None:
        """Nothing of the process is left. Comes after `exited`."""
        self._new_process()
        if self.ending and not self.ending.status:
            self._do(Do.REPORT_COMPLETION)
        if not self.wanted or self.asleep or not self._may_start:
            self._enter(Phase.DOWN)
        elif self._delay:
            self._enter(Phase.BACKOFF, now + self._delay)
        else:
            self._enter(Phase.DOWN)
            self.launch(now)
        self._delay = 0.0

    def on_time(self, now: float) -> None:
        if self.free and self.cycle_due(now):
            self.ask_for_work()
        elif self._deadline is None or now < self._deadline:
            self._do(Do.ARM)
        else:
            self._deadline = None
            self._deadline_passed(now)

    # Decisions

    def _deadline_passed(self, now: float) -> None:
        if self.phase is Phase.STOPPING:
            if self._kill_at is None:
                self._start_clocks(now)
            elif not self._killed and now < self._kill_at:
                self._do(Do.SIGNAL_DESCENDANTS)
                self._arm(self._kill_at)
            elif not self._killed:
                self._kill(now)
            elif self._around.draining:
                self._do(Do.ABANDON)
            else:
                self._arm(now + WAIT_AFTER_KILL)  # a replacement must never run beside it
        elif self.phase is Phase.BACKOFF:
            self._enter(Phase.DOWN) if self._around.draining else self.launch(now)
        elif self._signalled and self.phase is RUNNING:
            if not self._around.draining:
                self.replace(now, Cause(Reason.REQUESTED, "another process sent it a stop signal"))
        elif self.slots.overlapping:
            self._find_overdue(now)
        elif self.call and self.call.timeout is not None:
            self._end_process(now, limits.overrun(self.call))

    def _find_overdue(self, now: float) -> None:
        if overdue := self.slots.mark_overdue(now):
            self._leave_once_drained(limits.overrun(overdue[0]), overdue[0])
        if not self._leave_if_drained(now):
            self._arm(self.slots.next_overdue_at)

    def _leave_once_drained(self, cause: Cause, call: Call) -> None:
        """The first cause stands, unless it is planned and this one is a failure."""
        if not self._leaving or (self._leaving[0].planned and not cause.planned):
            self._leaving = cause, call

    def _leave_if_drained(self, now: float) -> bool:
        if not (self._leaving and all(call.overdue for call in self.calls)):
            return False
        cause, call = self._leaving
        self.replace(now, cause) if cause.planned else self._end_process(now, cause, call)
        return True

    def _after_a_call(self, now: float) -> None:
        if not self.calls:
            self._continue(now)
        elif self.phase is not RUNNING:
            self._review_declared_time(now)
        elif not self.feed_pending and self.slots.running_low:
            self.ask_for_work()

    def _begin_hook(self, phase: Phase, now: float) -> None:
        self.slots.add(Call(_START_HOOKS[phase], self.policy.start_timeout), now)
        self._enter(phase, now + self.policy.start_timeout)

    def _started(self, now: float) -> None:
        cause, self.cause, self.ever_started = self.cause, None, True
        if cause and cause.reason is Reason.REQUESTED:
            self._backoff = Backoff(self._around.random)  # earlier failures may have been of other code
        self._on_request = False
        self._enter(RUNNING, now + WAIT_AFTER_SIGNAL if self._signalled else None)
        self._backoff.healthy(now)
        self.group.start_seconds, slept, self.slept = self._start_seconds, self.slept, False
        if not (cause.keeps_schedule if cause else slept):  # or max_cycles = 1 would run cycles back to back
            self.next_cycle, self._again = None if self.policy.cron else now, False
        self._do(Do.REPORT_START, cause)
        self._continue(now)

    def _continue(self, now: float) -> None:
        """No call is in flight any more."""
        if self.free:
            self._check(now) if self._check_due else self.ask_for_work()
        elif self.phase is Phase.STOPPING and self._alive and not self._killed:
            if self._kill_at is None and self._time_for_events and not self._drained:
                self.slots.add(Call("process_event"), now)
                self._drained = True
                self._do(Do.DRAIN)
                return
            self._start_clocks(now)
            self.slots.add(Call("stop"), now)
            self._do(Do.STOP)

    def _check(self, now: float) -> None:
        self._check_due = False
        self.slots.add(Call("a health check", kind=Kind.CHECK), now)
        self._do(Do.CHECK)

    def _weigh_health(self, now: float, reason: Reason) -> bool:
        """Returns whether that was one failure too many."""
        failures = self.health.failures
        self._backoff.unhealthy(now) if failures else self._backoff.healthy(now)
        if failures < self._around.health.threshold or self._around.draining:
            return False
        what = "missed heartbeats" if reason is Reason.UNRESPONSIVE else "failed health checks"
        self._end_process(now, Cause(reason, f"{failures} {what} in a row: {self.health.detail}"))
        return True

    def _recycle(self, now: float, memory: int) -> bool:
        if cause := self._wear(memory):
            self.replace(now, cause)
        return cause is not None

    def _wear(self, memory: int) -> Cause | None:
        return None if self._around.draining else limits.wear(self.group.policy, self._cycles, memory)

    def _end_process(self, now: float, cause: Cause, call: Call | None = None) -> None:
        """It has ended or has to, and not by plan: its work is done, or it has failed."""
        call, cause = call or self.call, cause._replace(during_start=self.phase is not RUNNING)
        if (ending := endings.after(cause, call, self.policy, awaited=self.awaited)) is None:
            report = self._count_failure(now, cause, call)
            self._do(report, self.cause)
        elif ending.status:
            self._fail_for_good(ending)
            self._do(Do.REPORT_FAILURE, cause)
        else:
            self._stay_down(ending)
        self._begin_stop(now)

    def _begin_stop(self, now: float) -> None:
        if self.phase in (Phase.DOWN, Phase.BACKOFF):
            return
        first, nothing_to_tidy = self.phase is not Phase.STOPPING, self.phase is Phase.IMPORTING
        if first:
            self._enter(Phase.STOPPING, self._end_of_declared_time(now))
        if self._deadline is None or not (self.cause and self.cause.planned):
            self._start_clocks(now)
        is_done = self.ending and not self.calls  # a handler of its own could take a signal for a failure
        if first and self._alive and not is_done:
            self._recall()
            self._do(Do.TERMINATE_AT_ONCE if nothing_to_tidy else Do.TERMINATE)
            self._alive = not nothing_to_tidy
        if first and self.call is None:
            self._continue(now)

    @property
    def _time_for_events(self) -> float | None:
        return self.policy.work_timeout if self.policy.pulls_events else None

    def _end_of_declared_time(self, now: float) -> float | None:
        """A planned replacement lets the work in hand use the timeout that it declares."""
        ends = [call.began + call.timeout for call in self.calls if call.declared and call.timeout]
        if self._time_for_events and self.phase is RUNNING:
            ends.append(now + self._time_for_events)
        return max(ends, default=None)

    def _review_declared_time(self, now: float) -> None:
        """Which call was running when the stop began is known only now."""
        if self._kill_at is None and not self._time_for_events:
            end = self._end_of_declared_time(now)
            self._start_clocks(now) if end is None else self._arm(end)

    def _recall(self) -> None:
        if len(self.calls) > 1:
            self._do(Do.RECALL)

    def _start_clocks(self, now: float) -> None:
        if self._kill_at is None:
            self._kill_at = now + self.policy.stop_timeout
            self._arm(now + self.policy.stop_timeout * SHARE_BEFORE_DESCENDANTS)

    def _kill(self, now: float) -> None:
        self._killed, self._kill_at = True, now
        self._around.killed |= self._around.draining
        self._do(Do.KILL)
        self._enter(Phase.STOPPING, now + WAIT_AFTER_KILL)

    def _enter(self, phase: Phase, deadline: float | None = None) -> None:
        self.phase, self._around.changed = phase, True
        self._arm(deadline)

    def _arm(self, deadline: float | None) -> None:
        self._deadline = deadline
        if deadline is not None:
            self._do(Do.ARM)

    def _do(self, action: Do, cause: Cause | None = None) -> None:
        self._around.emit(Effect(action, self, cause))

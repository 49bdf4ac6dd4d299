"""Tells why a replica restarted or failed, in the log and in its history."""

from collections.abc import Sequence
from logging import ERROR

from mop.core.effects import Cause
from mop.events import workers
from mop.events.history import RestartRecorded
from mop.events.origin import Origin
from mop.events.stream import EventStream
from mop.logs.journal import Journal
from mop.processes.process import WorkerProcess
from mop.replicas.history import History, Restart

LINES_PER_RESTART, _LONGEST_LINE, _LONGEST_QUOTE = 20, 1000, 200


def with_last_line(error: str, lines: Sequence[str]) -> str:
    """A program's status alone seldom tells why it failed."""
    said = next(filter(None, map(str.strip, reversed(lines))), "")
    return f"{error}: {said[:_LONGEST_QUOTE]}" if said else error


class Reporter:
    def __init__(self, events: EventStream, journal: Journal, origin: Origin, history: History) -> None:
        self._events, self._journal, self._origin, self._history = events, journal, origin, history
        self._open_restart: Restart | None = None
        self._exit: tuple[int | None, list[str]] | None = None
        self._pid: int | None = None
        self._run_began_at = 0

    @property
    def stack_of_this_process(self) -> str:
        return (self._open_restart and self._open_restart.stack) or ""

    def launched(self) -> None:
        self._open_restart = self._exit = self._pid = None

    def exited(self, status: int | None, incarnation: int) -> None:
        self._exit = status, self.last_lines(incarnation)
        self._complete()
        if self._open_restart:
            self._events.emit(RestartRecorded(self._origin, self._open_restart.record(), is_update=True))

    def started(self, pid: int | None, cause: Cause | None) -> None:
        self._pid = pid
        self._events.emit((workers.WorkerRestarted if cause else workers.WorkerStarted)(self._origin, pid))

    def failure(self, process: WorkerProcess | None, cause: Cause, *, restarting: bool) -> None:
        """Waits for the stacks where the reason calls for them, so that no one sees a record without."""
        restart = Restart(
            cause.reason.value,
            self._journal.timestamp(),
            self._journal.secrets.mask(cause.detail),
            self._origin.replica or 0,
            self._pid,
        )

        def publish(stack: str) -> None:
            restart.stack = self._journal.secrets.mask(stack) or None
            self._open_restart = restart
            self._complete()
            self._history.add_restart(restart, counted=restarting)
            if process:
                process.catch_up()
                if not self._exit:  # MOP may not live to see the exit
                    restart.last_lines = self.last_lines(process.incarnation)
            self._events.emit(RestartRecorded(self._origin, restart.record()))
            self._events.emit(_kind(cause, restarting)(self._origin, restart.reason, cause.detail, stack))

        if process and cause.wants_stacks and not cause.traceback:
            process.dump_stacks(publish)
        else:
            publish(cause.traceback)

    def killed(self, why: str, call: str | None, stack: str) -> None:
        told = stack == self.stack_of_this_process
        self._events.emit(workers.WorkerKilled(self._origin, why, call, "" if told else stack))

    def program_ended(self, process: WorkerProcess, error: str | None) -> tuple[str, ...]:
        """For a cycle that is a program: the last lines of this run, if it failed."""
        process.finish_line()
        after, self._run_began_at = self._run_began_at, self._journal.recent.cursor
        if error is None:
            return ()
        lines = self._journal.recent.of_process(self._origin, process.incarnation, 2 * LINES_PER_RESTART)
        masked = self._journal.secrets.mask(error)
        own_records = {it.number for it in lines if it.level >= ERROR and it.text.endswith(masked)}
        said = [it.text[:_LONGEST_LINE] for it in lines if it.number > after and it.number not in own_records]
        return tuple(said[-LINES_PER_RESTART:])

    def last_lines(self, incarnation: int, longest: int = _LONGEST_LINE) -> list[str]:
        entries = self._journal.recent.of_process(self._origin, incarnation, LINES_PER_RESTART)
        return [entry.text[:longest] for entry in entries]

    def _complete(self) -> None:
        if self._open_restart and self._exit:
            self._open_restart.exit_status, self._open_restart.last_lines = self._exit


def _kind(cause: Cause, restarting: bool) -> type[workers.ProcessEnding]:
    if not restarting:
        return workers.WorkerStartFailed if cause.during_start else workers.WorkerLost
    if cause.planned:
        return workers.WorkerReplacing
    return workers.WorkerRestartFailed if cause.during_start else workers.WorkerAutoRestart

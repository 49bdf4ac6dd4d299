"""Puts the parent together, runs it, and takes it apart."""

import contextlib
import gc
import os
import signal
import threading
import time
import traceback
from functools import partial

from mop.config.application import Config
from mop.config.file import absolute
from mop.core import order
from mop.core.application import State
from mop.events import application as happened
from mop.events.problems import AlertsDropped
from mop.events.routes import ResultsNotStored
from mop.events.storage import StateDirCreated
from mop.events.stream import EventStream
from mop.history.recorder import Recorder
from mop.logs.journal import Journal
from mop.logs.sink import StreamSink
from mop.loop.loop import Loop
from mop.parent import daemon_signals
from mop.parent.assembly import Services, open_services
from mop.parent.log_files import ConfiguredLogFiles
from mop.parent.systemd import Notifier
from mop.problems.desk import Desk
from mop.processes import leftovers
from mop.processes.factory import ProcessFactory
from mop.processes.interpreter import Interpreter
from mop.processes.launcher import descriptor_shortage
from mop.processes.release import open_state_folder
from mop.replicas.supervisor import Supervisor
from mop.state.folder import FolderInUse, StateError
from worker_runtime.units import format_duration

_SECOND_SIGNAL_AFTER = 1.0
_PATIENCE_AT_THE_END = 3.0
_PATIENCE_AFTER_A_BUG = 5.0
_ENTERED = {
    State.STARTING: happened.ApplicationStarting,
    State.RUNNING: happened.ApplicationRunning,
    State.DRAINING: happened.ApplicationDraining,
    State.SHUTDOWN: happened.ApplicationShutdown,
    State.ERROR: happened.ApplicationError,
}


def open_journal(config: Config, events: EventStream, descriptor: int = 1) -> Journal:
    journal = Journal(events, StreamSink(descriptor), config.log_level, config.log_format, config.timezone)
    journal.secrets.learn(config.private_values())
    return journal


def run(config: Config, early: Interpreter | None = None) -> int:
    """Supervise until the end, and return the exit status."""
    events = EventStream()
    journal = open_journal(config, events)
    log_files = ConfiguredLogFiles(events, journal)
    try:
        return Parent(config, events, journal, log_files, early).run()
    except StateError as error:
        events.emit(happened.ApplicationError(State.ERROR, str(error)))
        if config.alerts.destinations and not isinstance(error, FolderInUse):  # then the first MOP runs on
            from mop.alerts.direct import send

            for destination, why in send(
                config, journal, "exit", f"MOP exits with status 1: {error}"
            ).items():
                events.emit(AlertsDropped(destination, 1, why))
        return 1
    finally:
        journal.report_drops()
        log_files.finish()
        journal.sink.flush()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY))
    except OSError:
        return False
    return True


class Parent:
    def __init__(
        self,
        config: Config,
        events: EventStream,
        journal: Journal,
        log_files: ConfiguredLogFiles,
        early: Interpreter | None,
    ) -> None:
        self._config, self._events = config, events
        self._under_terminal = (
            _has_terminal() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
        )  # not nohup
        self._loop = Loop(self._report_bug)
        self._loop.on_signals(
            {
                **{number: partial(self._on_stop_signal, number) for number in daemon_signals.STOPPING},
                **{number: partial(self._on_other_signal, number) for number in daemon_signals.MEANINGLESS},
                signal.SIGHUP: self._on_hangup,
                signal.SIGCHLD: lambda: self._factory.children.reap(),
            }
        )
        self._began = time.monotonic()
        self._first_signal: float | None = None
        self._had_a_bug = self._wedged = False
        self._wedge_timer = self._loop.timer(partial(setattr, self, "_wedged", True))
        if given := os.environ.get("MOP_STATE_DIR"):
            os.environ["MOP_STATE_DIR"] = absolute(given)  # the working directory may be deleted
        log_files.follow(self._loop, config)
        self._folder = open_state_folder(config, events)
        self._factory = ProcessFactory(self._loop, config, self._folder, events, journal, early)
        self._supervisor = Supervisor(self._loop, config, events, journal, self._factory, self._announce)
        self._supervisor.on_reconfigured.append(lambda: log_files.follow(self._loop, self._supervisor.config))
        self._application = self._supervisor.application
        self._systemd = Notifier(self._loop)
        self._shutdown_timer = self._loop.timer(lambda: self._kill_all("shutdown_timeout has passed"))
        self._opened = Services(reload=lambda: None, all_stored=lambda: True)
        self._give_up_at: float | None = None
        self._services = contextlib.ExitStack()
        self._desk = Desk(self._supervisor, self._folder.short_path)
        self._history = Recorder(self._supervisor, self._folder, self._desk)

    def run(self) -> int:
        status = 1
        try:
            status = self._supervise()
        finally:
            self._history.close(status)
        return status

    def _supervise(self) -> int:
        if self._folder.created:
            self._events.emit(StateDirCreated(self._folder.path))
        if self._folder.take_over_from_keepers(wait=False) and not self._leftovers():
            self._start()
        else:
            self._events.emit(happened.Waiting())
            threading.Thread(target=self._wait_for_keepers, daemon=True).start()
        gc.freeze()
        # What ended processes and connections leave is old, and by default waits until it has taken many MiB.
        # Python still puts a full collection off until a quarter of what it would look at is new.
        gc.set_threshold(*gc.get_threshold()[:2], 0)
        gc.enable()
        self._loop.run(self._settle)
        status = 1 if self._wedged else self._application.exit_status
        self._desk.finish(status)
        self._factory.children.finish()
        self._services.close()
        return status

    def _leftovers(self) -> list[int]:
        return [] if self._folder.created else sorted(leftovers.find(self._folder.mark))

    def _wait_for_keepers(self) -> None:
        self._folder.take_over_from_keepers(wait=True)
        if pids := self._leftovers():
            self._loop.soon_from_thread(partial(self._events.emit, happened.LeftoversFound(pids)))
            policies = (worker.policy_before_import() for worker in self._config.workers.values())
            leftovers.end(self._folder.mark, max(policy.stop_timeout for policy in policies))
        self._loop.soon_from_thread(self._start)

    def _start(self) -> None:
        if self._application.state is not State.INITIALIZING:
            return
        replicas = sum(
            worker.policy_before_import().most_replicas for worker in self._config.workers.values()
        )
        try:
            if shortage := descriptor_shortage(replicas):
                raise StateError(shortage)
            self._factory.release.follow()
            self._factory.launcher.warm_up()
            for worker in self._config.workers.values():
                if worker.listen:
                    self._factory.ports.descriptor(worker.listen)
            self._opened = open_services(
                self._supervisor, self._folder, self._history.store, self._desk, self._services
            )
        except (StateError, OSError) as error:
            self._application.fail(getattr(error, "strerror", None) or str(error))
        except Exception as error:
            self._report_bug(error)
            self._application.fail(f"an internal error: {error!r}")
        else:
            self._supervisor.start()

    def _settle(self) -> bool:
        if self._wedged:
            why = "an internal error keeps the stop from ending"
            self._events.emit(happened.ApplicationKilling(why, after_a_bug=True))
            return False
        self._supervisor.settle()
        if not self._application.finished:
            return True
        if self._give_up_at is None:
            self._give_up_at = self._loop.now + _PATIENCE_AT_THE_END
            self._loop.timer(lambda: None).set(self._give_up_at)
        stored, patient = self._opened.all_stored(), self._loop.now < self._give_up_at
        if patient and not self._supervisor.hurried and (self._factory.templates.alive or not stored):
            return True
        if not stored:
            self._events.emit(ResultsNotStored())
        return False

    def _on_hangup(self) -> None:
        if self._under_terminal and not _has_terminal():
            self._application.shut_down("its terminal has closed")
        else:
            self._opened.reload()

    def _on_other_signal(self, number: int) -> None:
        self._events.emit(happened.SignalIgnored(daemon_signals.name(number)))

    def _on_stop_signal(self, number: int) -> None:
        name = daemon_signals.name(number)
        if self._first_signal is None:
            self._first_signal = time.monotonic()
            self._application.shut_down(f"got {name}")
        elif time.monotonic() - self._first_signal >= _SECOND_SIGNAL_AFTER:
            self._kill_all(f"got a second signal, {name}")

    def _kill_all(self, why: str) -> None:
        self._events.emit(happened.ApplicationKilling(why))
        self._supervisor.kill_all()
        self._guard_the_stop()

    def _announce(self, state: State, why: str) -> None:
        if state is State.STARTING:
            why = f"{self._config.name}, pid {os.getpid()}"
        elif state is State.RUNNING:
            why = f"every worker has started, in {format_duration(time.monotonic() - self._began)}"
            self._systemd.send("READY=1")
        elif state is State.SHUTDOWN:
            why = f"everything has stopped; exit status {self._application.exit_status}"
        else:
            self._loop.soon(self._guard_the_stop)
            self._systemd.send("STOPPING=1")
            if self._config.shutdown_timeout:
                self._shutdown_timer.after(self._config.shutdown_timeout)
        self._events.emit(_ENTERED[state](state, why, self._application.exit_status))

    def _guard_the_stop(self) -> None:
        """After a bug, the core may never finish it."""
        if self._had_a_bug and (self._application.draining or self._first_signal is not None):
            policies = {name: group.policy for name, group in self._application.groups.items()}
            due = (
                self._loop.now
                + _PATIENCE_AFTER_A_BUG
                + order.longest_stop(policies) * (not self._supervisor.hurried)
            )
            self._wedge_timer.set(min(due, self._wedge_timer.due or due))

    def _report_bug(self, error: Exception) -> None:
        self._had_a_bug = True
        self._guard_the_stop()
        self._events.emit(happened.InternalError("".join(traceback.format_exception(error))))

"""Workers that stand for any program. It is the keeper that signals the program."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import threading
import time
from functools import partial
from typing import Any, BinaryIO

from worker_runtime.api.worker import Worker, context_of
from worker_runtime.errors import ProgramFailed, Refused
from worker_runtime.process import output, surroundings
from worker_runtime.system import cpu_board, keeper_notes, linux
from worker_runtime.system.environment import as_bytes
from worker_runtime.system.signals import describe_exit

PROBE_TIMEOUT = 4.0
_TRIAL_SECONDS = 1.0
_STOP_NOTICE = 0.02  # the program may get its signal before this process has noticed its own
_FIRST_PROBE_PAUSE, _LONGEST_PROBE_PAUSE = 0.01, 0.5
_KEPT_OF_A_PROBE, _LONGEST_POLL = 64 * 1024, 86400.0
_PATHS_TO_THE_STATE = ("MOP_STATE_DIR", "MOP_INSTANCE")


def _start(command: list[str], settings: dict[str, Any], **options: Any) -> subprocess.Popen[bytes]:
    env, ids, directory = {**os.environ, **settings["env"]}, settings["ids"], settings["directory"]
    if "PYTHONPATH" in settings["env"]:
        surroundings.add_pythonpath(env)
    if directory:
        env["PWD"] = directory = surroundings.resolve(directory)
    if is_another_user := ids and ids["user"] != os.geteuid():
        for name in _PATHS_TO_THE_STATE:
            env.pop(name, None)
        # To open /dev/stdout takes the pipe's own permissions. Only those who hold it have a path to it.
        os.fchmod(options.get("stdout", 1), 0o666)
    try:
        return subprocess.Popen(command, env=as_bytes(env), cwd=directory, **ids, **options)
    except OSError as error:
        if directory and error.filename == directory and not os.path.isdir(directory):
            raise Refused(f"cannot enter the directory {directory}: {error.strerror}") from None
        whose = f" as user {ids['user']}" if is_another_user else ""
        raise Refused(f"cannot run {command[0]!r}{whose}: {error.strerror}") from None


def _start_program(worker: Worker, **options: Any) -> subprocess.Popen[bytes]:
    allow_looks = partial(linux.allow_tracing_by, os.getppid())  # for `mop profile`, from the keeper
    program = _start(worker.settings["command"], worker.settings, preexec_fn=allow_looks, **options)
    here = context_of(worker)
    here.board[keeper_notes.PROGRAM] = program.pid
    if seat := here.options["seat"]:  # so that other replicas see what the program computes
        cpu_board.inherited.write(seat, cpu_board.PID, program.pid)
    return program


class Cycle(Worker):
    """The program is the cycle."""

    def do_work(self) -> None:
        command, program = self.settings["command"], _start_program(self, process_group=0)
        if (here := context_of(self)).options["awaited"]:  # a stop of the container is meant for it
            here.tell_keeper(keeper_notes.RUNS_PROGRAM)
        os.waitid(os.P_PID, program.pid, os.WEXITED | os.WNOWAIT)  # unreaped, it keeps the group's id ours
        os.killpg(program.pid, signal.SIGTERM)  # or what each run leaves behind would pile up
        if status := program.wait():
            raise ProgramFailed(
                f"{command[0]} {describe_exit(status)}{', during a stop' * self.stopping}", status
            )


class Service(Worker):
    """The program runs for as long as the worker does."""

    def start(self) -> None:
        here, self._program = context_of(self), _start_program(self)
        here.tell_keeper(keeper_notes.RUNS_PROGRAM)
        self._watcher = threading.Thread(target=self._share_its_end, daemon=True)
        self._watcher.start()
        if not self.settings["probe"]:  # then all that can be known is that it stays up
            self.wait(min(_TRIAL_SECONDS, here.options["start_timeout"] / 2))
        pause, told = _FIRST_PROBE_PAUSE, False
        while (problem := self._probe()) and not self.wait(pause):
            pause = min(pause * 1.5, _LONGEST_PROBE_PAUSE)
            if pause == _LONGEST_PROBE_PAUSE and not told:
                self.log.warning("still waiting for the program: %s", problem)
                told = True
        if problem and not told:
            self.log.warning("the program never became ready: %s", problem)

    def stop(self) -> None:
        """Its own children are signalled once this returns."""
        if hasattr(self, "_watcher"):
            self._watcher.join()

    def is_healthy(self) -> bool:
        if linux.is_stopped(self._program.pid):
            raise Refused("the program is stopped by a signal such as SIGSTOP")
        if problem := self._probe():
            raise Refused(problem)
        return True

    def _share_its_end(self) -> None:
        """End the same way, so that the parent records the program's own status."""
        status = self._program.wait()
        if self.wait(_STOP_NOTICE):
            return
        if status < 0:
            linux.die_by_signal(-status)
        output.exit_now(status)

    def _probe(self) -> str | None:
        probe = self.settings["probe"] or {}
        timeout = max(PROBE_TIMEOUT, context_of(self).options["health_interval"] * 0.8)
        try:
            if "tcp" in probe:
                _connect(probe["tcp"].strip(), timeout)
            elif "http" in probe:
                _get(probe["http"].strip(), timeout)
            elif "command" in probe:
                _run(probe["command"], self.settings, timeout)
        except (TimeoutError, subprocess.TimeoutExpired):
            return f"the probe got no answer within {timeout:g} s"
        except Exception as error:
            return f"the probe failed: {error}"
        return None


def _connect(address: str, timeout: float) -> None:
    host, _, port = address.rpartition(":")
    if int(port) > 65535:  # with a replica's number added. The resolver would wrap it around
        raise Refused(f"there is no port {port}")
    socket.create_connection((host.strip("[]"), int(port)), timeout).close()


def _get(url: str, timeout: float) -> None:
    from worker_runtime.system import direct_http

    connection, path, headers = direct_http.prepare(url, timeout)
    with contextlib.closing(connection):
        connection.request("GET", path, None, headers)
        if (status := connection.getresponse().status) >= 400:
            raise Refused(f"HTTP status {status}")


def _run(command: list[str], settings: dict[str, Any], timeout: float) -> None:
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        try:
            probe = _start(command, settings, stdout=writer, stderr=writer, process_group=0)
        finally:
            os.close(writer)
        deadline = time.monotonic() + timeout
        with probe:
            try:
                said = _last_output(pipe, deadline)
                probe.wait(deadline - time.monotonic())
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(probe.pid, signal.SIGKILL)  # with whatever it started
    if probe.returncode:
        words = said.decode(errors="replace").strip()[-200:]
        raise Refused(f"{command[0]} {describe_exit(probe.returncode)}{words and ': '}{words}")


def _last_output(pipe: BinaryIO, deadline: float) -> bytes:
    """Once the pipe has closed. `communicate` would keep all of it."""
    said, waiting = b"", select.poll()
    waiting.register(pipe, select.POLLIN)
    while (left := deadline - time.monotonic()) > 0:
        if waiting.poll(min(left, _LONGEST_POLL) * 1000):
            if not (data := pipe.read(_KEPT_OF_A_PROBE)):
                return said
            said = (said + data)[-_KEPT_OF_A_PROBE:]
    raise TimeoutError

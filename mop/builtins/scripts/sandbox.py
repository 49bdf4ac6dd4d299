"""The worker's side of the scripts' processes. Whatever they send is checked before it is believed."""

import contextlib
import os
import select
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ipc import codec, extensions
from ipc.large import SMALL
from ipc.stream import Reader, frame
from ipc.watch import Watch
from ipc.wire import pack_plain, unpack_plain
from mop.builtins.scripts import guest, zones
from mop.builtins.scripts.template import NUMBER
from worker_runtime import values
from worker_runtime.errors import Error, Invalid, Refused, RemoteError, Timeout
from worker_runtime.host import loader
from worker_runtime.system.signals import describe_exit
from worker_runtime.units import format_duration, format_size

_LARGEST_REPLY = SMALL.most + 128 * 1024
_LONGEST_TEXT = 16 * 1024
_TEMPLATE_PATIENCE, _LONGEST_POLL = 30.0, 86400.0
_BOOTSTRAP = "import sys; sys.path += {!r}; from mop.builtins.scripts.template import main; main{!r}"
_SELF_TEST = b"""
def execute(context):
    try:
        open("/dev/null").close()
    except PermissionError:
        return "confined"
    return "free"
"""


class Template:
    def __init__(self, timeout: float, max_memory: int, sandbox: bool, zone: str | None) -> None:
        self.timeout, self.max_memory = timeout, max_memory
        self._requests, theirs = socket.socketpair()
        self._requests.settimeout(_TEMPLATE_PATIENCE)
        with theirs:
            # Not the application's folder, where a module could take the place of one that scripts use.
            paths = [path for path in sys.path if path not in loader.folders] + [_packages()]
            bootstrap = _BOOTSTRAP.format(paths, (theirs.fileno(), max_memory, sandbox, zone))
            command = [sys.executable, "-IS", "-c", bootstrap]
            self._process = subprocess.Popen(command, env={}, cwd="/", pass_fds=[theirs.fileno()])
        self._prove(sandbox)

    def ask(self, number: int, *descriptors: int) -> int:
        try:
            socket.send_fds(self._requests, [NUMBER.pack(number)], descriptors)
            answer: int = NUMBER.unpack(self._requests.recv(NUMBER.size))[0]
        except (OSError, struct.error):
            self._process.kill()
            raise TemplateLost from None
        return answer

    def close(self) -> None:
        """Every script's process dies with it."""
        self._process.kill()
        self._process.wait()
        self._requests.close()

    def _prove(self, sandbox: bool) -> None:
        try:
            with contextlib.closing(ScriptProcess(self, "test", _SELF_TEST, print)) as probe:
                if probe.call(None) == "confined" or not sandbox:
                    return
        except Error:
            pass
        self.close()
        raise Refused(
            "scripts cannot run confined here: that takes Linux with seccomp, libseccomp, pyseccomp, and a "
            "max_memory that fits an interpreter. To run them unconfined, set sandbox = false under [scripts]"
        )


class TemplateLost(Error):
    """The process from which scripts are forked has died or hangs."""


def _packages() -> str:
    return os.path.dirname(os.path.dirname(codec.__file__))


class ScriptProcess:
    """One version of one script. After an error that is not the script's own exception, it has `ended`."""

    def __init__(
        self, template: Template, file: str, source: bytes, on_print: Callable[[str], object]
    ) -> None:
        self._template, self._file, self._on_print = template, file, on_print
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._pid = template.ask(0, theirs.fileno())
        self._reader, self.ended = Reader(self._socket, _LARGEST_REPLY), False
        self._zones_sent: set[str] = set()
        self._waiting = select.poll()
        self._waiting.register(self._socket, select.POLLIN)
        self._look = Watch(partial(self._waiting.poll, 0)).look
        self._socket.setblocking(False)
        try:
            self.kind = self._exchange(pack_plain((file, source)))
            if self.kind not in guest.KINDS:
                raise RemoteError(f"{file}: its process sent something that is no reply")
        except Error:
            self.close()
            raise

    def call(self, argument: object) -> Any:
        named: set[str] = set()
        extensions.note_zone = named.add
        if not codec.is_plain(data := values.encode(argument)):
            raise Invalid("a script cannot be given an array or a frame; use .tolist()")
        if new := named - self._zones_sent:
            data = pack_plain(({key: zones.read(key) for key in new}, data))
            self._zones_sent |= new
        return self._exchange(data)

    def is_usable(self) -> bool:
        """Between calls it has nothing to say, so anything to read means that it died, or misbehaves."""
        if not self.ended and self._waiting.poll(0):
            self.close()
        return not self.ended

    def close(self) -> int | None:
        if self.ended:
            return None
        self.ended = True
        self._socket.close()
        with contextlib.suppress(TemplateLost):
            return self._template.ask(self._pid)
        return None

    def _exchange(self, request: bytes) -> Any:
        try:
            outcome, value, traceback = self._check(self._converse(request))
        except TimeoutError:
            self.close()
            raise Timeout(
                f"{self._file}: it ran for longer than {format_duration(self._template.timeout)}"
            ) from None
        except (ConnectionResetError, BrokenPipeError):
            status = self.close()
            raise RemoteError(
                f"{self._file}: its process {describe_exit(status) if status else 'ended'}"
            ) from None
        except (ValueError, TypeError, ConnectionAbortedError, BlockingIOError):
            self.close()
            raise RemoteError(f"{self._file}: its process sent something that is no reply") from None
        if outcome == guest.OUT_OF_MEMORY:
            self.close()
            raise RemoteError(
                f"{self._file}: it needs more than max_memory of {format_size(self._template.max_memory)}"
            )
        if outcome == guest.FAILED:
            raise RemoteError(value[:_LONGEST_TEXT], traceback[:_LONGEST_TEXT])
        return value

    def _converse(self, request: bytes) -> list[bytes]:
        deadline, data = time.monotonic() + self._template.timeout, frame(request)
        if (sent := self._socket.send(data)) < len(data):  # it has read the last, or misbehaves
            self._socket.settimeout(self._template.timeout)
            self._socket.sendall(memoryview(data)[sent:])
            self._socket.setblocking(False)
        while (left := deadline - time.monotonic()) > 0:  # it may send a byte now and then
            is_ready = self._look() or self._waiting.poll(min(left, _LONGEST_POLL) * 1000)
            if is_ready and (replies := self._reader.read()):
                return replies
        raise TimeoutError

    def _check(self, replies: list[bytes]) -> tuple[int, Any, str]:
        match [unpack_plain(reply) for reply in replies]:
            case [
                [
                    guest.DONE | guest.FAILED | guest.OUT_OF_MEMORY as outcome,
                    bytes(data),
                    str(stack),
                    str(printed),
                ]
            ] if outcome == guest.OUT_OF_MEMORY or codec.is_plain(data):
                value = None if outcome == guest.OUT_OF_MEMORY else codec.decode(data)
                if printed:
                    self._on_print(printed[: guest.MOST_PRINTED].rstrip("\n"))
                if outcome != guest.FAILED or isinstance(value, str):
                    return outcome, value, stack
        raise ValueError

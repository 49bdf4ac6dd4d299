"""Requests to the parent, from any thread or forked process."""

import itertools
import os
import socket
import threading
import time
from typing import Any

from ipc.channels import MAX_MESSAGE_BYTES, SERVICE_SOCKET, Dialer
from ipc.wire import Message, pack_plain, unpack_plain
from worker_runtime import errors, linux

DEFAULT_TIMEOUT = 30.0


def raise_remote(name: str, arguments: list[Any]) -> None:
    raise getattr(errors, name, errors.Error)(*arguments)


class _Line:
    """One thread's socket. ZeroMQ connects later, on its own thread, so the folder stays open with it."""

    dialer: Dialer | None = None
    _folder: int | None = None

    def __init__(self, state_dir: str) -> None:
        self.pid = os.getpid()
        try:
            self._folder = linux.open_folder(state_dir)
            path = f"{linux.short_path(self._folder)}/{SERVICE_SOCKET}"
            with socket.socket(socket.AF_UNIX) as probe:  # ZeroMQ never says why it cannot connect
                probe.connect(path)
        except PermissionError:
            raise errors.Error(f"{state_dir} belongs to another user; run this as that user") from None
        except OSError:
            raise errors.NotRunning(f"MOP is not running (its state folder is {state_dir})") from None
        self.dialer = Dialer(path)

    def __del__(self) -> None:
        if self.dialer:
            self.dialer.close()
        if self._folder is not None:
            os.close(self._folder)


class Connection:
    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self._local = threading.local()
        self._ids = itertools.count()

    def request(self, request: Message, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        request_id = next(self._ids)
        data = pack_plain((request_id, None, type(request).__name__, request))
        if len(data) > MAX_MESSAGE_BYTES:
            raise errors.Error(f"the request takes {len(data):,} bytes, over the limit of 32 MiB")
        deadline = None if timeout is None else time.monotonic() + timeout
        dialer = self._send(data)
        while True:
            if (reply := dialer.receive()) is not None:
                reply_id, error, result = unpack_plain(reply)
                if reply_id != request_id:
                    continue  # to an earlier request, whose caller gave up
                if error:
                    raise_remote(error, result)
                return result
            if not dialer.connected() and not dialer.readable():
                raise errors.NotRunning("MOP ended before it answered")
            if deadline is not None and time.monotonic() >= deadline:
                raise errors.Timeout(f"MOP did not answer within {timeout:g} s")

    def close(self) -> None:
        self._local = threading.local()

    def _send(self, data: bytes) -> Dialer:
        line: _Line | None = getattr(self._local, "line", None)
        dialer = line.dialer if line and line.pid == os.getpid() else None
        if dialer and dialer.connected() and dialer.send(data):
            return dialer
        line = self._local.line = _Line(self._state_dir)
        if not line.dialer or not line.dialer.send(data):
            raise errors.NotRunning("MOP is not running")
        return line.dialer

"""A call of an action, and some items of a map: each turns a replica's reply into its caller's answer."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ipc import calls, requests, trays
from ipc.large import IN_MEMORY
from ipc.memory_file import MemoryFile
from ipc.wire import Message
from mop.core.calls import REQUEST
from mop.core.replica import Replica
from mop.replicas.jobs import Job, Loss, is_error
from mop.server.server import Caller
from worker_runtime import errors
from worker_runtime.errors import RemoteError

if TYPE_CHECKING:
    from mop.services.actions.service import Actions


class ActionCall(Job):
    __slots__ = ("_actions", "asked", "caller", "came", "large_size", "manner", "number", "server")
    counted_as = "action"
    number: int
    manner: calls.Manner
    """By the worker's latest code."""

    def __init__(self, actions: Actions, asked: requests.CallAction, caller: Caller) -> None:
        Job.__init__(self, f"the action {asked.action}", None, REQUEST)
        self.request = tuple.__new__(calls.Action, asked[1:])  # the same fields, without the worker
        self._actions, self.asked, self.caller = actions, asked, caller
        self.server: Replica | None = None
        self.came = actions.loop.now
        if type(asked.arguments) is bytes:
            self.pace_key, self.size, self.large_size = self.label, len(asked.arguments), 0
        else:
            self.large_size = len(asked.arguments)
            self.size = self.large_size if self.large_size <= IN_MEMORY.inline else 0

    @property
    def name(self) -> str:
        return f"{self.asked.worker}.{self.asked.action}"

    def give_to(self, replica: Replica, manner: calls.Manner) -> None:
        self.server, self.timeout = replica, replica.group.policy.work_timeout
        self.overlap, self.is_async = manner.concurrency, manner.is_async

    def answered(self, reply: Message) -> None:
        if type(reply) is calls.Result:
            self._succeed(reply.value)
            return
        mask = self._actions.mask
        match reply:
            case calls.Declined(kind, arguments):
                self._fail(getattr(errors, kind, RemoteError)(*map(mask, arguments)))
            case calls.Failed(error, traceback):
                self._fail(RemoteError(mask(f"{self.name} raised {error}"), mask(traceback)))

    def lost(self, loss: Loss) -> None:
        self._fail(errors.CutShort(f"{self.name} was cut short, and is not retried: {loss.detail}"))

    def returned(self) -> None:
        self.server = None
        self._actions.put_back(self)

    def _succeed(self, result: Any) -> None:
        self.caller.answer(result)

    def _fail(self, error: errors.Error) -> None:
        self.caller.refuse(error)


class MapCall(ActionCall):
    """It goes as a chunk if it can, and otherwise as its first item alone."""

    def __init__(self, actions: Actions, each: requests.CallEach, caller: Caller) -> None:
        first = requests.CallAction(
            each.worker, each.action, each.items[0], each.deadline, calls.ONE_ITEM, each.trace
        )
        super().__init__(actions, first, caller)
        self._items, self._first = each.items, self.request
        self.large_size = sum([len(item) for item in each.items if type(item) is not bytes])
        self.size = sum(map(len, each.items)) - self.large_size
        self.pace_key = self.pace_key if len(each.items) == 1 else None
        self._tray: MemoryFile | None = None
        self._at_once, self._takes_chunks = 1, False

    def give_to(self, replica: Replica, manner: calls.Manner) -> None:
        super().give_to(replica, manner)
        self._at_once = replica.group.most_replicas * manner.at_once
        self._takes_chunks = not (manner.batch or manner.concurrency or replica.policy.counts_each_call)
        self.request = self._first
        if self._takes_chunks and len(self._items) > 1:
            with contextlib.suppress(OSError):
                self._tray = MemoryFile.empty()
                self.request = calls.Chunk(
                    self.asked.action, self._items, self.asked.deadline, self._tray, self.asked.trace
                )
                self.timeout = self.timeout and self.timeout + calls.LONGEST_CHUNK

    def tally(self, reply: Message) -> tuple[int, int]:
        if type(reply) is calls.Last:
            return reply.before + 1, is_error(calls.opened(reply.reply))
        if self._tray:
            self._tray.measure()
        return 1 + (len(trays.read(self._tray)) if self._tray else 0), is_error(reply)

    def answered(self, reply: Message) -> None:
        super().answered(calls.opened(reply.reply) if type(reply) is calls.Last else reply)

    def returned(self) -> None:
        self._tray = None
        super().returned()

    def _succeed(self, result: Any) -> None:
        self._answer(None, result)

    def _fail(self, error: errors.Error) -> None:
        self._answer(type(error).__name__, error.args)

    def _answer(self, error: str | None, last: Any) -> None:
        seconds = self._actions.loop.now - self.began
        self.caller.answer(
            requests.Portion(self._tray, error, last, seconds, self._at_once, self._takes_chunks)
        )

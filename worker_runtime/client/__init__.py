"""The client of a running application: what `mop.connect` returns, and a worker's `supervisor`."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from ipc import requests
from ipc.large import IN_A_CALL, Hold, Value
from ipc.wire import Message
from worker_runtime import in_progress, values
from worker_runtime.client.routes import Routes
from worker_runtime.client.scripts import Scripts
from worker_runtime.client.spaces import Bus, Space, Store
from worker_runtime.client.transport import DEFAULT_TIMEOUT, Transport
from worker_runtime.errors import Invalid
from worker_runtime.values import Duration

if TYPE_CHECKING:
    from ipc.status import Status
    from worker_runtime.client.aio_types import AsyncClient as AsyncClient
else:
    AsyncClient, Status = Any, dict[str, Any]  # so that no worker pays for importing the types

_NO_ARGUMENTS = values.encode({})


def action_request(
    worker: str,
    action: str,
    arguments: Mapping[str, Any] | None,
    timeout: float | None,
    form: str | None = None,
    hold: Hold = b"".join,
) -> requests.CallAction:
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    encoded: Value = _NO_ARGUMENTS
    if arguments:
        if type(arguments) is not dict:
            if not isinstance(arguments, Mapping):
                raise Invalid(
                    f"arguments must be a dict of parameters by name, not {type(arguments).__name__}"
                )
            arguments = dict(arguments)
        if not isinstance(encoded := values.encode_large(arguments, IN_A_CALL, hold), bytes):
            encoded.is_for_one_message = True
    if not (type(worker) is type(action) is str and len(worker) + len(action) <= values.MAX_NAME_CHARACTERS):
        _names(worker, action)
    return tuple.__new__(requests.CallAction, (worker, action, encoded, deadline, form, in_progress.trace()))


def scale_request(worker: str, replicas: object) -> requests.Scale:
    if type(replicas) is int and 0 <= replicas < 2**31:
        return requests.Scale(_worker(worker), replicas)
    if replicas != "auto":
        raise Invalid(f'replicas must be a whole number or "auto", not {replicas!r:.100}')
    return requests.Scale(_worker(worker), None)


def _worker(name: str) -> str:
    return values.name("worker's name", name)


def _names(worker: str, action: str) -> tuple[str, str]:
    return _worker(worker), values.name("action's name", action)


def _call(
    transport: Transport,
    worker: str,
    action: str,
    arguments: Mapping[str, Any] | None = None,
    timeout: Duration | None = DEFAULT_TIMEOUT,
    wanted: Any = None,
) -> Any:
    seconds = DEFAULT_TIMEOUT if timeout is DEFAULT_TIMEOUT else values.seconds("timeout", timeout)
    decode = values.decode if wanted is None else values.decoder(wanted)
    return transport.request(
        action_request(worker, action, arguments, seconds, None, transport.hold), seconds, decode
    )


class Client:
    def __init__(self, transport: Transport, replica: str | None = None) -> None:
        self._transport, self._replica = transport, replica
        self.shared = Space(transport, requests.SHARED)
        self.bus = Bus(transport)
        self.store = Store(transport, replica)
        self.routes = Routes(transport)
        self.scripts = Scripts(partial(_call, transport))  # `self.call` would make a cycle, closed late

    @cached_property
    def aio(self) -> AsyncClient:
        return cast(AsyncClient, Client(self._transport.aio, self._replica))

    def call(
        self,
        worker: str,
        action: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: Duration | None = DEFAULT_TIMEOUT,
        type: Any = None,
    ) -> Any:
        """Run an action on a free replica of `worker`, and return its result."""
        return _call(self._transport, worker, action, arguments, timeout, type)

    def map(
        self,
        worker: str,
        action: str,
        items: Iterable[Any],
        *,
        timeout: Duration | None = None,
        type: Any = None,
        return_errors: bool = False,
    ) -> Iterator[Any]:
        """Run an action on each item, across all replicas of `worker`, and yield the results in order."""
        from worker_runtime.client import mapping

        seconds, decode = values.seconds("timeout", timeout), values.decoder(type)
        one = mapping.Mapping(self._transport, _names(worker, action), items, seconds, decode, return_errors)
        return cast(Any, one.awaited_results()) if self._transport.is_async else one.results()

    def status(self) -> Status:
        """The same data as `mop status --json`."""
        return self._transport.request(requests.GetStatus())

    def restart(self, worker: str, force: bool = False) -> None:
        """Replace a worker's replicas one at a time, and return when that is done."""
        return self._change(requests.Restart(_worker(worker), bool(force)))

    def restart_all(self) -> list[str]:
        """Deploy, as `mop restart --all` does, and return what was done in words."""
        return self._transport.request(requests.Reload(restart_all=True), None)

    def signal(self, worker: str, number: int) -> list[str]:
        """Send a signal, such as `signal.SIGHUP`, to each replica's top process. Returns those replicas."""
        if not isinstance(number, int) or not 0 < number < 256:
            raise Invalid(f"give a signal's number, such as signal.SIGHUP, not {number!r:.100}")
        return self._transport.request(requests.Signal(_worker(worker), int(number)))

    def stop(self, worker: str) -> None:
        """Stop one worker, and return when its processes have ended."""
        return self._change(requests.StopWorker(_worker(worker)))

    def start(self, worker: str) -> None:
        """Start a worker that was stopped or has ended, and return when it runs."""
        return self._change(requests.StartWorker(_worker(worker)))

    def scale(self, worker: str, replicas: int | Literal["auto"]) -> None:
        """Change a worker's number of replicas. With "auto", it follows its range again."""
        return self._change(scale_request(worker, replicas))

    def trigger(self, worker: str, *, wait: bool = True) -> None:
        """Run one cycle now, or a job again. With `wait`, its failure is raised."""
        return self._change(requests.Trigger(_worker(worker), bool(wait)))

    def reload(self) -> list[str]:
        """Apply what has changed in the file, and return the changes in words."""
        return self._transport.request(requests.Reload(), None)

    def _change(self, request: Message) -> Any:
        return self._transport.request(request, None, lambda outcome: None)

    def shutdown(self) -> None:
        """Begin the ordered stop, without waiting for it."""
        return self._transport.request(requests.Shutdown(), then=lambda pid: None)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""The three key-value spaces, as users see them."""

import json
import time
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from ipc import requests
from ipc.large import DURABLE, IN_MEMORY, SMALL, Value
from ipc.wire import Message
from worker_runtime import arithmetic, values
from worker_runtime.client.transport import DEFAULT_TIMEOUT, Exchanges, Then, Transport, run_exchanges
from worker_runtime.errors import Invalid, Timeout, Unavailable
from worker_runtime.values import MISSING, Duration, decode, encode

_key = partial(values.name, "key")
_Write = requests.Put | requests.Increment | requests.CompareAndSet
_NOT_FINAL = (requests.MAKING_ROOM,), (requests.TOO_LARGE_TO_DECODE,)
_LIMITS = {requests.SHARED: IN_MEMORY, requests.STORE: DURABLE}


def _ttl(ttl: Duration | None) -> float | None:
    if ttl is None:
        return None
    if (seconds := values.seconds("ttl", ttl)) == 0:
        raise Invalid("ttl must be more than 0, or None to keep the value")
    return seconds


def _offset_key(source: str, partition: int | str) -> str:
    return json.dumps([str(source), str(partition)], ensure_ascii=False)


def _work_out(request: _Write, old: Value | None) -> tuple[requests.CompareAndSet | None, Any]:
    """The swap of exact bytes that carries out `request` on the value `old`, if any, and the result."""
    if isinstance(request, requests.Increment):
        with localcontext(Context()):  # the parent's precision, not the caller's
            new = arithmetic.add(request.key, old, request.by)
        return requests.CompareAndSet(request.space, request.key, old, new, keep_ttl=True), decode(new)
    if isinstance(request, requests.CompareAndSet) and arithmetic.equal(old, request.expected):
        return request._replace(expected=getattr(old, "stored_as", None) or old), True
    return None, False


def _by_the_store_lane(
    transport: Any, request: Message, timeout: float = DEFAULT_TIMEOUT, then: Then | None = None
) -> Any:
    if not (answer := transport.store_lane.ask(request)):
        return transport.request(request, timeout, then)
    return then(answer[0]) if then else answer[0]


class Space:
    def __init__(self, transport: Transport, name: str) -> None:
        self._request: Callable[..., Any] = transport.request
        if name in (requests.STORE, requests.OFFSETS) and hasattr(type(transport), "store_lane"):
            self._request = partial(_by_the_store_lane, transport)
        self._run, self._name = transport.run, name
        self._limit, self._hold = _LIMITS.get(name, SMALL), transport.hold

    def get(self, key: str, default: Any = None, *, type: Any = None) -> Any:
        request, read = requests.Get(self._name, _key(key)), values.decoder(type)
        return self._request(request, DEFAULT_TIMEOUT, lambda data: default if data is None else read(data))

    def put(self, key: str, value: object, ttl: Duration | None = None) -> None:
        return self._write(requests.Put(self._name, _key(key), self._encode(value), _ttl(ttl)))

    def delete(self, key: str) -> bool:
        """Returns whether the key was there."""
        return self._request(requests.Delete(self._name, _key(key)))

    def exists(self, key: str) -> bool:
        return self._request(requests.Exists(self._name, _key(key)))

    def keys(self, prefix: str = "") -> list[str]:
        """Sorted."""
        return self._run(self._list(_key(prefix)))

    def increment(self, key: str, by: float | Decimal = 1) -> Any:
        """Add atomically, counting an absent key as 0, and return the sum. A ttl is kept."""
        return self._write(requests.Increment(self._name, _key(key), encode(by)), decode)

    def compare_and_set(self, key: str, expected: object, value: object, ttl: Duration | None = None) -> bool:
        """Put `value` only if the present one equals `expected`; `mop.MISSING` matches an absent key."""
        old = None if expected is MISSING else self._encode(expected)
        return self._write(requests.CompareAndSet(self._name, _key(key), old, self._encode(value), _ttl(ttl)))

    def _encode(self, value: object) -> Value:
        return values.encode_large(value, self._limit, self._hold)

    def _list(self, prefix: str) -> Exchanges:
        found: list[str] = []
        cursor = None
        while True:
            keys, cursor = yield self._request(requests.Keys(self._name, prefix, cursor))
            found += keys
            if cursor is None:
                return [key for key, _ in groupby(sorted(found))]  # Redis may name a key twice

    def _write(self, request: _Write, then: Then | None = None) -> Any:
        if self._run is not run_exchanges:
            return self._run(self._persist(request, then, None))
        try:  # without a generator, which is seldom needed
            return self._request(request, DEFAULT_TIMEOUT, then)
        except Unavailable as error:
            if (refusal := error.args) not in _NOT_FINAL:
                raise
        return self._run(self._persist(request, then, refusal))

    def _persist(self, request: _Write, then: Then | None, refusal: tuple[str] | None) -> Exchanges:
        """What would hold up the parent is done in several requests, or here."""
        attempt, result, give_up_at = request, None, 0.0
        while True:
            if refusal == (requests.TOO_LARGE_TO_DECODE,):
                old = yield self._request(requests.Get(self._name, request.key))
                swap, result = _work_out(request, old)
                if swap is None:
                    return result
                attempt = swap
            try:
                if attempt is request:
                    return (yield self._request(request, DEFAULT_TIMEOUT, then))
                if (yield self._request(attempt)):
                    return result
                refusal = (requests.TOO_LARGE_TO_DECODE,)  # it has changed, and must be read again
            except Unavailable as error:
                if (refusal := error.args) not in _NOT_FINAL:
                    raise
            give_up_at = give_up_at or time.monotonic() + DEFAULT_TIMEOUT
            if time.monotonic() > give_up_at:
                raise Timeout(f"other writes kept {request.key!r} from being written in {self._name}")


class Bus(Space):
    def __init__(self, transport: Transport) -> None:
        super().__init__(transport, requests.BUS)

    def publish(self, topic: str, value: object = None) -> None:
        """Send an event to the methods marked `@mop.on`."""
        return self._request(requests.Publish(values.name("topic", topic), encode(value)))


class SavedState(NamedTuple):
    state: Any
    data: Any


class Store(Space):
    def __init__(self, transport: Transport, replica: str | None) -> None:
        super().__init__(transport, requests.STORE)
        self._offsets, self._replica = Space(transport, requests.OFFSETS), replica
        self._ask_for_state = transport.request

    def save_offset(self, source: str, partition: int | str, offset: object) -> None:
        return self._offsets.put(_offset_key(source, partition), offset)

    def get_offset(self, source: str, partition: int | str, default: Any = None) -> Any:
        return self._offsets.get(_offset_key(source, partition), default)

    def save_state(self, state: object, data: object = None) -> None:
        """Record where this replica has got to. `mop status` shows it."""
        return self._ask_for_state(requests.Put(requests.STATES, self._own_key(), encode((state, data))))

    def get_state(self) -> SavedState | None:
        request = requests.Get(requests.STATES, self._own_key())
        return self._ask_for_state(request, then=lambda data: data and SavedState(*decode(data)))

    def _own_key(self) -> str:
        if self._replica is None:
            raise Invalid("saved state belongs to a replica; from outside, read it in status()")
        return self._replica

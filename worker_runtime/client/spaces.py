"""The three key-value spaces, as users see them."""

import json
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from ipc import codec, requests
from worker_runtime import values
from worker_runtime.client.connection import Transport
from worker_runtime.errors import Invalid
from worker_runtime.values import MISSING, Duration, decode, encode

_key = partial(values.name, "key")


def _ttl(ttl: Duration | None) -> float | None:
    if (seconds := values.seconds("ttl", ttl)) == 0:
        raise Invalid("ttl must be more than 0, or None to keep the value")
    return seconds


def _offset_key(source: str, partition: int | str) -> str:
    return json.dumps([str(source), str(partition)], ensure_ascii=False)


class Space:
    def __init__(self, transport: Transport, name: str) -> None:
        self._request, self._name = transport.request, name

    def get(self, key: str, default: Any = None) -> Any:
        request = requests.Get(self._name, _key(key))
        return self._request(request, then=lambda data: default if data is None else decode(data))

    def put(self, key: str, value: object, ttl: Duration | None = None) -> None:
        return self._request(requests.Put(self._name, _key(key), encode(value), _ttl(ttl)))

    def delete(self, key: str) -> bool:
        """Returns whether the key was there."""
        return self._request(requests.Delete(self._name, _key(key)))

    def exists(self, key: str) -> bool:
        return self._request(requests.Exists(self._name, _key(key)))

    def keys(self, prefix: str = "") -> list[str]:
        """Sorted."""
        return self._request(requests.Keys(self._name, _key(prefix)))

    def increment(self, key: str, by: float | Decimal = 1) -> Any:
        """Add atomically, counting an absent key as 0, and return the sum. A ttl is kept."""
        return self._request(requests.Increment(self._name, _key(key), encode(by)), then=decode)

    def compare_and_set(self, key: str, expected: object, value: object, ttl: Duration | None = None) -> bool:
        """Put `value` only if the present one equals `expected`; `mop.MISSING` matches an absent key."""
        old = None if expected is MISSING else encode(expected)
        return self._request(requests.CompareAndSet(self._name, _key(key), old, encode(value), _ttl(ttl)))


class Bus(Space):
    def __init__(self, transport: Transport) -> None:
        super().__init__(transport, requests.BUS)

    def publish(self, topic: str, value: object = None) -> None:
        """Send an event to the methods marked `@mop.on`."""
        return self._request(requests.Publish(values.name("topic", topic), encode(value)))


class SavedState(NamedTuple):
    state: Any
    data: Any


codec.send_as_tuple(SavedState)


class Store(Space):
    def __init__(self, transport: Transport, replica: str | None) -> None:
        super().__init__(transport, requests.STORE)
        self._offsets, self._replica = Space(transport, requests.OFFSETS), replica

    def save_offset(self, source: str, partition: int | str, offset: object) -> None:
        return self._offsets.put(_offset_key(source, partition), offset)

    def get_offset(self, source: str, partition: int | str, default: Any = None) -> Any:
        return self._offsets.get(_offset_key(source, partition), default)

    def save_state(self, state: object, data: object = None) -> None:
        """Record where this replica has got to. `mop status` shows it."""
        return self._request(requests.Put(requests.STATES, self._own_key(), encode((state, data))))

    def get_state(self) -> SavedState | None:
        request = requests.Get(requests.STATES, self._own_key())
        return self._request(request, then=lambda data: data and SavedState(*decode(data)))

    def _own_key(self) -> str:
        if self._replica is None:
            raise Invalid("saved state belongs to a replica; from outside, read it in status()")
        return self._replica

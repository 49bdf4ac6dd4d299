"""The keys of `bus` in Redis, as a table for mop.services.kv.operations."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ipc import requests
from mop.services.bus import redis_scripts as scripts
from worker_runtime.errors import Unavailable

UNDONE = object()
_INT64_HEAD, _INT64_SIZE = b"\x01\xd3", 10


class Command(NamedTuple):
    """A request that takes one round trip. `read` makes its result of the reply, or UNDONE."""

    kind: type
    words: tuple[object, ...]
    read: Callable[[Any], object]


def _expiry(ttl: float | None) -> tuple[object, ...]:
    return ("PX", math.ceil(ttl * 1000)) if ttl else ()


class RedisTable:
    """`server` names the server that the client is connected to."""

    def __init__(self, client: Any, prefix: str, server: Callable[[], str]) -> None:
        self._client, self._prefix, self._server = client, prefix, server

    def command(self, request: requests.SpaceRequest) -> Command | None:
        kind, key = type(request), self._prefix + request.key
        match request:
            case requests.Get():
                return Command(kind, (b"GET", key), lambda value: value)
            case requests.Put():
                return Command(kind, (b"SET", key, request.value, *_expiry(request.ttl)), lambda _: None)
            case requests.Increment() if len(request.by) == _INT64_SIZE and request.by[:2] == _INT64_HEAD:
                return Command(kind, (b"EVAL", scripts.ADD, b"1", key, request.by), lambda new: new or UNDONE)
            case requests.Exists():
                return Command(kind, (b"EXISTS", key), bool)
            case requests.Delete():
                return Command(kind, (b"DEL", key), bool)
        return None

    def read(self, key: str) -> bytes | None:
        value: bytes | None = self._client.get(self._prefix + key)
        return value

    def has(self, key: str) -> bool:
        return bool(self._client.exists(self._prefix + key))

    def write(self, key: str, value: bytes, ttl: float | None) -> None:
        self._client.set(self._prefix + key, value, px=ttl and math.ceil(ttl * 1000))

    def swap(self, key: str, old: bytes | None, value: bytes, ttl: float | None, keep_ttl: bool) -> bool:
        expiry = ("KEEPTTL",) if keep_ttl else _expiry(ttl)
        return bool(self._client.eval(scripts.SWAP, 1, self._prefix + key, old or b"", value, *expiry))

    def remove(self, key: str) -> bool:
        return bool(self._client.delete(self._prefix + key))

    def page(self, prefix: str, cursor: str | None) -> requests.Page:
        began_on, _, position = (cursor or ":0").partition(":")
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", self._prefix + prefix) + "*"
        following, found = self._client.scan(position, pattern, count=requests.KEYS_PER_PAGE)
        if cursor and began_on != self._server():  # there the position means something else
            raise Unavailable("Redis changed servers during the listing")
        keys = [key.decode(errors="surrogatepass").removeprefix(self._prefix) for key in found]
        return keys, f"{self._server()}:{following}" if following else None

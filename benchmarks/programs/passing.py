"""Passes values of many shapes to another process, or gets them from it. The file `cases` says which."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from reporting import report

SECONDS, FEWEST_CALLS = 0.15, 5
NEW_YEAR = datetime(2030, 1, 1, tzinfo=UTC)


@dataclass
class Item:
    id: int
    name: str
    price: float


SHAPES: dict[str, Callable[[int], Any]] = {
    "bytes": lambda count: b"x" * count,
    "characters": lambda count: "x" * count,
    "floats": lambda count: [n / 7 for n in range(count)],
    "strings": lambda count: [f"item {n}" for n in range(count)],
    "tuples": lambda count: [(n, f"item {n}", n / 7) for n in range(count)],
    "small dicts": lambda count: [{"id": n, "name": f"item {n}", "price": n / 7} for n in range(count)],
    "nested dicts": lambda count: [{"id": n, "tags": ["a", "b"], "at": {"x": n / 7}} for n in range(count)],
    "dicts with a datetime": lambda count: [{"id": n, "at": NEW_YEAR + timedelta(n)} for n in range(count)],
    "dataclasses": lambda count: [Item(n, f"item {n}", n / 7) for n in range(count)],
    "floats in an array": lambda count: import_module("numpy").ones(count),
}


@cache
def made(shape: str, count: int) -> Any:
    return SHAPES[shape](count)


def take(value: Any) -> int:
    return len(value)


def take_items(value: list[Item]) -> int:
    return len(value)


def echo(value: Any) -> Any:
    return value


def measure(call: Callable[..., Any]) -> None:
    """`call` takes a function, its arguments by name, and the type that must come back."""
    for way, shape, count in json.loads(Path("cases").read_text()):
        value, wanted = made(shape, count), list[Item] if shape == "dataclasses" else None
        once = {
            "argument": partial(call, take_items if wanted else take, {"value": value}, None),
            "result": partial(call, made, {"shape": shape, "count": count}, wanted),
            "both": partial(call, echo, {"value": value}, wanted),
        }[way]
        first, times = once(), []
        assert first == count if way == "argument" else len(first) == count and first[-1] == value[-1]
        del first
        ends = time.perf_counter() + SECONDS
        while (began := time.perf_counter()) < ends or len(times) < FEWEST_CALLS:
            once()
            times.append(time.perf_counter() - began)
        report("rate", 1 / median(times))


if __name__ == "__main__":
    from multiprocessing import Pool

    with Pool(1) as pool:
        measure(lambda function, arguments, wanted: pool.apply(function, (), arguments))
else:
    import mop

    class Other(mop.Worker):
        @mop.action
        def take(self, value: Any) -> int:
            return take(value)

        @mop.action
        def take_items(self, value: list[Item]) -> int:
            return take_items(value)

        @mop.action
        def made(self, shape: str, count: int) -> Any:
            return made(shape, count)

        @mop.action
        def echo(self, value: Any) -> Any:
            return value

    def send() -> None:
        call = mop.current().call
        measure(lambda function, arguments, wanted: call("other", function.__name__, arguments, type=wanted))

"""Times one fan-out of empty items, from its start to its result."""

import time
from collections.abc import Callable

from reporting import report

WARM_UP_ITEMS = 300  # a wide fan-out has queues of its own


def measure(fan_out: Callable[[list[int]], list[int]], count: int) -> None:
    """A small one comes first, for which the queues are made and the workers start."""
    fan_out(list(range(WARM_UP_ITEMS)))
    items, began = list(range(count)), time.perf_counter()
    assert fan_out(items) == items
    report("rate", count / (time.perf_counter() - began))

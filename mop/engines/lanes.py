"""A step's runs wait in lanes: by priority, and apart for whole runs, small fan-outs and wide ones."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from mop.engines.engine import Delivery
from mop.route_model.run import Run

_TURNS_TO_WAIT = 16
"""After a priority has been passed over so often, it has one turn."""


class Lane(NamedTuple):
    priority: int = 0
    of_parts: bool = False
    is_wide: bool = False


PLAIN = Lane()
LANES = [
    *(Lane(priority, of_parts) for priority in (0, 1, -1) for of_parts in (False, True)),
    *(Lane(priority, True, True) for priority in (0, 1, -1)),
]
"""SQLite stores their places in this list."""
_LANES: dict[tuple[int, bool, bool], Lane] = {lane: lane for lane in LANES}


def lane_of(run: Run) -> Lane:
    priority, part = run.priority, run.part
    if not (priority or part):
        return PLAIN
    return _LANES[(priority > 0) - (priority < 0), part is not None, part is not None and part.is_wide]


class Turns:
    """Whose turn it is, among one step's lanes."""

    def __init__(self) -> None:
        self._passed_over = {-1: 0, 0: 0, 1: 0}
        self._last_turns, self._turn = dict.fromkeys(LANES, 0), 0

    def next(self, waiting: Sequence[Lane]) -> Lane:
        """Of the lanes that have something. It changes nothing."""
        if len(waiting) == 1:
            return waiting[0]
        return max(
            waiting,
            key=lambda lane: (
                self._passed_over[lane.priority] >= _TURNS_TO_WAIT,
                lane.priority,
                -self._last_turns[lane],
                not lane.of_parts,
            ),
        )

    def served(self, lane: Lane, waiting: Sequence[Lane]) -> None:
        if len(waiting) > 1:
            for priority in {other.priority for other in waiting if other.priority < lane.priority}:
                self._passed_over[priority] += 1
        self._passed_over[lane.priority] = 0
        self._turn = self._last_turns[lane] = self._turn + 1


class InTurn(Sequence[Delivery]):
    """What several lanes have at hand, as `Engine.ready` gives it. Only the first has a known place."""

    def __init__(self, first: Delivery, lanes: Sequence[deque[Delivery]]) -> None:
        self._first, self._lanes = first, lanes

    def __len__(self) -> int:
        return sum(map(len, self._lanes))

    def __getitem__(self, place: Any) -> Any:
        assert place == 0
        return self._first

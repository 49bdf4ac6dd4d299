"""Routes as users build them in code."""

import re
from typing import Any, Literal, Self

from worker_runtime.errors import Invalid

Mode = Literal["sync", "async", "detached"]
MODES = ("sync", "async", "detached")
CHILD_SEPARATOR = "@@"
"""Between a run's id and a detached step's, in the id of the child run."""


def check_name(what: str, name: object) -> str:
    """These names become parts of step ids and of queue names."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.:-]*", name) or len(name.encode()) > 100:
        raise Invalid(f"{name!r} cannot name a {what}: use up to 100 letters, digits and _ . : -")
    return name


def check_mode(mode: object) -> None:
    if mode not in MODES:
        raise Invalid(f"mode must be sync, async or detached, not {mode!r}")


class Route:
    """A chain of steps. Each method adds to the route and returns it."""

    def __init__(self, name: str) -> None:
        self.name = check_name("route", name)
        self._items: list[tuple[str, str | Route, str]] = []

    def step(self, name: str, mode: Mode = "async") -> Self:
        return self._add("step", check_name("step", name), mode)

    def route(self, route: "Route | str", mode: Mode = "async") -> Self:
        """Add a sub-route: a built one, or one from mop.toml by name."""
        return self._add("route", route if isinstance(route, Route) else check_name("route", route), mode)

    def definition(self, within: tuple["Route", ...] = ()) -> list[Any]:
        """As plain data: [name, [[kind, a name or a definition, mode], ...]]."""
        if self in within:
            raise Invalid(f"the route {self.name} contains itself")
        if not self._items:
            raise Invalid(f"the route {self.name} has no steps")
        items = [
            [kind, what.definition((*within, self)) if isinstance(what, Route) else what, mode]
            for kind, what, mode in self._items
        ]
        return [self.name, items]

    def _add(self, kind: str, what: "str | Route", mode: str) -> Self:
        check_mode(mode)
        self._items.append((kind, what, mode))
        return self

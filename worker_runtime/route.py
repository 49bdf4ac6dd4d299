"""Routes as users write them, in code or in the file."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from worker_runtime.errors import Invalid

Mode = Literal["sync", "async", "detached"]
MODES = ("sync", "async", "detached")
Priority = Literal["high", "normal", "low"]
PRIORITIES = {"high": 1, "normal": 0, "low": -1}
CHILD_SEPARATOR = "@@"
"""Between a run's id and a step's, in the id of a child run or a part."""
MOST_LEVELS = 20

Item = tuple[Any, ...]
"""(kind, what, mode), and then its options if it has any. Ids are derived from this form, so it stays.

`what` is a step's name; a route's name, or its [name, items]; a list of items, for `parallel`; an item for
each case, for `choose`; or pairs of a name or [name, items] and a weight, for `split`.
"""

_KINDS = ("step", "route", "parallel", "choose", "split")
ITEM_KEYS = (*_KINDS, "mode", "each", "tolerate", "cases", "name")
KEYS_OF_THE_MARK = {
    key: f"is set in the step's code, as in @mop.step({example})"
    for key, example in {
        "attempts": "attempts=5",
        "retries": "attempts=5",
        "timeout": 'timeout="10m"',
        "backoff": 'backoff="1s"',
        "batch": "batch=100",
        "wait": 'batch=100, wait="1s"',
        "concurrency": "concurrency=10",
        "rate": 'rate="5/s"',
    }.items()
}


def check_name(what: str, name: object) -> str:
    """These names become parts of step ids and of queue names."""
    if callable(name):
        raise Invalid(
            f"give the {what}'s name, as in {getattr(name, '__name__', 'parse')!r}, not its function"
        )
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.:-]*", name) or len(name.encode()) > 100:
        raise Invalid(f"{name!r} cannot name a {what}: use up to 100 letters, digits and _ . : -")
    return name


def case_of(value: object) -> str | None:
    """As TOML spells it."""
    if isinstance(value, bool):
        return str(value).lower()
    return value if type(value) is str else str(value) if type(value) is int else None


def name_of(item: Item) -> str:
    kind, what, _, *options = item
    if options and "name" in options[0]:
        return str(options[0]["name"])
    return str(kind if kind not in ("step", "route") else what if isinstance(what, str) else what[0])


class Route:
    """A chain of steps and shapes. Each method adds to the route and returns it."""

    def __init__(self, name: str) -> None:
        self.name = check_name("route", name)
        self._written: list[dict[str, Any]] = []

    def step(self, name: str, mode: Mode = "async", *, each: bool | str = False, tolerate: int = 0) -> Self:
        """With `each`, it runs for each item of the payload, or of that key of it."""
        return self._add(step=name, mode=mode, each=each, tolerate=tolerate)

    def route(
        self, route: "Route | str", mode: Mode = "async", *, each: bool | str = False, tolerate: int = 0
    ) -> Self:
        """Add a sub-route: a built one, or one from mop.toml by name."""
        return self._add(route=route, mode=mode, each=each, tolerate=tolerate)

    def parallel(
        self,
        *entries: "str | Route | Mapping[str, Any] | Iterable[Any]",
        mode: Mode = "async",
        tolerate: int = 0,
        name: str | None = None,
    ) -> Self:
        """Give the payload to each entry: a step's name, a Route, or a dict as in the file."""
        is_one_list = (
            len(entries) == 1
            and isinstance(entries[0], Iterable)
            and not isinstance(entries[0], str | Mapping)
        )
        listed = list(entries[0] if is_one_list else entries)  # type: ignore[arg-type]
        return self._add(parallel=listed, mode=mode, tolerate=tolerate, name=name)

    def choose(
        self, key: str, cases: Mapping[Any, Any], mode: Mode = "async", *, name: str | None = None
    ) -> Self:
        """Take the entry that the value of the payload's `key` names, or else that of "*"."""
        return self._add(choose=key, cases=cases, mode=mode, name=name)

    def split(self, weights: Mapping[Any, float], mode: Mode = "async", *, name: str | None = None) -> Self:
        """Take one step or route by weight, the same for a given run id."""
        return self._add(split=weights, mode=mode, name=name)

    def definition(self, within: tuple["Route", ...] = ()) -> list[Any]:
        """As plain data: [name, items]."""
        if self in within:
            raise Invalid(f"the route {self.name} contains itself")
        if not self._written:
            raise Invalid(f"the route {self.name} has no steps")
        reader = _Reader((*within, self))
        return [self.name, [list(reader.item(written, "", len(within))) for written in self._written]]

    def _add(self, **written: Any) -> Self:
        _Reader(None).item(written, "", 0)
        self._written.append(written)
        return self


def item_from_the_file(written: object, path: str) -> Item:
    """Its mistakes are raised together, a line for each, with their paths."""
    reader = _FileReader()
    item = reader.item(written, path, 0)
    if reader.mistakes:
        raise Invalid("\n".join(reader.mistakes))
    return item


class _Reader:
    """`within` are the built routes around the item. With None, those inside it may be unfinished yet."""

    def __init__(self, within: tuple[Route, ...] | None) -> None:
        self._within = within

    def item(self, entry: Any, path: str, depth: int) -> Item:
        written = entry
        if not isinstance(entry, Mapping):
            written = {"route" if isinstance(entry, Route) else "step": entry}
        if unknown := [_mistake(path, key, _unknown(key)) for key in written if key not in ITEM_KEYS]:
            raise Invalid("\n".join(map(str, unknown)))
        if len(kinds := [kind for kind in _KINDS if kind in written]) != 1:
            raise _mistake(path, "", "needs one of step, route, parallel, choose and split")
        if depth > MOST_LEVELS:
            raise _mistake(path, "", f"it nests more than {MOST_LEVELS} deep")
        if (mode := written.get("mode", "async")) not in MODES:
            raise _mistake(path, "mode", f"must be sync, async or detached, not {mode!r}")
        kind, options = kinds[0], _options(written, path)
        what = self._what(kind, written, path, depth + 1)
        return (kind, what, mode, options) if options else (kind, what, mode)

    def _what(self, kind: str, written: Mapping[str, Any], path: str, depth: int) -> Any:
        if kind == "parallel":
            return self._branches(written[kind], _inside(path, kind), depth)
        if kind == "choose":
            return self._cases(written.get("cases"), _inside(path, "cases"), depth)
        if kind == "split":
            return self._weights(written[kind], _inside(path, kind))
        return self._named(kind, written[kind], _inside(path, kind))

    def _named(self, kind: str, what: Any, path: str) -> Any:
        if isinstance(what, Route) and kind != "step":
            return what.name if self._within is None else what.definition(self._within)
        if isinstance(what, list):
            raise _mistake(
                path, "", f"{what!r:.100} cannot name a {kind}; for steps in a row, make a route of them"
            )
        try:
            return check_name(kind, what)
        except Invalid as error:
            raise _mistake(path, "", error) from None

    def _branches(self, entries: Any, path: str, depth: int) -> list[Item]:
        if not isinstance(entries, list) or not entries:
            raise _mistake(path, "", 'needs a list, as in parallel = ["resize", "describe"]')
        items = [self.item(entry, f"{path}[{index}]", depth) for index, entry in enumerate(entries)]
        names = list(map(name_of, items))
        for index, (item, name) in enumerate(zip(items, names, strict=True)):
            if item[0] not in ("step", "route") and "name" not in entries[index]:
                raise _mistake(f"{path}[{index}]", "", "needs a name, which is the key of its result")
            if name in names[:index]:
                raise _mistake(path, "", f"two results would have the key {name}; give one another name")
        return items

    def _cases(self, cases: Any, path: str, depth: int) -> dict[str, Item]:
        if not isinstance(cases, Mapping) or not cases:
            raise _mistake(path, "", 'needs a table, as in cases = { pdf = "read_pdf", "*" = "read_text" }')
        items: dict[str, Item] = {}
        for value, entry in cases.items():
            if (case := case_of(getattr(value, "value", value))) is None or case in items:
                raise _mistake(
                    path, "", f"{value!r} cannot be a case: use each text, boolean or integer once"
                )
            items[case] = self.item(entry, _inside(path, case), depth)
        return items

    def _weights(self, weights: Any, path: str) -> list[list[Any]]:
        if not isinstance(weights, Mapping):
            raise _mistake(path, "", "needs a table, as in split = { publish = 90, publish_v2 = 10 }")
        for name, weight in weights.items():
            if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < 2**63:
                raise _mistake(path, getattr(name, "name", name), f"must be a number from 0, not {weight!r}")
        names = [getattr(one, "name", one) for one in weights]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise _mistake(path, "", f"has a branch named {twice} twice")
        if not any(weights.values()):
            raise _mistake(path, "", "needs a weight above 0")
        return [[self._named("step or route", name, path), float(weight)] for name, weight in weights.items()]


class _FileReader(_Reader):
    """As elsewhere in the file, a value may be text from a variable."""

    def __init__(self) -> None:
        super().__init__(())
        self.mistakes: list[str] = []

    def item(self, entry: Any, path: str, depth: int) -> Item:
        if isinstance(entry, Mapping):
            entry = dict(entry)
            if isinstance(mode := entry.get("mode"), str):
                entry["mode"] = mode.strip().lower()
            if isinstance(each := entry.get("each"), str):
                entry["each"] = {"true": True, "false": False}.get(each.strip().lower(), each)
            if "tolerate" in entry:
                entry["tolerate"] = _from_text(entry["tolerate"], int)
            if isinstance(weights := entry.get("split"), Mapping):
                entry["split"] = {name: _from_text(weight, float) for name, weight in weights.items()}
        try:
            return super().item(entry, path, depth)
        except Invalid as error:
            self.mistakes.append(str(error))
            return "step", path, "async"  # a stand-in, so that the entries beside it are read too


def _unknown(key: str) -> str:
    import difflib

    nearest = difflib.get_close_matches(str(key), ITEM_KEYS, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(ITEM_KEYS)}"
    return KEYS_OF_THE_MARK.get(key, f"unknown key; {hint}")


def _from_text(value: object, kind: type) -> object:
    """What does not convert is left for the check, which names it."""
    try:
        return kind(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _options(written: Mapping[str, Any], path: str) -> dict[str, Any]:
    each, tolerate, name = written.get("each", False), written.get("tolerate", 0), written.get("name")
    if not isinstance(each, bool | str) or each == "":
        raise _mistake(path, "each", f"must be true, or the key of a list in the payload, not {each!r}")
    if type(tolerate) is not int or not 0 <= tolerate < 2**63:
        raise _mistake(path, "tolerate", f"must be a whole number from 0, not {tolerate!r}")
    if tolerate and not (each or "parallel" in written):
        raise _mistake(path, "tolerate", "counts failed parts, so it needs each or parallel")
    if "choose" in written and not (isinstance(written["choose"], str) and written["choose"]):
        raise _mistake(path, "choose", f"must be a key of the payload, not {written['choose']!r}")
    if "cases" in written and "choose" not in written:
        raise _mistake(path, "cases", "needs choose, with the key whose value names the case")
    try:
        name = None if name is None else check_name("shape", name)
    except Invalid as error:
        raise _mistake(path, "name", error) from None
    found = {"each": each, "tolerate": tolerate, "name": name, "key": written.get("choose")}
    return {key: value for key, value in found.items() if value}


def _inside(path: str, key: object) -> str:
    return f"{path}.{key}".strip(".")


def _mistake(path: str, key: object, what: object) -> Invalid:
    where = _inside(path, key)
    return Invalid(f"{where}: {what}" if where else what)

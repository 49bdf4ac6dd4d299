"""The decorators that offer a worker's methods to others."""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, overload

from worker_runtime import values
from worker_runtime.errors import Error, Invalid
from worker_runtime.route import check_name
from worker_runtime.values import Duration

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Mark = TypeVar("_Mark")
_MARKS = "_mop_marks"


class ActionMark(NamedTuple):
    pass


class Subscription(NamedTuple):
    pattern: str
    broadcast: bool


class StepMark(NamedTuple):
    name: str | None
    attempts: int
    timeout: float | None
    backoff: float


class Step(NamedTuple):
    run_id: str
    route: str
    step_id: str
    attempt: int

    @property
    def key(self) -> str:
        """The same for every attempt and repeat of this step of this run: an idempotency key."""
        import hashlib

        return hashlib.sha256(f"{self.step_id}\0{self.run_id}".encode()).hexdigest()[:32]


class Event(NamedTuple):
    topic: str
    value: Any


event_in_progress: ContextVar[Event] = ContextVar("event")
step_in_progress: ContextVar[Step] = ContextVar("step")


def _marker(mark: object) -> Callable[[_Method], _Method]:
    def decorate(method: _Method) -> _Method:
        function = getattr(method, "__func__", method)  # under @staticmethod or @classmethod
        setattr(function, _MARKS, (*getattr(function, _MARKS, ()), mark))
        return method

    return decorate


def _definitions(kind: type) -> list[tuple[str, Any]]:
    """What a class and its bases define, bases first, apart from MOP's own and `object`."""
    bases = [base for base in kind.__mro__[-2::-1] if not base.__module__.startswith("worker_runtime.")]
    return [item for base in bases for item in vars(base).items()]


def own_members(kind: type) -> dict[str, Any]:
    return dict(_definitions(kind))


def marked(kind: type, sort: type[_Mark]) -> Iterator[tuple[str, _Mark]]:
    """The names of the class's methods that carry such a mark, each with the mark."""
    for name, found in all_marks(kind).items():
        yield from ((name, mark) for mark in found if type(mark) is sort)


def all_marks(kind: type) -> dict[str, tuple[object, ...]]:
    """A method that has none keeps those of the method that it overrides."""
    marks: dict[str, tuple[object, ...]] = {}
    for name, member in _definitions(kind):
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        # A plain getattr would wake a lazy proxy, but is far cheaper.
        find = getattr if type(function) is FunctionType else inspect.getattr_static
        if found := find(function, _MARKS, ()):
            marks[name] = found
        elif not callable(function):
            marks.pop(name, None)
    return marks


def action(method: _Method) -> _Method:
    """Offer a method to `self.call`, `mop call` and HTTP, under its own name."""
    return _marker(ActionMark())(method)


def on(topic: str, *, broadcast: bool = False) -> Callable[[_Method], _Method]:
    """Call a method with the value of each event on `topic`, where `*` matches any text."""
    if callable(topic):
        raise Invalid('mop.on needs a topic, as in @mop.on("order.created")')
    return _marker(Subscription(values.name("topic", topic), bool(broadcast)))


@overload
def step(method: _Method, /) -> _Method: ...
@overload
def step(
    *, name: str | None = None, attempts: int = 10, timeout: Duration | None = None, backoff: Duration = 1
) -> Callable[[_Method], _Method]: ...
def step(
    method: Any = None,
    /,
    *,
    name: str | None = None,
    attempts: int = 10,
    timeout: Duration | None = None,
    backoff: Duration = 1,
) -> Any:
    """Offer a method as a step of routes. It takes the payload, and returns the next one or None."""
    if method is not None and not callable(method):
        raise Invalid(f"to name a step, write @mop.step(name={method!r})")
    if type(attempts) is not int or attempts < 1:
        raise Invalid(f"attempts must be a whole number from 1, not {attempts!r}")
    if (seconds := values.seconds("timeout", timeout)) == 0:
        raise Invalid("timeout must be more than 0")
    pause = values.seconds("backoff", backoff) or 0.0
    marker: Callable[[Any], Any] = _marker(
        StepMark(name and check_name("step", name), attempts, seconds, pause)
    )
    return marker if method is None else marker(method)


def current_step() -> Step:
    """The step that is running, with its `run_id`, `route`, `step_id`, `attempt` and `key`."""
    if (found := step_in_progress.get(None)) is None:
        raise Error("mop.current_step() works only inside a method marked @mop.step")
    return found


def current_event() -> Event:
    """The event that is being handled, with its real `topic`."""
    if (event := event_in_progress.get(None)) is None:
        raise Error("mop.current_event() works only inside a method marked @mop.on")
    return event


def matches(pattern: str, topic: str) -> bool:
    """`*` is the only special character, and spans dots."""
    first, *middle = pattern.split("*")
    if not middle:
        return pattern == topic
    last = middle.pop()
    position, end = len(first), len(topic) - len(last)
    if position > end or not topic.startswith(first) or not topic.endswith(last):
        return False
    for part in middle:
        if (position := topic.find(part, position, end)) < 0:
            return False
        position += len(part)
    return True

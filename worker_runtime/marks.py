"""The decorators that offer a worker's methods to others."""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from worker_runtime import values
from worker_runtime.errors import Error, Invalid

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Mark = TypeVar("_Mark")
_MARKS = "_mop_marks"


class ActionMark(NamedTuple):
    pass


class Subscription(NamedTuple):
    pattern: str
    broadcast: bool


class Event(NamedTuple):
    topic: str
    value: Any


event_in_progress: ContextVar[Event] = ContextVar("event")


def _marker(mark: object) -> Callable[[_Method], _Method]:
    def decorate(method: _Method) -> _Method:
        function = getattr(method, "__func__", method)  # under @staticmethod or @classmethod
        setattr(function, _MARKS, (*getattr(function, _MARKS, ()), mark))
        return method

    return decorate


def marked(kind: type, sort: type[_Mark]) -> Iterator[tuple[str, _Mark]]:
    """The names of the class's methods that carry such a mark, each with the mark."""
    for name in dir(kind):
        member = inspect.getattr_static(kind, name, None)
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        marks = inspect.getattr_static(member, _MARKS, ()) if callable(member) else ()
        yield from ((name, mark) for mark in marks if type(mark) is sort)


def action(method: _Method) -> _Method:
    """Offer a method to `self.call`, `mop call` and HTTP, under its own name."""
    return _marker(ActionMark())(method)


def on(topic: str, *, broadcast: bool = False) -> Callable[[_Method], _Method]:
    """Call a method with the value of each event on `topic`, where `*` matches any text."""
    if callable(topic):
        raise Invalid('mop.on needs a topic, as in @mop.on("order.created")')
    return _marker(Subscription(values.name("topic", topic), bool(broadcast)))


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

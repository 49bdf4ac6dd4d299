"""Imports a target, and refuses one that would silently do the wrong thing."""

import contextlib
import difflib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import ModuleType
from typing import Any

from worker_runtime.api import decorators, wrappers
from worker_runtime.api.event_worker import EventWorker
from worker_runtime.api.worker import Worker
from worker_runtime.api.worker import overrides as overrides
from worker_runtime.errors import Refused
from worker_runtime.host import mistakes, own_names, preparing

HOOKS = ("initialize", "start", "do_work", "stop", "is_healthy", "get_stats")
_EVENT_HOOKS = {"poll_event": 0, "process_event": 1, "handle_error": 2, "on_stopping": 0, "get_backlog": 0}

prepared: type[Worker] | None = None
"""In a template and its replicas. It has been checked, and what `prepare` has put on it since is no slip."""
folders: list[str] = []
"""The application's own, in a worker's process."""


def load_target(target: str) -> Any:
    """In a worker's process. A harness cannot look for lost marks: its test may have patched the module."""
    found = load_attribute(target)
    if isinstance(found, ModuleType):
        from worker_runtime.host import modules

        if problems := list(modules.lost(found)):
            raise Refused("; ".join(problems))
    return found


def load_attribute(target: str) -> Any:
    """Or the module itself, if the target names none."""
    module, _, path = target.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        outer, _, last = module.rpartition(".")
        is_attribute = not path and outer in sys.modules and hasattr(sys.modules[outer], last)
        hint = f'; did you mean "{outer}:{last}"?' if is_attribute else ""
        places = ", ".join(folders) or os.getcwd()
        raise Refused(f"no module named {module!r} in {places} or the installed packages{hint}") from None
    for name in path.split(".") if path else ():
        if not hasattr(found, name):
            nearest = difflib.get_close_matches(name, dir(found), n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise Refused(f"{getattr(found, '__file__', None) or module} has no {name!r}{hint}")
        found = getattr(found, name)
    return found


def load_asgi_app(target: str) -> Any:
    app = load_attribute(target)
    if not callable(app):
        raise Refused(f"{target} is a {type(app).__name__}, not an ASGI app")
    with contextlib.suppress(ValueError):  # it has no signature
        if "start_response" in inspect.signature(app).parameters:
            raise Refused(
                f"{target} is a WSGI app; wrap it in an adapter such as a2wsgi, since http serves ASGI"
            )
        if not _may_be_asgi(app):
            raise Refused(
                f"{target} is not an ASGI app, which takes (scope, receive, send); if it is a request"
                " handler, name the application that it belongs to"
            )
    return app


def _may_be_asgi(app: Any) -> bool:
    """uvicorn takes whatever needs no argument for a factory. An ASGI 2 app takes only the scope."""
    code = getattr(app if inspect.isroutine(app) else type(app).__call__, "__code__", None)
    flags, counts = getattr(code, "co_flags", 0), {count for count in (0, 1, 3) if _takes(app, count)}
    if flags & inspect.CO_COROUTINE:
        return 3 in counts and 0 not in counts
    return bool(counts) and not flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        return False
    return True


def as_classes(target: Any, options: list[str]) -> tuple[type[Worker], type]:
    """The worker's class, and the one that has its marked methods. They differ only for a module."""
    if not isinstance(target, ModuleType):
        kind = _as_worker_class(target, options)
        return kind, kind
    from worker_runtime.host import modules

    holder = modules.holder_of(target)
    problems = list(modules.problems(target, holder, HOOKS, options))
    if problems := [*problems, *_method_problems(holder, _arities_of_marked(holder))]:
        raise Refused("; ".join(problems))
    return type(target.__name__, (Worker,), {"__module__": "__target__"}), holder


def _as_worker_class(target: Any, options: list[str]) -> type[Worker]:
    if prepared and target is prepared:
        return prepared
    if isinstance(target, type):
        if not issubclass(target, Worker):
            raise Refused(f"class {target.__name__} must extend mop.Worker")
        kind, problems = target, list(_class_problems(target, options))
    elif callable(target):
        name = getattr(target, "__name__", "target")
        kind = type(name, (Worker,), {"do_work": staticmethod(target), "__module__": "__target__"})
        problems = list(_call_problems(name, target, 0, None))
        if problems and (found := decorators.carried(target, name)):
            problems = [
                f"{name} has {decorators.spelling(found[0])}, so make its module the target,"
                f' as in target = "{target.__module__}"'
            ]
    else:
        raise Refused(
            f"the target is a {type(target).__name__}; it must be a function, a mop.Worker class or a module"
        )
    if problems := [*problems, *mistakes.in_module(target)]:
        raise Refused("; ".join(problems))
    return kind


def class_options(kind: type[Worker], options: list[str]) -> dict[str, object]:
    """Values that no option takes become text, so that the parent can name them in its refusal."""
    found: dict[str, object] = {}
    for name in options:
        value = getattr(kind, name, None)
        if value is not None and name in own_names.OPTIONS and own_names.is_own(kind, name):
            continue
        if isinstance(value, property):
            raise Refused(f"{kind.__name__}.{name} is one of MOP's options and cannot be a property")
        if value is None or inspect.isroutine(value):
            continue
        is_range = name == "replicas" and isinstance(value, dict)
        found[name] = {str(key): _plain(item) for key, item in value.items()} if is_range else _plain(value)
    if found.keys() >= {"cron", "interval"}:  # a subclass's schedule replaces its base's, of either kind
        nearest = next(vars(base) for base in kind.__mro__ if vars(base).keys() & {"cron", "interval"})
        return {name: found[name] for name in found if name in nearest or name not in ("cron", "interval")}
    return found


def _plain(value: Any) -> object:
    kind = next((base for base in (bool, int, float) if isinstance(value, base)), None)
    return kind(value) if kind else value if type(value) is timedelta else str(value)


def _class_problems(kind: type[Worker], options: list[str]) -> Iterator[str]:
    hooks = dict.fromkeys(HOOKS, 0) | (_EVENT_HOOKS if issubclass(kind, EventWorker) else {})
    yield from mistakes.in_class(kind, hooks, options)
    if has_prepare := hasattr(kind, "prepare"):
        yield from preparing.mistakes(kind)
    yield from decorators.lost(kind)
    for name, found in decorators.all_marks(kind).items():
        takes_a_value = any(type(mark) is not decorators.ActionMark for mark in found)
        if name in ("initialize", "start", "stop") or (name in hooks and takes_a_value):
            yield f"{kind.__name__}.{name} is a hook, which MOP calls itself; rename the marked method"
    arities = {name: 0 for name in ("__init__", *HOOKS) if overrides(kind, name)}
    arities |= _arities_of_marked(kind)
    if issubclass(kind, EventWorker):
        arities |= _EVENT_HOOKS
        for name in ("poll_event", "process_event"):
            if not overrides(kind, name):
                yield f"{kind.__name__} is a mop.EventWorker, so it must define {name}"
        if overrides(kind, "do_work"):
            yield f"{kind.__name__} is a mop.EventWorker, so its do_work would never be called"
    if has_prepare and preparing.prepares(kind):
        yield from _call_problems(f"{kind.__name__}.prepare", kind.prepare.__func__, 1, "cls")  # type: ignore[attr-defined]
    yield from _method_problems(kind, arities)


def _arities_of_marked(kind: type) -> dict[str, int]:
    """An action may take anything."""
    marks = decorators.all_marks(kind)
    return {name: 1 for name in marks if any(type(mark) is not decorators.ActionMark for mark in marks[name])}


def _method_problems(kind: type, arities: dict[str, int]) -> Iterator[str]:
    for name, arity in arities.items():
        member = wrappers.definition(kind, name)
        first = "self" if inspect.isfunction(member) else None
        if first or isinstance(member, staticmethod | classmethod):
            yield from _call_problems(f"{kind.__name__}.{name}", getattr(kind, name), arity, first)
        elif callable(member) or not wrappers.is_method(member):
            yield from _call_problems(f"{kind.__name__}.{name}", member, arity, None)


def _call_problems(where: str, function: Callable[..., Any], arity: int, first: str | None) -> Iterator[str]:
    """`first` names the parameter that Python fills, if there is one."""
    takes_self = bool(first)
    count = arity + takes_self
    if not callable(function):
        yield f"{where} must be a method"
    elif inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        yield f"{where} has a `yield`, so calling it would run none of its code"
    elif inspect.isfunction(function) and not (_plainly_takes(function, count) or _takes(function, count)):
        names = [first or ""] * takes_self + [[], ["one value"], ["an event and an error"]][arity]
        yield f"{where} must take {'only ' + ' and '.join(names) if names else 'no arguments'}"


def _plainly_takes(function: Any, count: int) -> bool:
    """The usual case, without the cost of a signature."""
    return bool(function.__code__.co_argcount == count and not function.__code__.co_kwonlyargcount)

"""Which worker offers each step, and the mistakes that only the imported workers can reveal."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ipc.calls import Description, Manner
from mop.config.routes import Broker
from mop.core.policy import Policy
from mop.route_model import plan
from mop.route_model.advance import Patience
from worker_runtime.errors import Error
from worker_runtime.units import format_duration

if TYPE_CHECKING:  # the harness imports this module, and a whole configuration needs Linux
    from mop.config.application import Config


class Offer(NamedTuple):
    worker: str
    patience: Patience
    timeout: float | None
    declared: bool
    """The timeout is the step's or its worker's, and not only the broker's."""
    manner: Manner
    spacing: float


def collect(
    workers: Mapping[str, tuple[Policy, Description]], broker: Broker
) -> tuple[dict[str, Offer], list[str]]:
    offers: dict[str, Offer] = {}
    found = []
    for worker, (policy, description) in workers.items():
        for _, name, attempts, own_timeout, backoff, manner, spacing in description.steps:
            timeout = own_timeout or policy.work_timeout
            if name in offers:
                found.append(f"the step {name} is offered by both {offers[name].worker} and {worker}")
                continue
            if broker.urls and timeout and timeout > broker.longest_step:
                found.append(
                    f"the step {name} may take {format_duration(timeout)}, but RabbitMQ takes a message back "
                    f"after {format_duration(broker.consumer_timeout)}; raise consumer_timeout in both "
                    "rabbitmq.conf and [broker], or lower the step's timeout"
                )
            declared = bool(timeout)
            if broker.urls:
                timeout = min(timeout or broker.longest_step, broker.longest_step)
            offers[name] = Offer(worker, Patience(attempts, backoff), timeout, declared, manner, spacing)
    return offers, found


def mistakes(
    workers: Mapping[str, tuple[Policy, Description]], config: "Config", *, complete: bool
) -> list[str]:
    """`complete` if every worker has been imported, so that a missing step is known to be missing."""
    offers, found = collect(workers, config.broker)
    found += _ambiguous(config.routes, offers)
    return found + (_unoffered(config.routes, offers) if complete and not config.broker.urls else [])


def no_such_step(step: str, offered: Collection[str], routes: Collection[str] = ()) -> str:
    import difflib

    bare = re.split("[.:]", step)[-1]  # as in "worker.step"
    nearest = [bare] if bare in offered else difflib.get_close_matches(step, offered, n=1)
    hint = "mark a method or function with @mop.step"
    if step in routes:
        hint = f'for that route, write {{ route = "{step}" }}'
    elif nearest := nearest or difflib.get_close_matches(bare, offered, n=1):
        hint = f"did you mean {nearest[0]}? If not, {hint}"
    return f"no worker offers the step {step}; {hint}"


def _unoffered(routes: plan.Definitions, offers: Mapping[str, Offer]) -> list[str]:
    return [
        f"routes.{route}: {no_such_step(what, offers, routes)}"
        for route, items in routes.items()
        for what in plan.steps_named(items, routes)
        if what not in offers
    ]


def _ambiguous(routes: plan.Definitions, offers: Mapping[str, Offer]) -> list[str]:
    found = []
    for route in routes if routes.keys() & offers.keys() else ():
        try:
            plan.plan(route, routes, offers)
        except Error as error:
            found.append(f"routes.{route}: {error}")
    return found

"""Which worker offers each step, and the mistakes that only the imported workers can reveal. Pure."""

from collections.abc import Mapping
from typing import NamedTuple

from ipc.calls import Description
from mop.config.routes import Broker
from mop.core.policy import Policy
from mop.routes import plan
from mop.routes.model import Patience
from worker_runtime.units import format_duration


class Offer(NamedTuple):
    worker: str
    method: str
    patience: Patience
    timeout: float | None


def collect(
    workers: Mapping[str, tuple[Policy, Description]], broker: Broker
) -> tuple[dict[str, Offer], list[str]]:
    offers: dict[str, Offer] = {}
    mistakes = []
    for worker, (policy, description) in workers.items():
        for method, name, attempts, own_timeout, backoff in description.steps:
            timeout = own_timeout or policy.work_timeout
            if name in offers:
                mistakes.append(f"the step {name} is offered by both {offers[name].worker} and {worker}")
                continue
            if broker.urls and timeout and timeout > broker.longest_step:
                mistakes.append(
                    f"the step {name} may take {format_duration(timeout)}, but RabbitMQ takes a message back "
                    f"after {format_duration(broker.consumer_timeout)}; raise consumer_timeout in both "
                    "rabbitmq.conf and [broker], or lower the step's timeout"
                )
            if broker.urls:
                timeout = min(timeout or broker.longest_step, broker.longest_step)
            offers[name] = Offer(worker, method, Patience(attempts, backoff), timeout)
    return offers, mistakes


def unoffered(routes: plan.Definitions, offers: Mapping[str, Offer]) -> list[str]:
    return [
        f"routes.{route}: no worker offers the step {what}; mark a method with @mop.step"
        for route, items in routes.items()
        for kind, what, _ in items
        if kind == "step" and what not in offers
    ]

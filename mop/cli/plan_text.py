"""What `mop check` tells of a file that is fine: the orders, and the next cron times."""

import time
from datetime import datetime

import click

from mop.config.application import Config
from mop.core import order
from mop.core.cron import Cron
from mop.core.policy import Policy
from worker_runtime.units import format_duration


def _print_next_slots(whose: str, cron: Cron) -> None:
    click.echo(f"\nNext runs of {whose} ({cron.text}, {cron.zone})")
    slot = int(time.time())
    for _ in range(3):
        slot = cron.next_after(slot)
        click.echo(f"  {datetime.fromtimestamp(slot, cron.zone):%a %Y-%m-%d %H:%M:%S %Z}")


def print_plan(policies: dict[str, Policy], config: Config) -> None:
    for title, rank in (("Start order", order.start_rank), ("Stop order", order.stop_rank)):
        click.echo(f"\n{title}")
        for number, names in enumerate(order.groups(policies, rank), 1):
            shown = [
                name if policies[name].replicas == 1 else f"{name} x{policies[name].replicas}"
                for name in names
            ]
            click.echo(f"  {number}. {', '.join(shown)}")
    longest = min(order.longest_stop(policies), config.shutdown_timeout or float("inf"))
    click.echo(f"\nLongest possible stop: {format_duration(longest)}")
    for name, policy in policies.items():
        if policy.cron and policy.scheduled:
            _print_next_slots(name, policy.cron)
    for name, route in config.cron_routes.items():
        _print_next_slots(f"the route {name}", route.cron)
    later: dict[str, list[str]] = {}
    for name, other in order.gone_too_soon(policies):
        later.setdefault(name, []).append(other)
    for name, others in later.items():
        click.echo(
            f"\nWarning: {name} both starts and stops before {', '.join(others)}. "
            f"If it is needed to the end, raise its stop_priority."
        )

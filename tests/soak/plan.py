"""Which faults happen and when. The seed alone decides."""

import random
from typing import NamedTuple

from soak.evidence import ends_the_parent

_PER_MINUTE = {
    "kill_worker": 9,
    "freeze_worker": 5,
    "kill_keeper": 4,
    "freeze_keeper": 3,
    "kill_fork_server": 2,
    "freeze_fork_server": 2,
    "kill_template": 2,
    "kill_parent": 1,
    "kill_parent_and_keepers": 1,
    "kill_parent_in_its_start": 1,
    "kill_worker_in_the_start": 1,
    "freeze_parent": 2,
    "reload": 5,
    "deploy": 1,
    "fill_disk": 1,
}
_PER_MINUTE_ON_SERVERS = {"kill_redis": 2, "freeze_redis": 2, "kill_broker": 1, "freeze_broker": 2}
# A leak shows only in a parent that lives long, so none is killed in this part of the soak.
_SPARED_FROM, _SPARED_UNTIL = 0.2, 0.85


class Fault(NamedTuple):
    at: float
    kind: str
    victim: float
    """From 0 to 1: a place among the candidates of the moment."""
    length: float
    """From 0 to 1: a share of the longest freeze of its kind."""

    def pick(self, candidates):
        return candidates[int(self.victim * len(candidates))]


def plan(seed, seconds, engine):
    chance = random.Random(seed)
    rates = _PER_MINUTE | (_PER_MINUTE_ON_SERVERS if engine == "rabbitmq" else {})
    return sorted(
        Fault(_moment(kind, chance) * seconds, kind, chance.random(), chance.random())
        for kind, rate in rates.items()
        for _ in range(max(1, round(rate * seconds / 60)))
    )


def _moment(kind, chance):
    while True:
        moment = chance.random()
        if not ends_the_parent(kind) or not _SPARED_FROM < moment < _SPARED_UNTIL:
            return moment

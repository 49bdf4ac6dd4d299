"""Whether a wait can ever end."""

from collections.abc import Collection, Hashable, Mapping
from typing import TypeVar

_Waiter = TypeVar("_Waiter", bound=Hashable)


def is_stuck(waiter: _Waiter, needs: Mapping[_Waiter, Collection[Collection[_Waiter]]]) -> bool:
    """Each waiter needs, from every one of its sets, some member that is not stuck. Others are free."""
    stuck = set(needs)
    while freed := {
        one for one in stuck if all(not helpers or not stuck.issuperset(helpers) for helpers in needs[one])
    }:
        stuck -= freed
    return waiter in stuck

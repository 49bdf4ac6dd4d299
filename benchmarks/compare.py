"""Take turns, summarize, and compare with a target. Knows nothing of what is measured."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

Figures = dict[str, float]  # of one turn, by the figure's name
Samples = dict[str, list[float]]  # of one figure, by contender

SUBJECT = "MOP"


def take_turns(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Samples]:
    """Each round starts with the next contender, so that none always gets the cold or the warm machine."""
    names = list(contenders)
    samples: dict[str, Samples] = defaultdict(lambda: {name: [] for name in names})
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            _show_progress(f"round {number + 1} of {rounds}: {name}")
            for figure, value in contenders[name]().items():
                samples[figure][name].append(value)
    _show_progress("")
    return dict(samples)


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Target:
    """A bound on MOP's median divided by a peer's. With no peer named, it is the best of them."""

    bound: float
    peer: str | None
    lower_is_better: bool

    def judge(self, ours: float, peers: dict[str, float]) -> str:
        best = min if self.lower_is_better else max
        peer = self.peer or best(peers, key=peers.__getitem__)
        wanted = f"target {'at most' if self.lower_is_better else 'at least'} {self.bound:.3g}"
        if peer not in peers:
            return f"{peer} did not run; {wanted}: not measured"
        theirs = peers[peer]
        met = ours <= self.bound * theirs if self.lower_is_better else ours >= self.bound * theirs
        ratio = f"{ours / theirs:.3f}" if theirs else "undefined"
        against = peer if self.peer else f"{peer} (the best peer)"
        return f"ratio to {against}: {ratio}; {wanted}: {'met' if met else 'MISSED'}"


def at_most(bound: float, of: str | None = None) -> Target:
    return Target(bound, of, lower_is_better=True)


def at_least(bound: float, of: str | None = None) -> Target:
    return Target(bound, of, lower_is_better=False)


@dataclass(frozen=True)
class Comparison:
    title: str
    samples: Samples
    targets: Sequence[Target]

    def __str__(self) -> str:
        medians = {name: median(values) for name, values in self.samples.items()}
        lines = [
            f"{name:20}{medians[name]:>10,.1f}  [{min(values):,.1f} to {max(values):,.1f}]"
            for name, values in self.samples.items()
        ]
        ours = medians.pop(SUBJECT)
        lines += [target.judge(ours, medians) for target in self.targets]
        return "\n  ".join([self.title, *lines])

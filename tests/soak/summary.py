"""What a soak did and what the checker found, in a few lines."""

import textwrap
from collections import Counter

from soak.checker import CHECKS
from soak.checks.enough import WORK
from soak.checks.processes import levels

_PROBLEMS_SHOWN = 5


def summary(evidence, problems):
    faults = Counter(fault["kind"].replace("_", " ") for fault in evidence.faults)
    lines = [
        "faults  " + ", ".join(f"{count} {kind}" for kind, count in sorted(faults.items())),
        "work    " + ", ".join(f"{len(find(evidence)):,} {name}" for name, (find, _) in WORK.items()),
        "parent  " + _longest_life(evidence),
    ]
    lines = [part for line in lines for part in textwrap.wrap(line, 110, subsequent_indent=" " * 8)]
    for check in CHECKS:
        found = problems.get(check.__name__, [])
        lines.append(f"{'FAILED' if found else 'ok':8}{check.__name__.replace('_', ' ')}")
        lines += [f"          {problem}" for problem in found[:_PROBLEMS_SHOWN]]
        if found[_PROBLEMS_SHOWN:]:
            lines.append(f"          and {len(found) - _PROBLEMS_SHOWN} more")
    return "\n".join(f"  {line}" for line in lines)


def _longest_life(evidence):
    life = [sample["at"] for sample in evidence.longest_life()] or [0]
    memory = " to ".join(f"{level / 2**20:.1f}" for level in levels(evidence, "memory"))
    descriptors = " to ".join(f"{level:.0f}" for level in levels(evidence, "descriptors"))
    return f"one lived {life[-1] - life[0]:.0f} s: {memory} MiB, {descriptors} descriptors"

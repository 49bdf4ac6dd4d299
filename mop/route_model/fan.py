"""How a run at `each` or `parallel` becomes parts, and how their results become its next payload."""

import itertools
import re
from collections.abc import Iterator, Sequence

from msgpack import UnpackException

from ipc import codec, splicing
from ipc.large import Limit
from ipc.splicing import Data, Encoded
from mop.route_model import advance
from mop.route_model.branches import Unfit
from mop.route_model.hops import FORMAT_WITH_SHAPES, EachHop, FanHop, ParallelHop
from mop.route_model.run import Change, Part, Run
from worker_runtime.route import CHILD_SEPARATOR

MOST_OPEN_PARTS = 8192
"""Of one join, those that have been started and have not ended. The rest are started as these end."""
MOST_OF_A_SMALL_ONE, MOST_ITEMS = 256, 1_000_000
MOST_NAMED = 20
TOLERATED = codec.encode(None)
DAMAGE = (ValueError, LookupError, UnpackException)
"""What a `Fan` may raise for bytes that are no value."""
_LONGEST_QUOTED_ERROR = 200


def fan_of(run: Run) -> FanHop | None:
    return run.hops[0] if run.hops and isinstance(run.hops[0], FanHop) else None


class Fan:
    """`payload` is the run's own, or what its reference stands for. `parallel` never reads it.

    Raises Unfit for a payload that has no such list.
    """

    def __init__(self, run: Run, payload: Data) -> None:
        hop = fan_of(run)
        assert hop is not None
        self.run, self.hop = run, hop
        if isinstance(hop, ParallelHop):
            self._names, self._chains = list(hop.branches), list(hop.branches.values())
            self.total = len(self._names)
            return
        what = f"the payload's {hop.key!r}" if hop.key else "the payload"
        try:
            self._list = Encoded(payload)
            if hop.key and not self._list.enter(hop.key):
                raise codec.CodecError("there is no such key")
            self.total = self._list.length()
        except codec.CodecError as error:
            raise Unfit(f"each cannot go through {what}: {error}") from None

    def inputs(self, first: int) -> Iterator[bytes]:
        """The parts' payloads, from that one on."""
        if isinstance(self.hop, EachHop):
            return self._list.items(first)
        return itertools.repeat(self.run.payload, self.total - first)

    def place(self, join: str, index: int) -> Part:
        return Part(join, index, self.total > MOST_OF_A_SMALL_ONE)

    def part(self, join: str, index: int, payload: bytes) -> Change:
        run, hop = self.run, self.hop
        name, hops = (
            (index, hop.hops) if isinstance(hop, EachHop) else (self._names[index], self._chains[index])
        )
        part_id = f"{run.id}{CHILD_SEPARATOR}{hop.id}[{name}]"
        return advance.arrive(
            Run(
                FORMAT_WITH_SHAPES,
                part_id,
                run.route,
                hops,
                payload,
                run.starter,
                started=run.started,
                origin=run.origin,
                priority=run.priority,
                part=self.place(join, index),
                trace=run.trace,
            )
        )

    def joined(self, results: Sequence[bytes]) -> bytes:
        """The next payload, from a result for each part in their order. None of them is a reference."""
        if isinstance(self.hop, ParallelHop):
            return splicing.dict_of(self._names, results)
        joined = splicing.list_of(results, self.total)
        return self._list.replaced(joined) if self.hop.key else joined


def too_many_failed(run: Run, first: Sequence[Change], failed: int, total: int) -> Change:
    """`first` are the parts with the lowest places among those that failed, in order."""
    lines = [f"{failed:,} of {total:,} parts failed"]
    for part in first[:MOST_NAMED]:
        name, step_id = part.run.id.rpartition(CHILD_SEPARATOR)[2], part.run.step_id
        at = "" if step_id == run.step_id else f" at {step_id}"
        error = part.error.partition("\n")[0][:_LONGEST_QUOTED_ERROR]
        lines.append(f"{name}{at}: {error}")
    more = [f"and {failed - len(lines) + 1:,} more"] * (failed >= len(lines))
    return advance.abort(run, f"{lines[0]}: {'; '.join(lines[1:] + more)}", first[0].traceback)


def counts_in(error: str) -> tuple[int, int] | None:
    """How many parts failed, and of how many, if that is the error of `too_many_failed`."""
    found = re.match(r"([\d,]{1,12}) of ([\d,]{1,12}) parts failed: ", error)
    return (int(found[1].replace(",", "")), int(found[2].replace(",", ""))) if found else None


def too_large(run: Run, limit: Limit) -> Change:
    return advance.abort(
        run,
        f"the parts' results take more than the limit of {limit.text} together; "
        "have them store what is large, and return its name",
    )


def damaged(run: Run, error: Exception) -> Change:
    return advance.abort(run, f"a value is damaged ({type(error).__name__})")

"""One join, as the keeper of a broker's ledger has it in memory."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from ipc import codec
from ipc.large import MIB, SMALL
from mop.route_model import advance, fan, formats
from mop.route_model.branches import Unfit
from mop.route_model.fan import Fan
from mop.route_model.formats import FailedPart, JoinFacts, Note, Unreadable
from mop.route_model.hops import FORMAT_WITH_SHAPES
from mop.route_model.run import Change, Part, Run, Status, stamped

PARTS_AT_ONCE, _BYTES_AT_ONCE = 256, 4 * MIB
_MOST_BYTES_OF_FAILURES, _LARGEST_FAILED_RUN = 8 * MIB, 15 * MIB
_LONGEST_BRIEF_ERROR, _BYTES_BESIDE_A_RESULT = 300, 12


def note_of(*joins: JoinFacts) -> Note:
    return Note(FORMAT_WITH_SHAPES, list(joins))


def opening(run: Run) -> Note:
    """A repeat of the step before leads to the same join if its result is the same. No other start does."""
    from hashlib import sha256  # slow to import, and few applications get here

    names = formats.write((run.id, run.starter, run.started, run.step_id, run.part))
    return note_of(JoinFacts(sha256(names + run.payload).hexdigest()[:24], formats.write(run)))


def reports_to_a_join(run: Run) -> bool:
    """A tolerated part no longer does."""
    return bool(run.part and run.part.join)


def ending(part: Change, *, briefly: bool = False) -> Note:
    assert part.run.part
    key, index = part.run.part.join, part.run.part.index
    if part.status is Status.DONE:
        return note_of(JoinFacts(key, results={index: part.run.payload}))
    failure = FailedPart(formats.write(part.run), part.error, part.traceback)
    return note_of(JoinFacts(key, failures={index: _brief(failure) if briefly else failure}))


def _brief(failure: FailedPart) -> FailedPart:
    run = formats.read(Run, failure.run)
    run = replace(run, hops=run.hops[:1], payload=codec.encode(None), resume=b"", gathered=b"")
    return FailedPart(formats.write(run), failure.error[:_LONGEST_BRIEF_ERROR], is_whole=False)


def _size(failure: FailedPart) -> int:
    return len(failure.run) + len(failure.error) + len(failure.traceback)


class Join:
    def __init__(self, key: str, now: float) -> None:
        self.key, self.first_seen = key, now
        self.run: Run | None = None
        """None until the note that opens it has come, which may be after those of its parts."""
        self.started = 0
        self._message = b""
        self._results: dict[int, bytes] = {}
        self._failures: dict[int, FailedPart] = {}
        self._to_retry: dict[int, FailedPart] = {}
        self._result_bytes = self._failure_bytes = 0
        self._is_too_large = False
        self._fan: Fan | None = None
        self._inputs: tuple[int, Iterator[bytes]] | None = None

    @property
    def size(self) -> int:
        return len(self._message) + self._result_bytes + self._failure_bytes

    @property
    def progress(self) -> tuple[int, int] | None:
        return (self._ended, self._fan.total) if self._fan else None

    @property
    def needs_a_move(self) -> bool:
        if self.run is None or self._fan is None:
            return self.run is not None
        has_room = self.started - self._ended <= fan.MOST_OPEN_PARTS // 2
        return self._ended >= self._fan.total or (self.started < self._fan.total and has_room)

    @property
    def _ended(self) -> int:
        return len(self._results) + len(self._failures)

    def merge(self, facts: JoinFacts) -> None:
        """Of two results of one part the first stands, and any result stands over a failure."""
        if facts.run and self.run is None:
            self._open(facts.run)
        self.started = max(self.started, facts.started)
        for index, result in facts.results.items():
            if index not in self._results:
                self._results[index] = result = b"" if self._is_too_large else result
                self._result_bytes += max(0, len(result) - 1)  # without its format
                self._failures.pop(index, None)
        for index, failure in facts.failures.items():
            if index not in self._results and index not in self._failures:
                has_room = self._failure_bytes + _size(failure) <= _MOST_BYTES_OF_FAILURES
                self._failures[index] = failure = failure if has_room else _brief(failure)
                self._failure_bytes += _size(failure)
        if not self._is_too_large and (facts.is_too_large or self._result_bytes > SMALL.most):
            self._is_too_large, self._results, self._result_bytes = True, dict.fromkeys(self._results, b""), 0

    def facts(self) -> Iterator[tuple[JoinFacts, int]]:
        """All of them, in portions that fit a message, each with its size."""
        yield (
            JoinFacts(self.key, self._message, self.started, is_too_large=self._is_too_large),
            len(self._message),
        )
        facts, size = JoinFacts(self.key, is_too_large=self._is_too_large), 0
        for index, end in (self._results | self._failures).items():
            if isinstance(end, bytes):
                facts.results[index], size = end, size + len(end) + _BYTES_BESIDE_A_RESULT
            else:
                facts.failures[index], size = end, size + _size(end) + _BYTES_BESIDE_A_RESULT
            if size >= _BYTES_AT_ONCE:
                yield facts, size
                facts, size = JoinFacts(self.key, is_too_large=self._is_too_large), 0
        if size:
            yield facts, size

    def move(self) -> tuple[list[Change], int | None]:
        """Some parts, and how many are started once they are. Or else None, and last the run's own change."""
        assert self.run
        try:
            one = self._fan = self._fan or Fan(self.run, self.run.payload)
            return (self._end(one), None) if self._ended >= one.total else self._next_parts(one)
        except Unfit as error:
            return [advance.abort(self.run, str(error))], None
        except fan.DAMAGE as error:
            return [fan.damaged(self.run, error)], None

    def _open(self, message: bytes) -> None:
        run = formats.read(Run, message)
        if not fan.fan_of(run):
            raise Unreadable("the message is no run that has parts")
        self.run, self._message = run, message
        with suppress(Unreadable):  # then all its parts run again
            for facts in formats.read(Note, run.gathered).joins if run.gathered else ():
                self._to_retry = facts.failures
                self.merge(JoinFacts(self.key, results=facts.results))

    def _next_parts(self, one: Fan) -> tuple[list[Change], int]:
        index, parts, size = self.started, list[Change](), 0
        inputs = self._inputs[1] if self._inputs and self._inputs[0] == index else one.inputs(index)
        while index < one.total and len(parts) < PARTS_AT_ONCE and size < _BYTES_AT_ONCE:
            payload = next(inputs)
            if index not in self._results and index not in self._failures:
                parts.append(self._retried(one, index) or one.part(self.key, index, payload))
                size += len(parts[-1].run.payload)
            index += 1
        self._inputs = (index, inputs) if index < one.total else None
        return parts, index

    def _retried(self, one: Fan, index: int) -> Change | None:
        if (failure := self._to_retry.get(index)) is None or not failure.is_whole:
            return None
        run = formats.read(Run, failure.run)
        return advance.retry(replace(run, part=one.place(self.key, index), started=one.run.started))

    def _end(self, one: Fan) -> list[Change]:
        run, is_failed = one.run, len(self._failures) > one.hop.tolerate
        places = sorted(self._failures)[: fan.MOST_NAMED if is_failed else None]
        failed = [self._as_a_failure(index) for index in places]
        if is_failed:
            return [fan.too_many_failed(self._with_what_it_has(run), failed, len(self._failures), one.total)]
        if not self._is_too_large:
            payload = one.joined([self._results.get(index, fan.TOLERATED) for index in range(one.total)])
            if len(payload) <= SMALL.inline:
                return [*failed, advance.succeed(run, payload)]
        return [fan.too_large(replace(run, gathered=b""), SMALL)]

    def _as_a_failure(self, index: int) -> Change:
        failure = self._failures[index]
        run = replace(formats.read(Run, failure.run), part=Part("", index), gathered=b"")
        return advance.abort(run, failure.error, failure.traceback)

    def _with_what_it_has(self, run: Run) -> Run:
        """As much as a message can carry for a retry."""
        results = {} if self._is_too_large else self._results
        failures = {index: FailedPart(it.run, "") for index, it in self._failures.items() if it.is_whole}
        for facts in (JoinFacts("", results=results, failures=failures), JoinFacts("", results=results)):
            if len(gathered := formats.write(note_of(facts))) + len(run.payload) <= _LARGEST_FAILED_RUN:
                return stamped(replace(run, gathered=gathered))
        return replace(run, gathered=b"")

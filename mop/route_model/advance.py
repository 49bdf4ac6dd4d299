"""How a run advances."""

from typing import NamedTuple

from msgspec.structs import replace

from ipc.splicing import Data
from mop.route_model import branches
from mop.route_model.hops import FIRST_FORMAT, ChooseHop, ForkHop, Hops, SplitHop, StepHop, WaitHop
from mop.route_model.run import DONE, FAILED, RUNNING, Change, Run, Status, stamped
from worker_runtime.route import CHILD_SEPARATOR

DELAY_ID = "(delay)"
LONGEST_DELAY = 300.0
MOST_DEATHS = 100


class Patience(NamedTuple):
    attempts: int
    backoff: float


class Start(NamedTuple):
    """What the runs of one request have in common. Times are Unix times."""

    route: str
    hops: Hops
    starter: str
    time: float
    priority: int = 0
    not_before: float = 0.0
    trace: str = ""


def begin(start: Start, run_id: str, payload: bytes) -> Change:
    route, hops, starter, time, priority, not_before, trace = start
    if not_before > time:
        hops = (WaitHop(DELAY_ID, not_before), *hops)
    run = Run(
        FIRST_FORMAT, run_id, route, hops, payload, starter, started=time, priority=priority, trace=trace
    )
    return arrive(stamped(run))


def succeed(run: Run, result: bytes | None) -> Change:
    """Its step has returned, or its parts have been joined."""
    payload = run.payload if result is None else result
    return arrive(
        replace(run, hops=run.hops[1:], payload=payload, attempt=1, deaths=0, resume=b"", gathered=b"")
    )


def go_on(run: Run, payload: Data) -> Change:
    """From a shape that starts no parts. A delay must be over, and `payload` must be no reference."""
    try:
        if type(hop := run.hops[0]) is ChooseHop:
            return arrive(replace(run, hops=branches.chosen(hop, payload) + run.hops[1:]))
    except branches.Unfit as error:
        return abort(run, str(error))
    return arrive(replace(run, hops=run.hops[1:]) if type(hop) is WaitHop else run)


def checkpoint(run: Run, value: bytes) -> Run:
    return stamped(replace(run, resume=value))


def cancel(run: Run) -> Change:
    return Change(run, Status.CANCELLED)


def fail(run: Run, patience: Patience, error: str, traceback: str) -> Change:
    """Spend an attempt."""
    if run.attempt >= patience.attempts:
        return abort(run, error, traceback)
    delay = min(LONGEST_DELAY, patience.backoff * 2 ** min(run.attempt - 1, 64))
    return Change(replace(run, attempt=run.attempt + 1), RUNNING, (), delay, error, traceback)


def abort(run: Run, error: str, traceback: str = "") -> Change:
    return Change(run, FAILED, (), 0.0, error, traceback)


def requeue(run: Run, delay: float) -> Change:
    return Change(run, RUNNING, (), min(delay, LONGEST_DELAY))


def interrupt(run: Run) -> Change:
    """Its process was ended for reasons of MOP's own. That spends no attempt, but cannot go on for ever."""
    run = replace(run, deaths=run.deaths + 1)
    return too_many_deaths(run) or requeue(run, 0.0)


def too_many_deaths(run: Run) -> Change | None:
    if run.deaths < MOST_DEATHS:
        return None
    return abort(
        run, f"the step was cut short {MOST_DEATHS} times, by a stop, MOP's death or a lost connection"
    )


def retry(run: Run) -> Change:
    """Take a failed run up again, from its failed step."""
    return Change(replace(run, attempt=1, deaths=0), RUNNING)


def arrive(run: Run) -> Change:
    """Pass the hops at the head that need neither a worker nor the engine."""
    children: list[Change] = []
    while run.hops and type(hop := run.hops[0]) is not StepHop:
        taken: Hops | None = ()
        if type(hop) is ForkHop:
            started = arrive(_child(run, hop))
            children += [started._replace(children=()), *started.children]
        elif type(hop) is SplitHop:
            taken = branches.drawn(hop, run.id)
        else:
            taken = branches.chosen_at_once(hop, run.payload) if type(hop) is ChooseHop else None
        if taken is None:
            break
        run = replace(run, hops=taken + run.hops[1:])
    if run.v > FIRST_FORMAT and not run.part:  # what needed it may be behind it now
        run = stamped(run)
    return Change(run, RUNNING if run.hops else DONE, tuple(children))


def _child(run: Run, hop: ForkHop) -> Run:
    route, origin = hop.route or run.route, run.origin or run.route
    return replace(
        run,
        id=f"{run.id}{CHILD_SEPARATOR}{hop.id}",
        route=route,
        hops=hop.hops,
        lone_step=not hop.route,
        origin="" if origin == route else origin,
        part=None,
    )

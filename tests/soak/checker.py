"""Judges a soak by the workers' records and the operating system. Each check yields what is wrong.

What MOP says of itself, in its log or of a run's status, can fail a soak but never pass one.
"""

from collections import Counter, defaultdict
from statistics import median

CRON_PERIOD = 2
STEPS = {"prepare", "notify", "finish"}
ALLOWED_GROWTH = {
    "memory": 4 * 2**20,  # SQLite's cache fills 2 MiB, the recent log up to 1.5, and some garbage waits
    "descriptors": 14,  # a replica's line to the services is opened only when first needed
}
# A fifth or less of what an undisturbed application does.
LEAST_PER_SECOND = {"accepted": 1, "stored": 2, "heard": 1, "answered": 1, "cron": 0.1, "spawned": 0.2}
_LEAST_FAULTS_ON_ONE_PARENT = 12
_LONGEST_CRON_DELAY = 12


def every_accepted_run_ended(evidence):
    steps = defaultdict(set)
    for record in evidence.select("step"):
        steps[record["run"]].add(record["step"])
    statuses = _read_back(evidence, "runs")
    for run in (record["run"] for record in evidence.select("accepted")):
        if missing := STEPS - steps[run]:
            yield f"run {run} never got through {', '.join(sorted(missing))}"
        elif statuses.get(run) != "done":
            yield f"run {run} got through its steps, but its status is {statuses.get(run)}"


def every_acknowledged_write_is_there(evidence):
    store = _read_back(evidence, "store")
    for write in evidence.select("stored"):
        if store.get(write["key"]) != write["value"]:
            yield f"key {write['key']} holds {store.get(write['key'])!r}, not {write['value']!r}"
    counts = Counter(record["count"] for record in evidence.select("counted"))
    yield from (f"{times} increments returned {count}" for count, times in counts.items() if times > 1)
    if store.get("count", 0) < max(counts, default=0):
        yield f"the counter is at {store.get('count')}, but had reached {max(counts)}"


def no_cron_slot_ran_twice(evidence):
    """A worker is not told its slot, so each run is given the slot in which it began.

    A freeze can delay a run into a later slot's time. It then leaves its own slot empty, and is given that.
    """
    taken = set()
    for began in sorted(record["wall"] for record in evidence.select("cron")):
        latest = int(began // CRON_PERIOD * CRON_PERIOD)
        earlier = range(latest - _LONGEST_CRON_DELAY, latest, CRON_PERIOD)
        free = [slot for slot in (latest, *earlier) if slot not in taken and slot >= min(taken, default=0)]
        if free:
            taken.add(free[0])
        else:
            yield f"the slot of Unix time {latest} ran again, {began - latest:.2f} s later"


def no_replica_had_two_live_processes(evidence):
    newest = {}
    for record in evidence.records:
        replica = f"{record['worker']}.{record['replica']}"
        if record["what"] == "born":
            newest[replica] = record["pid"]
            if not record["alone"]:
                yield f"{replica} began as pid {record['pid']} while an earlier process held its lock"
        elif record["pid"] != newest.get(replica):
            yield f"{replica} worked as pid {record['pid']} after pid {newest.get(replica)} had begun"


def no_process_is_left(evidence):
    yield from (f"{survivor} is still alive" for survivor in evidence.survivors)


def the_parent_stayed_level(evidence):
    for resource, allowed in ALLOWED_GROWTH.items():
        early, late = levels(evidence, resource)
        if late - early > allowed:
            yield f"its {resource} grew from {early:,.0f} to {late:,.0f}"


def no_internal_error_was_logged(evidence):
    yield from (line for line in evidence.log.splitlines() if "internal_error" in line)


def enough_happened(evidence):
    for what, rate in LEAST_PER_SECOND.items():
        if (count := len(evidence.select(what))) < (least := max(rate * evidence.seconds, 1)):
            yield f"only {count} records of {what!r}, where {least:.0f} are needed"
    for kind in sorted(evidence.planned - {fault["kind"] for fault in evidence.faults}):
        yield f"{kind} never struck"
    if not any(record["edition"] for record in evidence.select("born")):
        yield "no worker ever saw an edit of the configuration"
    life = [sample["at"] for sample in evidence.longest_life()] or [0]
    endured = sum(life[0] < fault["at"] < life[-1] for fault in evidence.faults)
    if life[-1] - life[0] < evidence.seconds / 3 or endured < _LEAST_FAULTS_ON_ONE_PARENT:
        yield f"no parent lived through more than {life[-1] - life[0]:.0f} s and {endured} faults"


CHECKS = (
    every_accepted_run_ended,
    every_acknowledged_write_is_there,
    no_cron_slot_ran_twice,
    no_replica_had_two_live_processes,
    no_process_is_left,
    the_parent_stayed_level,
    no_internal_error_was_logged,
    enough_happened,
)


def problems(evidence):
    """By the name of each check that failed."""
    return {check.__name__: found for check in CHECKS if (found := list(check(evidence)))}


def levels(evidence, resource):
    """The longest-lived parent's peak in its first quarter, and its usual level in the last.

    The peak, because a replica that happens to be down early on would make a whole crew look like growth.
    """
    values = [sample[resource] for sample in evidence.longest_life()] or [0]
    quarter = max(len(values) // 4, 1)
    return max(values[:quarter]), median(values[-quarter:])


def _read_back(evidence, part):
    readings = evidence.select("read_back")
    return readings[-1][part] if readings else {}

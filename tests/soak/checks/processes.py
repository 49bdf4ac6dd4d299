"""Processes: their schedule, their number, their code, their end, and what the parent holds."""

CRON_PERIOD = 2
ALLOWED_GROWTH = {
    "memory": 4 * 2**20,  # SQLite's cache fills 2 MiB, the recent log up to 1.5, and some garbage waits
    "descriptors": 14,  # a replica's line to the services is opened only when first needed
}
# A deploy opens dozens of descriptors for a moment, and the model's replicas some for half of the time.
_SHARES_BELOW = {"memory": (1, 0.5), "descriptors": (0.9, 0.25)}
_LONGEST_CRON_DELAY = 12


def no_cron_slot_ran_twice(evidence):
    """A worker is not told its slot, so each run is given the slot in which it began.

    A freeze can delay a run into a later slot's time. It then leaves its own slot empty, and is given that.
    """
    taken, first = set(), min((record["wall"] for record in evidence.select("launched")), default=0)
    for began in sorted(record["wall"] for record in evidence.select("cron")):
        latest = int(began // CRON_PERIOD * CRON_PERIOD)
        earlier = range(latest - _LONGEST_CRON_DELAY, latest, CRON_PERIOD)
        free = [slot for slot in (latest, *earlier) if slot not in taken and slot >= first]
        if free:
            taken.add(free[0])
        else:
            yield f"the slot of Unix time {latest} ran again, {began - latest:.2f} s later"


def no_replica_had_two_live_processes(evidence):
    newest = {}
    for record in (record for record in evidence.records if record["worker"]):
        replica = f"{record['worker']}.{record['replica']}"
        if record["what"] == "born":
            newest[replica] = record["pid"]
            if not record["alone"]:
                yield f"{replica} began as pid {record['pid']} while an earlier process held its lock"
        elif record["pid"] != newest.get(replica):
            yield f"{replica} worked as pid {record['pid']} after pid {newest.get(replica)} had begun"


def no_process_is_left(evidence):
    yield from (f"{survivor} is still alive" for survivor in evidence.survivors)
    for fault in evidence.faults:
        yield from (f"{left} outlived {fault['kind']} at {fault['at']:.2f}" for left in fault.get("left", []))


def a_death_in_the_start_ended_mop(evidence):
    for fault in evidence.struck("kill_worker_in_the_start"):
        if fault["status"] != 1:
            yield f"MOP exited with {fault['status']} after the kill at {fault['at']:.2f}"


def no_old_code_outlived_a_deploy(evidence):
    for deploy in evidence.struck("deploy"):
        if deploy["status"] < 0:
            yield f"the deploy of release {deploy['release']} never ended"
    deploys = [deploy for deploy in evidence.struck("deploy") if deploy["status"] == 0]
    releases, last_work = {}, {}
    for record in evidence.records:
        if record["what"] == "born":
            releases[record["pid"]] = record["release"]
        if record["pid"] in releases and record["what"] != "stopped":
            last_work[record["worker"], releases[record["pid"]]] = record["at"]
    for (worker, release), at in last_work.items():
        if newer := [one["release"] for one in deploys if one["release"] > release and one["until"] < at]:
            yield f"{worker} ran release {release} at {at:.2f}, after the deploy of {newer[0]}"


def the_parent_stayed_level(evidence):
    for resource, allowed in ALLOWED_GROWTH.items():
        early, late = levels(evidence, resource)
        if late - early > allowed:
            yield f"its {resource} grew from {early:,.0f} to {late:,.0f}"


def no_internal_error_was_logged(evidence):
    yield from (line for line in evidence.log.splitlines() if "internal_error" in line)


def levels(evidence, resource):
    """A high level of the longest-lived parent early on, and a usual one in its last quarter.

    High, because a replica that happens to be down would make a whole crew look like growth. Early is its first
    quarter, or until it has seen a join and a large run through, which in a short soak an outage can put off.
    """
    life = evidence.longest_life() or [{"at": 0, resource: 0}]
    quarter = max(len(life) // 4, 1)
    warm = max(
        next((record["at"] for record in evidence.select(what) if record["at"] > life[0]["at"]), 0)
        for what in ("joined", "hauled")
    )
    early = life[: max(quarter, sum(sample["at"] <= warm for sample in life))]
    return tuple(
        sorted(sample[resource] for sample in samples)[int(share * (len(samples) - 1))]
        for samples, share in zip((early, life[-quarter:]), _SHARES_BELOW[resource], strict=True)
    )

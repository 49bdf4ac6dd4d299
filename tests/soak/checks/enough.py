"""Whether enough work and enough faults happened for the other checks to mean something."""

from soak.checks import compute, runs

_LEAST_FAULTS_ON_ONE_PARENT = 12


def _records(what, **fields):
    return lambda evidence: evidence.select(what, **fields)


def _joins_across_a_kill(evidence):
    kills = [fault["at"] for fault in evidence.faults if fault["kind"].startswith("kill_")]
    joins = evidence.by_run("joined")
    surveys = (run for run in evidence.select("accepted", route="survey") if run["run"] in joins)
    return [run for run in surveys if any(run["at"] < at < joins[run["run"]][0]["at"] for at in kills)]


def _batches_of_several(evidence):
    return [batch for batch in evidence.select("batch") if len(batch["items"]) > 1]


def _cancels_under_way(evidence):
    begun = evidence.by_run("went_on")
    return [cancel for cancel in evidence.select("cancelled", was_going=True) if cancel["run"] in begun]


def _resumptions(evidence):
    return [record for record, saved, is_promised in runs.resumptions(evidence) if saved and is_promised]


def _orphanings(evidence):
    return [fault for fault in evidence.struck("kill_parent_and_keepers") if fault["orphaned"]]


# How to find each, and how many a minute must have: a fifth or less of the usual number.
# The need is rounded down, so what depends on where the faults fall is asked only of a longer soak.
WORK = {
    "runs": (_records("accepted"), 60),
    "writes": (_records("stored"), 120),
    "events": (_records("heard"), 60),
    "actions": (_records("answered"), 60),
    "cron slots": (_records("cron"), 6),
    "orphans": (_records("spawned"), 12),
    "joins": (_records("joined"), 3),
    "joins across a kill": (_joins_across_a_kill, 0.5),
    "tolerated parts": (_records("aborted"), 0.2),
    "batches of steps": (_batches_of_several, 3),
    "batches of actions": (_records("predicted"), 6),
    "tries after a failed batch": (lambda evidence: list(runs.tries_after_a_spoiled_batch(evidence)), 0.5),
    "cancels": (_records("cancelled", was_going=True), 2),
    "cancels of runs under way": (_cancels_under_way, 0.9),
    "checkpoints": (_records("round"), 15),
    "resumptions": (_resumptions, 0.5),
    "programs' results": (_records("converted"), 1),
    "programs that a deploy waited for": (
        lambda evidence: runs.steps_overtaken(evidence, step="timed"),
        0.1,
    ),
    "programs that a deploy interrupted": (
        lambda evidence: runs.steps_overtaken(evidence, step="untimed"),
        0.1,
    ),
    "whole deploys": (
        lambda evidence: [one for one in evidence.struck("deploy") if one["status"] == 0],
        0.08,
    ),
    "forks of a template": (compute.forks, 4),
    "templates outlived": (compute.templates_outlived, 0.1),
    "replicas added": (_records("born", worker="model", replica=1), 0.9),
    "replicas removed": (lambda evidence: list(compute.removals(evidence)), 0.3),
    "large calls": (_records("large_answered"), 1),
    "large writes": (_records("large_stored"), 1),
    "large runs": (_records("hauled"), 1),
    "refusals by a full disk": (_records("refused"), 1),
    "kills that orphaned programs": (_orphanings, 0.2),
}


def enough_happened(evidence):
    for name, (find, per_minute) in WORK.items():
        if (count := len(find(evidence))) < (least := int(per_minute * evidence.seconds / 60)):
            yield f"only {count} {name}, where {least} are needed"
    for kind in sorted(evidence.planned - {fault["kind"] for fault in evidence.faults}):
        yield f"{kind} never struck"
    if not any(record["edition"] for record in evidence.select("born")):
        yield "no worker ever saw an edit of the configuration"
    life = [sample["at"] for sample in evidence.longest_life()] or [0]
    endured = sum(life[0] < fault["at"] < life[-1] for fault in evidence.faults)
    if life[-1] - life[0] < evidence.seconds / 3 or endured < _LEAST_FAULTS_ON_ONE_PARENT:
        yield f"no parent lived through more than {life[-1] - life[0]:.0f} s and {endured} faults"

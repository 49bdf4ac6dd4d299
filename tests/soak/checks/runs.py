"""Runs, with their joins, batches, cancels, checkpoints and programs."""

from collections import defaultdict

STEPS = {"prepare", "notify", "finish"}
LARGEST_BATCH = 4
WHOLE_OUTPUT = "half whole"
_LAST_RECORDS = {"survey": "joined", "simulate": "simulated", "convert": "converted"}


def every_accepted_run_ended(evidence):
    seen = defaultdict(set)
    for record in evidence.select("step"):
        seen[record["run"]].add(record["step"])
    for what in _LAST_RECORDS.values():
        for run in evidence.by_run(what):
            seen[run].add(what)
    needed = {"order": STEPS} | {route: {what} for route, what in _LAST_RECORDS.items()}
    statuses = evidence.read_back("runs")
    for run, route in ((record["run"], record["route"]) for record in evidence.select("accepted")):
        if missing := needed.get(route, set()) - seen[run]:
            yield f"run {run} never got through {', '.join(sorted(missing))}"
        elif statuses.get(run) not in (("done", "cancelled") if route == "doomed" else ("done",)):
            yield f"run {run} got through its steps, but its status is {statuses.get(run)}"


def every_join_had_its_parts_results(evidence):
    """All of them, in order, with None for a tolerated failure and for nothing else."""
    aborted = {record["item"] for record in evidence.select("aborted")}
    joins = evidence.by_run("joined")
    for run in evidence.select("accepted", route="survey"):
        items = [f"{run['run']}:{place}" for place in range(run["width"])]
        listed = [None if item in aborted else item[::-1].upper() for item in items]
        for join in joins.get(run["run"], []):
            if join["results"] != {"listed": listed, "counted": len(items)}:
                yield f"run {run['run']} of {len(items)} parts joined {join['results']}"


def batches_kept_their_items_apart(evidence):
    for call in evidence.select("predicted"):
        if call["size"] > LARGEST_BATCH:
            yield f"a batch of actions had {call['size']} items"
    for batch in evidence.select("batch"):
        if len(batch["items"]) > LARGEST_BATCH:
            yield f"a batch of steps had {len(batch['items'])} items"
        for item, run in zip(batch["items"], batch["runs"], strict=True):
            token, place = item.split(":")
            if not (run.startswith(f"{token}@@") and run.endswith(f"[{place}]")):
                yield f"the item {item} was given as that of {run}"
    for item, spoiled, again in tries_after_a_spoiled_batch(evidence):
        spent = again["attempts"] != [spoiled["attempts"][spoiled["items"].index(item)]]
        if again["items"] != [item]:
            yield f"{item} was in a batch that failed, and then in another, of {len(again['items'])}"
        elif spent and not evidence.was_harmed("parts", spoiled["at"], again["at"]):
            yield f"{item} spent an attempt on a batch that failed"


def tries_after_a_spoiled_batch(evidence):
    """Each item with that batch and its next, unless MOP may have forgotten the first."""
    asked, spoiled = _times_asked(evidence), {}
    for batch in evidence.select("batch"):
        for item in batch["items"]:
            before, since = spoiled.pop(item, None), asked.get(item.partition(":")[0])
            if before and since and not evidence.may_have_repeated(since, batch["at"]):
                yield item, before, batch
            if batch["spoiled"] and len(batch["items"]) > 1:
                spoiled[item] = batch


def nothing_began_after_its_cancel(evidence):
    """A step's record comes some time after it began, so each rule finds its own proof that it began too late."""
    statuses = evidence.read_back("runs")
    for cancel in evidence.select("cancelled"):
        if (status := statuses.get(cancel["run"])) != ("cancelled" if cancel["was_going"] else "done"):
            yield f"the cancel of {cancel['run']} returned {cancel['was_going']}, but its status is {status}"
    cancelled = {record["run"]: record["at"] for record in evidence.select("cancelled", was_going=True)}
    held = {
        run["run"]: run["asked"] + (run["delay"] or 0) for run in evidence.select("accepted", route="doomed")
    }
    previous, first_ends = {}, {}
    for record in evidence.records:
        if record["what"] == "stage_ended":
            first_ends.setdefault((record["run"], record["stage"]), record["at"])
        elif record["what"] == "went_on" and (run := record["run"]) in cancelled:
            proofs = {
                "its delay had not passed": held[run],
                "the step before had not ended": first_ends.get((run, record["stage"] - 1), 0),
                "its process was still at something earlier": previous.get(record["pid"], 0),
            }
            if proof := next((proof for proof, at in proofs.items() if at > cancelled[run]), None):
                yield f"run {run} went on at stage {record['stage']}, though at its cancel {proof}"
        previous[record["pid"]] = record["at"]


def every_step_resumed_from_its_checkpoint(evidence):
    for record, saved, is_promised in resumptions(evidence):
        owner, number = record["resume"] or (record["run"], 0)
        if owner != record["run"] or number > saved + 1:
            yield f"run {record['run']} resumed from {record['resume']}, which it had never saved"
        elif is_promised and number < saved:
            yield f"run {record['run']} resumed from round {number}, but had saved round {saved}"


def resumptions(evidence):
    """Each attempt, with the run's furthest checkpoint that had returned, and whether that must have lasted."""
    asked, saved = _times_asked(evidence), defaultdict(int)
    for record in evidence.records:
        if record["what"] == "round":
            saved[record["run"]] = max(saved[record["run"]], record["saved"])
        elif record["what"] == "resumed":
            since = asked.get(record["run"], 0)
            is_promised = evidence.engine == "sqlite" or not evidence.may_have_repeated(since, record["at"])
            yield record, saved[record["run"]], is_promised


def no_deploy_spoiled_a_program(evidence):
    """A step with a timeout is waited for. One without is interrupted, and runs again at no cost."""
    for record in evidence.select("converted"):
        if record["outputs"] != [WHOLE_OUTPUT] * 2:
            yield f"run {record['run']} went on with {record['outputs']} from its programs"
    ends = evidence.by_run("program_ended")
    for stop in steps_overtaken(evidence):
        later = [
            end for end in ends.get(stop["run"], []) if end["step"] == stop["step"] and end["at"] > stop["at"]
        ]
        whole = next((end for end in later if end["output"] == WHOLE_OUTPUT), None)
        if not whole or evidence.was_harmed("programs", stop["at"], whole["at"]):
            continue
        if stop["step"] == "timed" and whole["pid"] != stop["pid"]:
            yield f"the program of run {stop['run']} was cut short within its step's timeout"
        elif whole["attempt"] > stop["attempt"]:
            yield f"run {stop['run']} spent an attempt on a deploy"


def steps_overtaken(evidence, **fields):
    """Those whose program was running when a deploy asked their worker to stop."""
    deploys = evidence.struck("deploy")
    stops = evidence.select("overtaken", **fields)
    return [stop for stop in stops if any(one["at"] < stop["at"] < one["until"] for one in deploys)]


def _times_asked(evidence):
    return {record["run"]: record["asked"] for record in evidence.select("accepted")}

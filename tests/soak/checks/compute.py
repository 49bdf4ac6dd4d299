"""Templates and autoscaling."""

from collections import Counter

MOST_REPLICAS, IDLE_TIMEOUT = 2, 1
_TIME_TO_TAKE_UP_A_RELOAD = 60  # one that a fault halts is left to the next


def replicas_came_from_their_template(evidence):
    births = forks(evidence)
    for birth in births:
        name, template = f"{birth['worker']}.{birth['replica']} (pid {birth['pid']})", birth["template"]
        if template["pid"] == birth["pid"]:
            yield f"{name} prepared for itself"
        elif template["edition"] != birth["edition"]:
            yield f"{name} has edition {birth['edition']}, and its template {template['edition']}"
    throws = Counter(birth["dice"] for birth in births)
    yield from (
        f"{times} replicas drew the random number {dice}" for dice, times in throws.items() if times > 1
    )


def forks(evidence):
    return [birth for birth in evidence.select("born") if "template" in birth]


def templates_outlived(evidence):
    """The kills of a template after which one of its replicas still worked."""
    kills = {fault["pid"]: fault["until"] for fault in evidence.struck("kill_template")}
    templates, outlived = {}, set()
    for record in evidence.records:
        if record["what"] == "born":
            templates[record["pid"]] = record.get("template", {}).get("pid")
        elif (template := templates.get(record["pid"])) in kills and record["at"] > kills[template] + 1:
            outlived.add(template)
    return outlived


def the_replicas_followed_the_work(evidence):
    for birth in evidence.select("born", worker="model"):
        if birth["replica"] >= MOST_REPLICAS:
            yield f"model.{birth['replica']} is past the most of {MOST_REPLICAS} replicas"
    for stop, idle in removals(evidence):
        if idle < IDLE_TIMEOUT:
            yield f"model.{stop['replica']} was removed at {stop['at']:.2f}, idle for only {idle:.2f} s"
    for rest in evidence.select("at_rest"):
        yield from (f"{process} stayed, with no work" for process in rest["models"])
        if rest["answer"] != "tser":
            yield "a call did not bring a replica back from zero"


def removals(evidence):
    """The model's stops that only the autoscaler can have caused, each with the time since its last work."""
    reloads = (one["at"] for one in evidence.struck("reload") if one["worker"] == "model")
    changes = [(at, at + _TIME_TO_TAKE_UP_A_RELOAD) for at in reloads]
    changes += [(one["at"], one["until"]) for one in evidence.struck("deploy")]
    changes += [(rest["at"], float("inf")) for rest in evidence.select("at_rest")]
    last_work = {}
    for record in (record for record in evidence.records if record["worker"] == "model"):
        at, since = record["at"], last_work.get(record["pid"])
        last_work[record["pid"]] = at
        if record["what"] == "stopped" and since and not record["is_outdated"]:
            was_changed = any(began <= at and since <= ended for began, ended in changes)
            if not was_changed and not evidence.was_harmed("model", since, at):
                yield record, at - since

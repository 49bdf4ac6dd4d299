"""Made-up evidence of a minute in which a little of everything happened, and nothing went wrong."""

import zlib

from soak.checks.runs import STEPS, WHOLE_OUTPUT
from soak.evidence import Evidence


def record(what, **fields):
    return {"what": what, "worker": "w", "replica": 0, "pid": 100, "at": 20} | fields


def fault(kind, at, **seen):
    return {"kind": kind, "at": at, "until": at + 1, "worker": None} | seen


def flawless():
    records = [record("launched", worker=None, pid=0, wall=999), _born()]
    for part in (_plain_work, _fan_outs, _cancels, _long_steps, _large_values, _model):
        records += part()
    statuses = {run["run"]: "done" for run in records if run["what"] == "accepted"}
    records.append(record("read_back", runs=statuses | dict.fromkeys(["d1", "held"], "cancelled")))
    records.append(record("at_rest", worker=None, pid=0, at=61, models=[], answer="tser", takes_a_write=True))
    faults = [
        fault("kill_parent_and_keepers", 0, orphaned=2, left=[]),
        fault("kill_worker_in_the_start", 1, status=1, left=[]),
        fault("deploy", 10, release=1, status=0),
        fault("fill_disk", 20),
        fault("kill_template", 30, pid=50),
        *(fault(kind, at) for at in range(0, 60, 3) for kind in ("kill_worker", "reload")),
    ]
    samples = [{"at": at, "pid": 1, "memory": 30 * 2**20, "descriptors": 90} for at in range(60)]
    return Evidence("sqlite", 60, {"kill_worker", "reload"}, faults, samples, records, log="", survivors=[])


def _born(**fields):
    return record("born", alone=True, edition=1, release=1, **fields)


def _accepted(run, route, **fields):
    return record("accepted", run=run, route=route, asked=19, **fields)


def _plain_work():
    numbers = range(1, 200)
    yield record("accepted", run="r0", route="early", asked=3, at=3)
    for n in numbers:
        yield from (_accepted(f"r{n}", "order"), record("stored", key=f"k{n}", value=n))
        yield from (record("step", run=f"r{n}", step=step) for step in sorted(STEPS))
        yield from (record("counted", count=n), record("heard"), record("spawned"))
        yield record("answered", asked="tea", answer="aet")
    yield from (record("cron", wall=slot + 0.01) for slot in range(1000, 1060, 2))
    yield record("refused", error="Unavailable")
    yield record("read_back", store={f"k{n}": n for n in numbers} | {"count": numbers[-1]})


def _fan_outs():
    """In each, the part in the middle fails, and so does the first batch of the other two."""
    for run in ("s0", "s1", "s2", "s3"):
        yield from (_accepted(run, "survey", width=3), record("aborted", item=f"{run}:1"))
        for places in ([0, 2], [0], [2]):
            items, runs = (
                [form.format(run, place) for place in places] for form in ("{}:{}", "{}@@item[{}]")
            )
            yield record("batch", items=items, runs=runs, attempts=[1] * len(places), spoiled=len(places) > 1)
        listed = [f"0:{run[1]}S", None, f"2:{run[1]}S"]
        yield record("joined", run=run, at=22, results={"listed": listed, "counted": 3})


def _cancels():
    yield from (_accepted("held", "doomed", delay=5), record("cancelled", run="held", was_going=True))
    yield from (_accepted("d1", "doomed", delay=None), record("cancelled", run="d1", was_going=True))
    # The step had begun, though its record comes after the cancel's.
    yield from (record(what, run="d1", stage=0, at=21) for what in ("went_on", "stage_ended"))


def _long_steps():
    yield from (_accepted("m", "simulate"), record("resumed", run="m", resume=None))
    yield from (record("round", run=run, saved=number) for run in "mnop" for number in range(4))
    yield from (record("resumed", run="m", resume=["m", 3]), record("simulated", run="m"))
    yield _accepted("c", "convert")
    for step, outputs in {"timed": [WHOLE_OUTPUT], "untimed": ["half ", WHOLE_OUTPUT]}.items():
        yield record("overtaken", run="c", step=step, attempt=1, at=10.5)
        yield from (record("program_ended", run="c", step=step, attempt=1, output=one) for one in outputs)
    yield record("converted", run="c", outputs=[WHOLE_OUTPUT] * 2)


def _large_values():
    sent, stamped = zlib.crc32(b"value"), zlib.crc32(b"value!")
    yield record("large_answered", sent=sent, checksum=stamped)
    yield from (_accepted("h", "haul", checksum=sent), record("hauled", run="h", checksum=stamped))
    for checksum in (1, 2):
        yield from (
            record(what, checksum=checksum) for what in ("large_offered", "large_stored", "large_read")
        )


def _model():
    for number in range(4):
        own = {"worker": "model", "replica": number % 2, "pid": 200 + number}
        yield _born(**own, template={"pid": 50, "edition": 1}, dice=number / 10)
        yield from (record("predicted", **own, at=40, size=4) for _ in range(2))
        yield record("stopped", **own, at=41.5, is_outdated=False)

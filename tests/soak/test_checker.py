"""Each fault is planted in the evidence of a flawless soak, and must fail its own check alone."""

import pytest

from soak import checker
from soak.evidence import Evidence, read_records


def record(what, **fields):
    return {"what": what, "worker": "w", "replica": 0, "pid": 100} | fields


@pytest.fixture
def evidence():
    numbers = range(1, 200)
    records = [record("born", alone=True, edition=1)]
    for n in numbers:
        records += [record("accepted", run=f"r{n}"), record("stored", key=f"k{n}", value=n)]
        records += [record("step", run=f"r{n}", step=step) for step in sorted(checker.STEPS)]
        records += [record("counted", count=n), record("heard"), record("answered"), record("spawned")]
    records += [record("cron", wall=slot + 0.01) for slot in range(1000, 1060, 2)]
    store = {f"k{n}": n for n in numbers} | {"count": numbers[-1]}
    records.append(record("read_back", store=store, runs={f"r{n}": "done" for n in numbers}))
    faults = [{"kind": kind, "at": at} for at in range(0, 60, 3) for kind in ("kill_worker", "reload")]
    samples = [{"at": at, "pid": 1, "memory": 30 * 2**20, "descriptors": 90} for at in range(60)]
    return Evidence(60, {"kill_worker", "reload"}, faults, samples, records, log="", survivors=[])


def drop(what, **fields):
    def plant(evidence):
        for found in evidence.select(what, **fields):
            evidence.records.remove(found)

    return plant


def add(what, **fields):
    return lambda evidence: evidence.records.append(record(what, **fields))


def read_back(part, **entries):
    return lambda evidence: evidence.select("read_back")[0][part].update(entries)


def rise(field, per_second):
    def plant(evidence):
        for sample in evidence.samples:
            sample[field] += int(sample["at"] * per_second)

    return plant


PLANTS = {
    "every_accepted_run_ended": {
        "last step lost": drop("step", run="r7", step="finish"),
        "detached step lost": drop("step", run="r7", step="notify"),
        "outcome lost": read_back("runs", r7="running"),
    },
    "every_acknowledged_write_is_there": {
        "key lost": add("stored", key="gone", value=1),
        "value changed": read_back("store", k7=8),
        "last increment lost": read_back("store", count=198),
        "earlier increment lost": add("counted", count=7),
    },
    "no_cron_slot_ran_twice": {
        "at once": add("cron", wall=1030.01),
        "after a restart": add("cron", wall=1031.5),
        "the first slot": add("cron", wall=1001),
    },
    "no_replica_had_two_live_processes": {
        "lock still held": add("born", pid=101, alone=False, edition=1),
        "old process still works": add("heard", pid=99),
    },
    "no_process_is_left": {"survivor": lambda evidence: evidence.survivors.append("pid 99 (sleep)")},
    "the_parent_stayed_level": {
        "memory leaks": rise("memory", 150_000),
        "descriptors leak": rise("descriptors", 1),
    },
    "no_internal_error_was_logged": {
        "logged": lambda evidence: setattr(evidence, "log", '{"event": "internal_error"}\n'),
    },
    "enough_happened": {
        **{f"nothing {what}": drop(what) for what in checker.LEAST_PER_SECOND},
        "a kind of fault missing": lambda evidence: evidence.planned.add("kill_broker"),
        "few faults": lambda evidence: setattr(evidence, "faults", evidence.faults[:6]),
        "no edit arrived": lambda evidence: evidence.records[0].update(edition=0),
        "only short-lived parents": rise("pid", 0.1),
        "no samples": lambda evidence: evidence.samples.clear(),
    },
}


def test_a_flawless_soak_passes(evidence):
    assert checker.problems(evidence) == {}


def test_every_check_has_a_plant():
    assert list(PLANTS) == [check.__name__ for check in checker.CHECKS]


@pytest.mark.parametrize(("check", "name"), [(check, name) for check in PLANTS for name in PLANTS[check]])
def test_a_planted_fault_is_caught(evidence, check, name):
    PLANTS[check][name](evidence)
    assert list(checker.problems(evidence)) == [check]


def test_a_late_cron_run_may_fill_a_recent_empty_slot_once(evidence):
    evidence.select("cron", wall=1028.01)[0]["wall"] = 1031
    assert checker.problems(evidence) == {}
    add("cron", wall=1033)(evidence)
    assert list(checker.problems(evidence)) == ["no_cron_slot_ran_twice"]


def test_a_slot_missed_long_ago_excuses_nothing(evidence):
    evidence.select("cron", wall=1004.01)[0]["wall"] = 1051
    assert list(checker.problems(evidence)) == ["no_cron_slot_ran_twice"]


def test_a_record_cut_short_by_a_kill_does_not_hide_the_next(tmp_path):
    (tmp_path / "marks").write_text('{"what": "sto{"what": "heard"}\n{"what": "acc')
    assert read_records(tmp_path) == [{"what": "heard"}]

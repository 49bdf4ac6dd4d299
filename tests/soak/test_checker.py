"""Each fault is planted in the evidence of a flawless soak, and must fail its own check alone."""

import pytest

from soak import checker
from soak.checks.enough import WORK
from soak.evidence import Records
from soak.flawless import fault, flawless, record


@pytest.fixture
def evidence():
    return flawless()


def drop(what, **fields):
    def plant(evidence):
        for found in evidence.select(what, **fields):
            evidence.records.remove(found)

    return plant


def add(what, **fields):
    return lambda evidence: evidence.records.append(record(what, **fields))


def change(what, where=(), **fields):
    return lambda evidence: evidence.select(what, **dict(where))[-1].update(fields)


def change_fault(kind, **fields):
    return lambda evidence: evidence.struck(kind)[0].update(fields)


def read_back(part, **entries):
    return add("read_back", **{part: entries})


def rise(field, per_second):
    def plant(evidence):
        for sample in evidence.samples:
            sample[field] += int(sample["at"] * per_second)

    return plant


def keep_few_faults(evidence):
    del evidence.faults[-34:]


def undo_the_edits(evidence):
    for birth in evidence.select("born"):
        birth["edition"] = birth.get("template", {})["edition"] = 0


PLANTS = {
    "every_accepted_run_ended": {
        "last step lost": drop("step", run="r7", step="finish"),
        "detached step lost": drop("step", run="r7", step="notify"),
        "outcome lost": read_back("runs", r7="running"),
        "never joined": drop("joined", run="s3"),
        "a long step never ended": drop("simulated"),
        "cancelled by nobody": read_back("runs", r7="cancelled"),
    },
    "every_join_had_its_parts_results": {
        "a result missing": change("joined", results={"listed": ["0:3S", None], "counted": 3}),
        "out of order": change("joined", results={"listed": ["2:3S", None, "0:3S"], "counted": 3}),
        "a good part taken as failed": change(
            "joined", results={"listed": [None, None, "2:3S"], "counted": 3}
        ),
        "a branch missing": change("joined", results={"listed": ["0:3S", None, "2:3S"]}),
        "a repeat that differs": add("joined", run="s3", results={"listed": [], "counted": 0}),
    },
    "batches_kept_their_items_apart": {
        "too many actions": change("predicted", size=5),
        "too many steps": add("batch", items=["x:0"] * 5, runs=["x@@item[0]"] * 5, spoiled=False),
        "another part's step": change("batch", runs=["s3@@item[0]"]),
        "not tried alone": change(
            "batch", items=["s3:2", "x:0"], runs=["s3@@item[2]", "x@@item[0]"], attempts=[1, 1]
        ),
        "an attempt spent": change("batch", attempts=[2]),
    },
    "nothing_began_after_its_cancel": {
        "the cancel forgotten": read_back("runs", d1="done"),
        "cancelled though it had ended": add("cancelled", run="held", was_going=False),
        "a held run began": add("went_on", run="held", stage=0, at=22, worker=None, pid=7),
        "a result not dropped": add("went_on", run="d1", stage=1, at=22, worker=None, pid=7),
        "a waiting step began, or one passed a checkpoint": lambda evidence: evidence.records.extend(
            record("went_on", run="d1", stage=0, at=at) for at in (21, 22)
        ),
    },
    "every_step_resumed_from_its_checkpoint": {
        "lost": change("resumed", resume=None),
        "an older one": change("resumed", resume=["m", 2]),
        "another run's": change("resumed", resume=["n", 3]),
        "one never saved": change("resumed", resume=["m", 5]),
    },
    "no_deploy_spoiled_a_program": {
        "half an output passed on": change("converted", outputs=["half whole", "half "]),
        "not waited for": change("program_ended", {"step": "timed"}, worker=None, pid=7),
        "an attempt spent": change("program_ended", {"step": "untimed"}, attempt=2),
    },
    "every_acknowledged_write_is_there": {
        "key lost": add("stored", key="gone", value=1),
        "value changed": read_back("store", k7=8),
        "last increment lost": read_back("store", count=198),
        "earlier increment lost": add("counted", count=7),
    },
    "every_caller_got_its_own_answer": {"another's": change("answered", answer="else")},
    "large_values_came_back_whole": {
        "an answer changed": change("large_answered", checksum=1),
        "a payload changed": change("hauled", checksum=1),
        "an older value": change("large_read", checksum=1),
        "the key lost": change("large_read", checksum=None),
    },
    "a_full_disk_only_refused_and_passed": {
        "another error": change("refused", error="Invalid"),
        "space leaks": add("refused", error="Unavailable", at=59),
        "slow to recover": change("stored", at=200),
        "never recovers": change("at_rest", takes_a_write=False),
    },
    "replicas_came_from_their_template": {
        "prepared anew": change("born", {"pid": 203}, template={"pid": 203, "edition": 1}),
        "an old template": change("born", {"pid": 203}, template={"pid": 50, "edition": 0}),
        "the same random numbers": change("born", {"pid": 203}, dice=0.0),
    },
    "the_replicas_followed_the_work": {
        "too many": add("born", worker="model", replica=2, pid=300, alone=True, edition=1, release=1),
        "removed too soon": change("stopped", at=40.5),
        "never removed": change("at_rest", models=["pid 99 (mop: shop/model.0)"]),
        "not woken": change("at_rest", answer=None),
    },
    "no_cron_slot_ran_twice": {
        "at once": add("cron", wall=1030.01),
        "after a restart": add("cron", wall=1031.5),
        "the first slot": add("cron", wall=1001),
    },
    "no_replica_had_two_live_processes": {
        "lock still held": add("born", pid=101, alone=False, edition=1, release=1),
        "old process still works": add("heard", pid=99),
    },
    "no_process_is_left": {
        "survivor": lambda evidence: evidence.survivors.append("pid 99 (sleep)"),
        "beside the next MOP": change_fault("kill_parent_and_keepers", left=["pid 99 (sleep)"]),
    },
    "a_death_in_the_start_ended_mop": {"as a success": change_fault("kill_worker_in_the_start", status=0)},
    "no_old_code_outlived_a_deploy": {
        "an old template's code": change("born", {"pid": 203}, release=0),
        "a deploy hung": change_fault("deploy", status=-9),
    },
    "the_parent_stayed_level": {
        "memory leaks": rise("memory", 150_000),
        "descriptors leak": rise("descriptors", 1),
    },
    "no_internal_error_was_logged": {
        "logged": lambda evidence: setattr(evidence, "log", '{"event": "internal_error"}\n'),
    },
    "enough_happened": {
        **{f"nothing {what}": drop(what) for what in ("stored", "heard", "answered", "cron", "spawned")},
        "a kind of fault missing": lambda evidence: evidence.planned.add("kill_broker"),
        "few faults": keep_few_faults,
        "no edit arrived": undo_the_edits,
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


def test_a_longer_soak_needs_more_of_everything(evidence):
    assert [name for name, (find, _) in WORK.items() if not find(evidence)] == []
    evidence.seconds = 3600
    lacking = "\n".join(checker.problems(evidence)["enough_happened"])
    assert [name for name in WORK if f" {name}, where" not in lacking] == []


@pytest.mark.parametrize(
    ("engine", "kind", "at", "is_excused"),
    [
        ("sqlite", "kill_parent", 20, False),
        ("rabbitmq", "kill_parent", 20, True),
        ("rabbitmq", "freeze_broker", 20, True),
        ("rabbitmq", "kill_broker", 1, False),
        ("rabbitmq", "kill_worker", 20, False),
    ],
)
def test_only_an_outage_on_rabbitmq_excuses_a_lost_checkpoint(evidence, engine, kind, at, is_excused):
    evidence.engine = engine
    evidence.faults.append(fault(kind, at))
    change("resumed", resume=None)(evidence)
    assert bool(checker.problems(evidence)) != is_excused


def test_a_large_write_that_raised_may_take_effect(evidence):
    add("large_offered", checksum=3)(evidence)
    add("large_read", checksum=3)(evidence)
    assert checker.problems(evidence) == {}


def test_the_first_run_of_a_schedule_may_be_a_late_one(evidence):
    evidence.select("cron")[0]["wall"] = 1002.005
    assert checker.problems(evidence) == {}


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
    records = Records(tmp_path)
    assert records.read() == [{"what": "heard"}]
    with open(tmp_path / "marks", "a") as marks:
        marks.write('epted"}\n')
    assert records.read() == [{"what": "heard"}, {"what": "accepted"}]

from itertools import pairwise
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mop.core.backoff import Backoff, RestartBudget
from mop.core.health import Health, is_computing
from mop.core.order import gone_too_soon, groups, longest_stop, start_rank, stop_rank
from mop.core.policy import Policy, Tier


@given(st.integers())
def test_delays_start_at_nothing_and_double_up_to_thirty_seconds(seed):
    backoff = Backoff(Random(seed))
    delays = [backoff.failed(now) for now in range(2000)]
    assert delays[0] == 0
    assert 0.1 <= delays[1] <= 0.125
    assert delays == sorted(delays)
    assert all(1.6 <= later / earlier <= 2.5 for earlier, later in pairwise(delays[1:9]))
    assert delays[-1] == 30


def test_only_a_full_minute_of_health_ends_a_crash_loop():
    backoff = Backoff(Random(0))
    backoff.failed(0)
    assert not backoff.crash_looping(0)
    backoff.failed(1)
    backoff.healthy(2)
    backoff.unhealthy(50)
    backoff.healthy(55)
    assert backoff.crash_looping(114)
    assert not backoff.crash_looping(115)
    assert backoff.failed(116) == 0


@given(st.lists(st.floats(0, 200), min_size=1), st.integers(0, 5))
def test_the_budget_counts_the_restarts_within_the_window(gaps, allowed):
    budget, times = RestartBudget(), [0]
    for gap in gaps:
        times.append(times[-1] + gap)
        recent = sum(time >= times[-1] - 300 for time in times[1:])
        assert budget.spend(times[-1], allowed, 300) == (recent <= allowed)


@given(st.lists(st.sampled_from(["pass", "fail", "silent", "busy"])))
def test_failures_are_those_since_the_last_pass_and_busy_is_none(rounds):
    health, expected = Health(), 0
    for now, outcome in enumerate(rounds):
        health.ask(now)
        if outcome in ("pass", "fail"):
            health.answer(outcome == "pass", "")
        else:
            health.judge_silence(now, computing=outcome == "busy", timed_call=False, busy_timeout=1e9)
        expected = 0 if outcome == "pass" else expected + (outcome != "busy")
        assert (health.failures, health.busy) == (expected, outcome == "busy")


def test_a_busy_timeout_of_zero_counts_every_silence():
    health = Health()
    health.ask(0)
    health.judge_silence(0, computing=True, timed_call=False, busy_timeout=0)
    assert health.failures == 1


@pytest.mark.parametrize(
    ("after", "computing"),
    [
        pytest.param((True, 2.0, 10), True, id="computing"),
        pytest.param((True, 1.0, 10), True, id="starved of CPU"),
        pytest.param((False, 1.0, 10), False, id="asleep"),
        pytest.param((True, 1.02, 210), False, id="waiting for a deadlocked GIL"),
        pytest.param((False, 1.5, 20), True, id="computing between reads"),
    ],
)
def test_a_silent_thread_is_judged_by_its_context_switches(after, computing):
    assert is_computing({1: (False, 1.0, 10)}, {1: after}) == computing


def test_ties_in_stop_priority_go_by_descending_start_priority_and_admin_wraps_all():
    policies = {
        "db": Policy(start_priority=-5, stop_timeout=30),
        "web": Policy(stop_timeout=10),
        "mail": Policy(),
        "feed": Policy(start_priority=1, stop_priority=1, stop_timeout=1),
        "admin": Policy(tier=Tier.ADMIN, stop_timeout=5),
    }
    assert groups(policies, start_rank) == [["admin"], ["db"], ["feed"], ["web", "mail"]]
    assert groups(policies, stop_rank) == [["feed"], ["web", "mail"], ["db"], ["admin"]]
    assert longest_stop(policies) == 1 + 20 + 30 + 5
    assert gone_too_soon(policies) == [("feed", "web"), ("feed", "mail")]

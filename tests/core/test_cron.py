from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mop.core.cron import Cron, CronError
from mop.core.slots import MOST_COUNTED, due

PARIS, NEW_YORK, LORD_HOWE = map(ZoneInfo, ("Europe/Paris", "America/New_York", "Australia/Lord_Howe"))


def slots(text, zone, start, end):
    cron, instant = Cron.parse(text, zone), datetime.fromisoformat(start).replace(tzinfo=zone).timestamp() - 1
    found, last = [], datetime.fromisoformat(end).replace(tzinfo=zone).timestamp()
    while (instant := cron.next_after(instant)) < last:
        found.append(instant)
    return found


def shown(instants, zone, form):
    return [datetime.fromtimestamp(instant, zone).strftime(form) for instant in instants]


@pytest.mark.parametrize(
    ("text", "days_of_january_2027"),
    [
        ("0 0 6 * * ?", range(1, 32)),
        ("@daily", range(1, 32)),
        ("0 6 5-5 * *", [5]),
        ("0 6 * * SUN-SUN", [3, 10, 17, 24, 31]),
        ("0 6 * * 7", [3, 10, 17, 24, 31]),
        ("0 6 * jan sat-sun", [2, 3, 9, 10, 16, 17, 23, 24, 30, 31]),
        ("0 6 * * 6-7", [2, 3, 9, 10, 16, 17, 23, 24, 30, 31]),
        ("0 6 L * *", [31]),
        ("0 6 1,L * *", [1, 31]),
        ("0 6 16W * *", [15]),
        ("0 6 * * 5L", [29]),
        ("0 6 * * FRIL", [29]),
        ("0 6 * * L5", [29]),
        ("0 6 * * MON#2", [11]),
        ("0 6 * * MON#2,FRI", [1, 8, 11, 15, 22, 29]),
        ("0 6 10/10 * *", [10, 20, 30]),
        pytest.param("0 6 13 * FRI", [1, 8, 13, 15, 22, 29], id="Unix takes either day field"),
        pytest.param("0 6 */2 * FRI", [1, 15, 29], id="Unix takes both if one is starred"),
        pytest.param("0 0 6 8-14 * FRI", [8], id="Spring takes both"),
    ],
)
def test_day_forms(text, days_of_january_2027):
    found = slots(text, UTC, "2027-01-01", "2027-02-01")
    assert list(map(int, shown(found, UTC, "%d"))) == list(days_of_january_2027)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0 30 2 *", "can never fire"),
        ("0 0 0 31 4 ?", "can never fire"),
        ("0 0 31W 4 *", "can never fire"),
        ("R * * * *", "'r' is no minute"),
        ("60 * * * *", "0 to 59"),
        ("* * * *", "4 fields"),
        ("0 0 0 * * ? 2027", "7 fields"),
        ("0 0 LW * *", "LW is not supported"),
        ("0 0 L-3 * *", "L-3 is not supported"),
        ("0 0 * * L", "ambiguous"),
        ("0 0 * * MON#6", "1 to 5"),
        ("0 22-2 * * *", "runs backwards"),
        ("*/90 * * * *", "does not fit"),
        ("*/0 * * * *", "does not fit"),
        ("@reboot", "@reboot is not supported"),
    ],
)
def test_a_form_that_would_be_misread_is_refused_by_name(text, message):
    with pytest.raises(CronError, match=message):
        Cron.parse(text, UTC)


@pytest.mark.parametrize(
    ("zone", "text", "usual", "after_the_gap"),
    [
        (PARIS, "30 2 * * *", "02:30", "03:00"),
        (NEW_YORK, "30 2 * * *", "02:30", "03:00"),
        (NEW_YORK, "30 1 * * *", "01:30", None),
        (LORD_HOWE, "15 2 * * *", "02:15", "02:30"),
        (LORD_HOWE, "45 1 * * *", "01:45", None),
    ],
)
def test_t2_a_fixed_time_runs_once_on_every_day_of_a_year(zone, text, usual, after_the_gap):
    found = slots(text, zone, "2027-01-01", "2028-01-01")
    assert len(found) == len(set(shown(found, zone, "%j"))) == 365
    expected = {usual: 364, after_the_gap: 1} if after_the_gap else {usual: 365}
    assert Counter(shown(found, zone, "%H:%M")) == expected


@pytest.mark.parametrize(
    ("zone", "text", "gap"),
    [(PARIS, "30 * * * *", 3600), (NEW_YORK, "0 * * * *", 3600), (LORD_HOWE, "*/30 * * * *", 1800)],
)
def test_t2_a_wildcard_hour_keeps_its_pace_through_a_year(zone, text, gap):
    found = slots(text, zone, "2027-01-01", "2028-01-01")
    assert {later - earlier for earlier, later in pairwise(found)} == {gap}


def test_fixed_times_inside_the_gap_become_one_run():
    found = slots("*/20 2,3 * * *", PARIS, "2027-03-28", "2027-03-29")
    assert shown(found, PARIS, "%H:%M") == ["03:00", "03:20", "03:40"]


changes = st.sampled_from(
    [(PARIS, 1806195600), (PARIS, 1824944400), (LORD_HOWE, 1806764400), (LORD_HOWE, 1822491000)]
)
texts = st.sampled_from(["*/7 * * * *", "30 2 * * *", "*/10 1-3 * * *", "15 */2 * * *", "*/20 * * * * *"])


@given(changes, texts, st.integers(-8000, 8000), st.floats(0, 1, exclude_max=True))
def test_the_next_slot_is_the_same_from_anywhere_before_it(change, text, offset, share):
    cron, start = Cron.parse(text, change[0]), change[1] + offset
    slot = cron.next_after(start)
    assert slot > start
    assert cron.next_after(min(slot - 1, start + (slot - start) * share)) == slot


@given(st.integers(0, 10**8), st.sampled_from([0, 30, 3600]))
def test_only_the_latest_slot_runs_and_only_within_catch_up(late, catch_up):
    found = due(Cron.parse("* * * * *", UTC), 6000, 6000 + late, catch_up)
    assert found.latest == 6000 + late // 60 * 60
    assert found.run == (late % 60 <= max(catch_up, 1))
    assert min(found.missed, MOST_COUNTED + 1) == min(late // 60 + 1 - found.run, MOST_COUNTED + 1)


def test_the_nearest_weekday_to_a_day_that_a_month_lacks_is_no_slot():
    found = slots("0 0 31W * *", UTC, "2027-01-01", "2027-07-01")
    assert shown(found, UTC, "%m-%d") == ["01-29", "03-31", "05-31"]

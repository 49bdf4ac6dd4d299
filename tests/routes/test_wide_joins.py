"""What keeps a join of very many parts small in memory, and brief on the database's thread."""

import sqlite3
from random import Random

import numpy as np
import pytest

from ipc import codec
from mop.engines.lanes import LANES, lane_of
from mop.engines.sqlite import shapes_on_disk
from mop.route_model import advance, formats
from mop.route_model.fan import Fan
from mop.route_model.hops import EachHop, StepHop
from mop.route_model.results import Results
from mop.route_model.run import Run
from mop.state.schema import MIGRATIONS


def fan_over(count):
    payload = codec.encode([0] * count)
    return Fan(
        Run(2, "id", "r", (EachHop("s", (StepHop("s", "s"),), "", count, False),), payload, ""), payload
    )


@pytest.mark.parametrize("count", [0, 1, 1023, 1024, 1025, 5000])
@pytest.mark.parametrize("oddity", ["none", "a tolerated part", "an array"])
def test_results_that_come_in_any_order_are_joined_in_that_of_their_parts(count, oddity):
    chance, values = Random(count), [f"result {index}" for index in range(count)]
    if count and oddity != "none":
        values[chance.randrange(count)] = np.arange(500) if oddity == "an array" else None
    results = Results(fan_over(count))
    for index in chance.sample(range(count), count):
        if values[index] is not None:
            results.add(index, codec.encode(values[index]))
    np.testing.assert_equal(codec.decode(results.joined()), values)


def test_results_that_wait_to_be_deleted_are_not_those_of_the_next_join_of_their_row():
    db, fan = sqlite3.connect(":memory:"), fan_over(1000)
    db.executescript("".join(MIGRATIONS))

    def end(index, value):
        shapes_on_disk.note_ends(db, [advance.succeed(fan.part("7", index, b"").run, codec.encode(value))])

    for index in range(1000):
        end(index, "old")
    shapes_on_disk.forget_in_steps(db, 7)
    end(0, "new")
    steps, has_more = 0, True
    while has_more:
        assert shapes_on_disk.results_after(db, 7, 0)[0] == [(0, codec.encode("new"))]
        steps, has_more = steps + 1, shapes_on_disk.delete_some_joined(db)
    assert steps > 3
    assert db.execute("SELECT count(*) FROM results").fetchone() == (1,)


@pytest.mark.parametrize(("count", "stored_lane"), [(256, 1), (257, 6)])
def test_a_stored_part_keeps_the_lane_of_its_fan_outs_width(count, stored_lane):
    part = formats.read(Run, formats.write(fan_over(count).part("7", 0, b"").run))
    assert LANES.index(lane_of(part)) == stored_lane

import pytest

from soak import checker
from soak.plan import plan
from soak.run import soak
from soak.servers import ENGINES
from soak.summary import summary


@pytest.mark.parametrize("engine", ENGINES)
def test_a_minute_of_chaos_loses_nothing(tmp_path, engine):
    with soak(tmp_path / "shop", engine, seed=1, seconds=60) as evidence:
        problems = checker.problems(evidence)
        assert not problems, f"{summary(evidence, problems)}\nThe evidence is in {tmp_path}"


def test_the_seed_decides_the_plan():
    assert plan(1, 60, "rabbitmq") == plan(1, 60, "rabbitmq") != plan(2, 60, "rabbitmq")

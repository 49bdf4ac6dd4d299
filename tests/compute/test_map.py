import asyncio
import itertools
import time

import pytest
from support import until
from support.app import App

import mop

CONFIG = """
workers.w = { target = "app:W", replicas = 2, work_timeout = 2 }
workers.boss.target = "app:Boss"
"""
CODE = """
class W(mop.Worker):
    @mop.action
    def square(self, n): return n * n
    @mop.action
    def pid(self, seconds): time.sleep(seconds); return os.getpid()
    @mop.action
    def fate(self, item):
        tag, n = item
        mark(tag, n=n)
        if n == "raise": raise ValueError("bad item")
        if n == "die": os.kill(os.getpid(), 9)
        if n == "hang": self.wait(60); os._exit(1)
        if n == "object": return object()
        if n == "slow": time.sleep(0.05)
        return n
    @mop.action(batch=16)
    def sizes(self, items): time.sleep(0.005); return [(item, len(items)) for item in items]
    @mop.action(concurrency=50)
    async def meet(self, n):
        self.inside = getattr(self, "inside", 0) + 1
        await asyncio.sleep(0.02)
        self.inside -= 1
        return self.inside
class Boss(mop.Worker):
    @mop.action
    def total(self, count): return sum(self.map("w", "square", range(count)))
    @mop.action
    def itself(self): return list(self.map("boss", "total", [1]))
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    app = App(tmp_path_factory.mktemp("map") / "shop")
    try:
        yield app.start(CONFIG, CODE)
    finally:
        app.tear_down()


def test_results_come_in_order_from_every_replica(app):
    client = app.client
    assert list(client.map("w", "square", range(20_000))) == [n * n for n in range(20_000)]
    assert list(client.map("w", "square", [])) == []
    until(lambda: all(one["state"] == "running" for one in app.replicas("w")))
    assert len(set(client.map("w", "pid", [0.02] * 12))) == 2
    assert client.call("boss", "total", {"count": 1000}) == sum(n * n for n in range(1000))

    async def awaited():
        return [result async for result in client.aio.map("w", "square", iter(range(3000)))]

    assert asyncio.run(awaited()) == [n * n for n in range(3000)]


def test_items_are_read_lazily_and_leaving_withdraws_the_rest(app):
    source = itertools.count()
    assert list(itertools.islice(app.client.map("w", "square", source), 3000))[-1] == 2999**2
    assert next(source) < 30_000
    for _ in app.client.map("w", "fate", [("left", "slow")] * 200):
        if len(app.marks("left")) > 4:
            break
    list(app.client.map("w", "pid", [0.06] * 4))  # behind whatever was still queued
    assert len(app.marks("left")) < 14


@pytest.mark.parametrize(
    ("fate", "cause"),
    [
        ("raise", "ValueError: bad item"),
        ("die", "cut short.*SIGKILL"),
        ("hang", "longer than 2"),
        ("object", "builtins.object"),
    ],
)
def test_an_error_is_at_its_place_and_nothing_runs_twice(app, fate, cause):
    numbers = [*range(1500), fate, *range(1500, 2000)]
    results = list(app.client.map("w", "fate", [(fate, n) for n in numbers], return_errors=True))
    error = results.pop(1500)
    assert (type(error), error.index, results) == (mop.RemoteError, 1500, list(range(2000)))
    assert sorted(str(mark["n"]) for mark in app.marks(fate)) == sorted(map(str, numbers))
    with pytest.raises(mop.RemoteError, match=cause):
        raise error


def test_by_default_it_raises_after_the_results_before(app):
    results = []
    with pytest.raises(mop.RemoteError, match="bad item") as raised:
        results.extend(
            app.client.map("w", "fate", [("first", n) for n in [*range(700), "raise", 1, "raise"]])
        )
    assert (results, raised.value.index) == (list(range(700)), 700)


def test_a_slow_source_is_not_read_while_a_result_is_ready(app):
    def slow():
        for number in range(8):
            until(lambda number=number: len(app.marks("slow source")) >= number)
            time.sleep(0.15)
            lags.append(number - len(results))
            yield "slow source", number

    lags, results = [], []
    for result in app.client.map("w", "fate", slow()):
        results.append(result)
    assert results == list(range(8)) and max(lags) <= 2


def test_mistakes_and_timeouts_are_named(app):
    def broken():
        yield 3
        raise KeyError("the source")

    client = app.client
    for results, before, error, cause in [
        (client.map("w", "square", [2, object()]), [4], mop.Invalid, "builtins.object"),
        (client.map("w", "square", broken()), [9], KeyError, "the source"),
        (client.map("w", "cube", [1]), [], mop.NotFound, "no action named 'cube'"),
        (client.map("w", "pid", [0.5], timeout=0.1), [], mop.Timeout, "did not end within 0.1 s"),
    ]:
        assert list(itertools.islice(results, len(before))) == before
        with pytest.raises(error, match=cause):
            next(results)
    with pytest.raises(mop.RemoteError, match="Deadlock"):
        client.call("boss", "itself")


def test_it_fills_batches_and_overlaps(app):
    items, sizes = zip(*app.client.map("w", "sizes", range(500)), strict=True)
    assert (items, max(sizes)) == (tuple(range(500)), 16)
    assert max(app.client.map("w", "meet", range(400))) == 49


def test_in_a_harness():
    class Mapper(mop.Worker):
        @mop.action(batch=2)
        def sizes(self, items):
            return [len(items) if item else ValueError("empty") for item in items]

        @mop.action
        def spread(self, count):
            return [repr(one)[:11] for one in self.map("other", "invert", range(count), return_errors=True)]

    with mop.testing.harness(Mapper, actions={"other.invert": lambda n: 1 / n}) as h:
        assert h.call("spread", count=3) == ["RemoteError", "1.0", "0.5"]
        assert h.map("sizes", list("abc")) == [2, 2, 1]
        assert isinstance(h.map("sizes", ["a", ""], return_errors=True)[1], ValueError)
        with pytest.raises(ValueError, match="empty"):
            h.call("sizes", items="")

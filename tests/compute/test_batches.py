import asyncio
from pathlib import Path

import pytest
from support import PATIENCE, until

import mop

CONFIG = """
[workers.w]
target = "app:W"
[routes]
r.steps = ["embed"]
"""
CODE = """
def work(items):
    mark("batch", items=items)
    if "die" in items: os.kill(os.getpid(), 9)
    if "raise" in items: raise ValueError("the whole batch")
    if "short" in items: return items[1:]
    return [KeyError(item) if item == "bad" else item.upper() for item in items]
class W(mop.Worker):
    @mop.action(batch=4, wait="30s")
    def full(self, text: list[str]): return work(text)
    @mop.action(batch=4, wait="50ms")
    def soon(self, text: list[str]): return work(text)
    @mop.action
    def plain(self): return "served"
    @mop.step(batch=4, wait="1s", attempts=2, backoff=0)
    def embed(self, texts):
        mark("steps", texts=texts, attempts=[step.attempt for step in mop.current_steps()])
        return work(texts)
"""


def outcomes(app, action, texts):
    async def call_all():
        calls = [app.client.aio.call("w", action, {"text": text}) for text in texts]
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(call_all())


def test_actions(app):
    app.start(CONFIG, CODE)
    *good, bad = outcomes(app, "full", ["a", "b", "c", "bad"])
    assert (good, bad.message) == (["A", "B", "C"], "w.full raised KeyError: 'bad'")
    assert app.worker("w")["calls"]["action"].items() >= {"count": 4, "errors": 1}.items()
    for fate, cause in [
        ("raise", "the whole batch"),
        ("short", "3 results for a batch of 4"),
        ("die", "cut short"),
    ]:
        assert all(cause in error.message for error in outcomes(app, "full", ["a", "b", "c", fate]))
    assert [len(mark["items"]) for mark in app.marks("batch")] == [4] * 4
    assert outcomes(app, "soon", "abcde") == list("ABCDE")
    assert app.cli("call", "w", "soon", "text=a").stdout == '"A"\n'
    assert "soon text=<str>" in app.cli("call", "w").stdout
    with pytest.raises(mop.Invalid, match="takes one argument, 'text'"):
        app.client.call("w", "soon", {"txt": "a"})


def test_a_batch_that_is_filling_holds_up_no_other_call(app):
    aio = app.start(CONFIG, CODE).client.aio

    async def story():
        filling = asyncio.ensure_future(aio.call("w", "full", {"text": "a"}))
        assert [await aio.call("w", "plain") for _ in range(2)] == ["served"] * 2
        assert not filling.done()
        return await asyncio.gather(filling, *(aio.call("w", "full", {"text": text}) for text in "bcd"))

    assert asyncio.run(story()) == list("ABCD")


def test_steps_spend_attempts_only_alone(app, broker):
    routes = app.start(broker + CONFIG, CODE).client.routes
    assert [run.wait(PATIENCE) for run in routes.start_many("r", list("abcdefgh"))] == list("ABCDEFGH")
    assert [len(mark["texts"]) for mark in app.marks("steps")] == [4, 4]
    for fate, cause in [
        ("raise", "the whole batch"),
        ("die", "SIGKILL"),
        ("short", "0 results for a batch of 1"),
    ]:
        before = len(app.marks("steps"))
        first, culprit, *others = routes.start_many("r", ["a", fate, "b", "c"])
        assert [run.wait(PATIENCE) for run in (first, *others)] == list("ABC")
        with pytest.raises(mop.RouteFailed, match=cause):
            culprit.wait(PATIENCE)
        together, *singly = [(mark["texts"], mark["attempts"]) for mark in app.marks("steps")[before:]]
        assert together == (["a", fate, "b", "c"], [1] * 4)
        assert sorted(singly) == [(["a"], [1]), (["b"], [1]), (["c"], [1]), ([fate], [1]), ([fate], [2])]
    assert "the whole batch" in app.events("batch_failed")[0]["message"]
    before = len(app.marks("steps"))
    *good, bad = routes.start_many("r", ["a", "b", "c", "bad"])
    until(lambda: bad.status() == "failed")
    assert [run.wait(PATIENCE) for run in good] == list("ABC")
    assert [mark["texts"] for mark in app.marks("steps")[before:]] == [["a", "b", "c", "bad"], ["bad"]]


def test_a_backlog_from_before_a_start_goes_in_full_batches(app):
    app.start(CONFIG, CODE).cli("stop", "w")
    runs = app.client.routes.start_many("r", ["a"] * 400)
    app.stop()
    app.start()
    assert {run.wait(PATIENCE) for run in runs} == {"A"}
    assert [len(mark["texts"]) for mark in app.marks("steps")] == [4] * 100


def test_in_a_harness():
    class Embedder(mop.Worker):
        @mop.step(batch=2)
        def embed(self, texts):
            return [
                ValueError() if text == "bad" else step.run_id
                for text, step in zip(texts, mop.current_steps(), strict=True)
            ]

        @mop.step(batch=2)
        def invert(self, numbers):
            return [1 / number for number in numbers]

        @mop.step(batch=2)
        def forgetful(self, texts):
            return [1] * 3

    with mop.testing.harness(Embedder) as h:
        assert h.step("embed", "a") == "test"
        first, second, third = h.steps("embed", ["a", "bad", "c"])
        assert (first, type(second), third) == ("test-0", ValueError, "test-2")
        assert [repr(one) for one in h.steps("invert", [1, 0])] == [
            "1.0",
            "ZeroDivisionError('division by zero')",
        ]
        with pytest.raises(mop.Invalid, match="forgetful returned 3 results for a batch of 1"):
            h.step("forgetful")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch": 0}, "from 1 to 10,000"),
        ({"wait": 1}, "needs batch"),
        ({"concurrency": "9"}, "concurrency must be"),
    ],
)
def test_wrong_options_are_refused(options, cause):
    for decorator in (mop.action, mop.step):
        with pytest.raises(mop.Invalid, match=cause):
            decorator(**options)


def test_a_batch_that_is_annotated_as_one_item_is_refused():
    class Forgetful(mop.Worker):
        @mop.action(batch=2)
        def read(self, file: Path): ...

    with pytest.raises(mop.Error, match=r"annotate it as list\["), mop.testing.harness(Forgetful):
        pass

"""What must still hold when calls skip their queue, share their writes and share one timer."""

import asyncio
import gc

import psutil
import pytest
from support import PATIENCE

import mop

CODE = """
import asyncio
class W(mop.Worker):
    interval, cycles = 0.01, 0
    def do_work(self): self.cycles += 1
    @mop.action
    def count(self): return self.cycles
    @mop.action
    def echo(self, text): return text
    @mop.action
    def call_back(self):
        wait_for("call back")
        try: return self.call("a", "count")
        except mop.Deadlock: return "deadlock"
    @mop.action
    def hold(self): wait_for("go")
    @mop.action
    def note(self, n): mark("noted", n=n); wait_for("cancelled")
    @mop.action
    async def wait_amid_quick_calls(self):
        async def quick():
            for _ in range(200): await self.aio.call("c", "count")
            mark("quick calls made")
        return (await asyncio.gather(self.aio.call("b", "call_back"), quick()))[0]
"""
CONFIG = "".join(f'workers.{name}.target = "app:W"\n' for name in "abc")


def test_quick_calls_take_turns_keep_their_answers_apart_and_hide_no_deadlock_or_timeout(app):
    client = app.start(CONFIG, CODE).client
    enough = client.call("a", "count") + 5
    assert any(client.call("a", "count") >= enough for _ in range(200_000)), "its cycles are starved"

    async def many():
        texts = [f"{n}\ud800" * (n % 7) ** 4 for n in range(600)]
        assert await asyncio.gather(*[client.aio.call("c", "echo", {"text": it}) for it in texts]) == texts

    async def deadlock():
        waiting = asyncio.create_task(client.aio.call("a", "wait_amid_quick_calls"))
        await asyncio.to_thread(app.wait_for_marks, "quick calls made")
        app.open("call back")
        assert await waiting == "deadlock"

    async def timeouts():
        limits = [None, PATIENCE, 0.2, PATIENCE, 0.05] * 8
        calls = [asyncio.create_task(client.aio.call("b", "hold", timeout=limit)) for limit in limits]
        for call in calls[2::5] + calls[4::5]:
            with pytest.raises(mop.Timeout, match=r"b\.hold did not answer within 0\.(2|05) s"):
                await call
        assert sum(call.done() for call in calls) == 16
        app.open("go")
        assert await asyncio.gather(*[call for call in calls if not call.done()]) == [None] * 24

    async def cancels():
        calls = [asyncio.create_task(client.aio.call("c", "note", {"n": n})) for n in range(40)]
        await asyncio.to_thread(app.wait_for_marks, "noted")
        for call in calls[:-1]:
            call.cancel()
        await asyncio.wait(calls[:-1])
        await client.aio.shared.get("after the cancels")
        app.open("cancelled")
        await calls[-1]
        assert [mark["n"] for mark in app.marks("noted")] == [0, 39]

    for check in (many, deadlock, timeouts, cancels):
        asyncio.run(check())

    gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(20):
        asyncio.run(client.aio.shared.get("a"))
    gc.collect()
    assert psutil.Process().num_fds() <= before + 1, "each loop's connection outlives it"

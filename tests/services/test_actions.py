import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from support import free_port
from support.web import fetch

import mop

CODE = '''
import datetime
from decimal import Decimal
class W(Traced):
    @mop.action
    def price(self, amount: Decimal, code: str, count: int = 1, on: "datetime.date | None" = None, tags: list[int] = (), extra=None, rush: bool = False):
        """Price an order."""
        return {"total": amount * count, "code": code, "on": on, "tags": tags, "extra": extra, "rush": rush}
    @mop.action
    def fail(self): raise KeyError("no such order")
    @mop.action
    def die(self): mark("die"); os._exit(3)
    @mop.action
    def odd(self): return object()
    @mop.action
    def hold(self, gate): mark("hold", gate=gate); wait_for(gate); mark("held"); return self.replica
    @mop.action
    def relay(self, path):
        try: return self.call(path[0], "relay", {"path": path[1:]}) if path else "arrived"
        except mop.Error as error: return type(error).__name__
    @mop.action
    async def relay_async(self, worker):
        try: return await self.aio.call(worker, "relay", {"path": [self.name]})
        except mop.Error as error: return type(error).__name__
    @mop.action
    def restart_myself(self): self.supervisor.restart(self.name)
    def private(self): pass
'''
ONE = 'workers.w.target = "app:W"\n'


def test_results_and_errors(app):
    call = app.start(ONE, CODE).client.call
    assert call("w", "price", {"amount": Decimal("1.10"), "code": "a", "count": 3})["total"] == Decimal(
        "3.30"
    )
    with pytest.raises(mop.RemoteError, match=r"w\.fail raised KeyError") as raised:
        call("w", "fail")
    assert 'raise KeyError("no such order")' in raised.value.traceback
    with pytest.raises(mop.RemoteError, match="cannot be sent"):
        call("w", "odd")
    for worker, action in [("w", "private"), ("w", "stop"), ("nobody", "price")]:
        with pytest.raises(mop.NotFound):
            call(worker, action)
    with pytest.raises(mop.RemoteError, match="exited with code 3"):
        call("w", "die")
    assert call("w", "relay", {"path": []}) == "arrived", "a restarting worker is waited for"
    assert len(app.marks("die")) == 1


def test_the_command_converts_by_annotation_or_refuses(app):
    app.start(ONE, CODE)
    result = app.cli(
        "call",
        "w",
        "price",
        "amount=1.10",
        "code=007",
        "count=2",
        "on=2030-01-02",
        "tags=[1,2]",
        'extra={"a":1}',
        "rush=true",
    )
    assert json.loads(result.stdout) == {
        "total": "2.20",
        "code": "007",
        "on": "2030-01-02",
        "tags": [1, 2],
        "extra": {"a": 1},
        "rush": True,
    }
    for arguments, cause in [
        (["amount=1", "code=a", "count=two"], "count: Expected `int`"),
        (["code=a"], "amount"),
        (["cost=1"], "unknown argument 'cost'"),
        (["amount"], "KEY=VALUE"),
    ]:
        result = app.cli("call", "w", "price", *arguments)
        assert (result.returncode, cause in result.stderr) == (2, True)
    listing = app.cli("call", "w").stdout
    assert "price amount=<Decimal> code=<str> [count=<int>, default 1]" in listing
    assert "Price an order." in listing
    assert app.cli("call", "w", "fail").returncode == 1


def test_a_timeout_cancels_nothing_that_began_and_all_that_did_not(app):
    call = app.start(ONE, CODE).client.call
    for gate in ("first", "second"):
        with pytest.raises(mop.Timeout, match=r"w\.hold"):
            call("w", "hold", {"gate": gate}, timeout=1 if gate == "first" else 0.1)
    app.open("first")
    assert call("w", "relay", {"path": []}) == "arrived"
    assert [mark["gate"] for mark in app.marks("hold")] == ["first"]
    assert app.marks("held")


def test_a_free_replica_serves_while_another_is_held(app):
    call = app.start(ONE + "workers.w.replicas = 2", CODE).client.call
    app.open("open")
    with ThreadPoolExecutor() as threads:
        held = threads.submit(call, "w", "hold", {"gate": "shut"})
        busy = app.wait_for_marks("hold")[0]["replica"]
        assert {call("w", "hold", {"gate": "open"}) for _ in range(5)} == {1 - busy}
        app.open("shut")
        assert held.result() == busy


def test_a_full_queue_refuses_at_once_and_a_stop_fails_the_calls_that_wait(app):
    aio = app.start(ONE, CODE).client.aio

    async def flood():
        calls = [asyncio.create_task(aio.call("w", "hold", {"gate": "go"})) for _ in range(1002)]
        with pytest.raises(mop.Unavailable, match="queue of calls to w is full"):
            await calls.pop()
        await aio.shutdown()
        waiting = await asyncio.gather(*calls[1:], return_exceptions=True)
        app.open("go")
        return await calls[0], {str(error) for error in waiting}

    assert asyncio.run(flood()) == (0, {"w is stopping or stopped"})


def test_a_worker_serves_from_its_start_until_its_own_stop(app):
    code = (
        CODE
        + """
class Caller(mop.Worker):
    def ask(self):
        try: mark("asked", answer=self.call("w", "relay", {"path": []}))
        except mop.Unavailable as error: mark("asked", answer=str(error)[:21])
    initialize = stop = ask
"""
    )
    config = (
        ONE
        + 'workers.early = { target = "app:Caller", start_priority = 1 }\nworkers.late = { target = "app:Caller", start_priority = 200 }'
    )
    assert app.start(config, code).stop() == 0
    assert [mark["answer"] for mark in app.marks("asked")] == [
        "w has not started yet",
        "arrived",
        "arrived",
        "w is stopping or stop",
    ]


def test_d6_a_deadlock_is_refused_at_once_and_only_when_it_is_one(app):
    config = 'workers.a.target = "app:W"\nworkers.b.target = "app:W"\nworkers.two = { target = "app:W", replicas = 2 }'
    call = app.start(config, CODE).client.call
    for path, outcome in [
        ("a a", "Deadlock"),
        ("a b a", "Deadlock"),
        ("a b two a", "Deadlock"),
        ("two two two", "Deadlock"),
        ("two a two b two", "Deadlock"),
        ("a b", "arrived"),
        ("two two", "arrived"),
        ("two a two b", "arrived"),
    ]:
        first, *rest = path.split()
        assert call(first, "relay", {"path": rest}, timeout=20) == outcome, path
    assert call("a", "relay_async", {"worker": "b"}, timeout=20) == "Deadlock"


def test_a_worker_may_ask_for_its_own_restart(app):
    app.start(ONE, CODE).client.call("w", "restart_myself")
    assert app.wait_for_restart("w")["last_restart"]["reason"] == "requested"
    assert not app.events("worker_killed")


@pytest.mark.parametrize("style", ["sync", "async"])
def test_a_caller_learns_at_once_that_mop_died(app, style):
    client = app.start(ONE + "workers.w.stop_timeout = 0.2", CODE).client

    async def call_async():
        await client.aio.call("w", "hold", {"gate": "never"}, timeout=None)

    with ThreadPoolExecutor() as threads:
        if style == "sync":
            waiting = threads.submit(client.call, "w", "hold", {"gate": "never"}, timeout=None)
        else:
            waiting = threads.submit(asyncio.run, call_async())
        app.wait_for_marks("hold")
        app.kill()
        assert isinstance(waiting.exception(30), mop.Unavailable)


def test_json_arguments_keep_every_digit_and_may_be_models_or_have_any_name(app):
    code = """
    import datetime, decimal, pydantic
    class Order(pydantic.BaseModel):
        count: int
    class W(mop.Worker):
        @mop.action
        def take(self, function: list[decimal.Decimal], order: Order, share: float, every: datetime.timedelta, rest):
            return repr((function, order, share, every.seconds, rest))
    """
    port = free_port()
    app.start(f'admin = {{ listen = "127.0.0.1:{port}", token = "{"t" * 32}" }}\n' + ONE, code)
    given = {
        "function": "[1.000000000000000001, 2.50, 0.1, 1e-05]",
        "order": '{"count": 2}',
        "share": "0.5",
        "every": "90.0",
        "rest": "[0.1]",
    }
    body = "{" + ", ".join(f'"{name}": {text}' for name, text in given.items()) + "}"
    decimals = "Decimal('1.000000000000000001'), Decimal('2.50'), Decimal('0.1'), Decimal('0.00001')"
    expected = f"([{decimals}], Order(count=2), 0.5, 90, [0.1])"
    assert json.loads(app.cli("call", "w", "take", *map("=".join, given.items())).stdout) == expected
    assert (
        fetch(port, "/api/actions/w/take", "POST", body, authorization=f"Bearer {'t' * 32}").json == expected
    )


def test_a_union_of_types_that_are_all_written_as_text_takes_the_first_that_fits(app):
    code = """
    from datetime import date, datetime
    class W(mop.Worker):
        @mop.action
        def kind(self, when: date | datetime | None): return type(when).__name__
    """
    app.start(ONE, code)
    for text, kind in [("2027-01-04", "date"), ("2027-01-04T06:00:00", "datetime"), ("null", "NoneType")]:
        assert json.loads(app.cli("call", "w", "kind", f"when={text}").stdout) == kind
    refused = app.cli("call", "w", "kind", "when=soon")
    assert (refused.returncode, "when: the value fits none of" in refused.stderr) == (2, True)

"""Things that workers really do, and that once went wrong."""

import asyncio
import shutil

import psutil
import pytest
from support import alive, until

import mop

ONE = '[workers.w]\ntarget = "app:W"\n'


def logged(app, text):
    return until(lambda: any(text in message for message in app.messages("w")), text)


def test_dict_config_silences_no_traceback(app):
    code = (
        "import logging.config\nlogging.config.dictConfig({'version': 1})\ndef W(): raise ValueError('boom')"
    )
    assert logged(app.start(ONE, code), "ValueError: boom")


def test_stats_that_wait_for_the_cycles_lock_fail_no_heartbeat(app):
    code = """
    class W(mop.Worker):
        lock = threading.Lock()
        def do_work(self):
            with self.lock: self.wait(600)
        def is_healthy(self): mark("check"); return True
        def get_stats(self):
            with self.lock: return {}
    """
    app.start(ONE, code, checks=0.2).wait_for_marks("check", 8)
    assert app.worker("w")["restarts"] == 0


def test_an_async_is_healthy_that_hangs_during_a_long_call_is_a_failure(app):
    code = """
    class W(mop.Worker):
        async def do_work(self):
            while not self.stopping: await asyncio.sleep(0.01)
        async def is_healthy(self): await asyncio.sleep(600)
    """
    assert (
        "gave no answer" in app.start(ONE, code, checks=0.2).wait_for_restart("w")["last_restart"]["detail"]
    )


def test_a_failed_task_and_a_cancelled_hook_are_logged_and_harm_nothing(app):
    code = """
    class W(mop.Worker):
        async def start(self): self.task = asyncio.create_task(self.fail()); self.bus.publish("x")
        async def fail(self): raise OSError("in the background")
        async def get_stats(self): raise asyncio.CancelledError
        @mop.on("x")
        async def first(self, value): raise asyncio.CancelledError
        @mop.on("x")
        def second(self, value): mark("second")
    """
    app.start(ONE, code, checks=0.2).wait_for_marks("second")
    assert all(logged(app, text) for text in ("in the background", "first failed", "get_stats failed"))
    assert app.worker("w")["restarts"] == 0


def test_stop_runs_after_the_parents_death_even_if_is_healthy_hangs(app):
    code = "class W(Traced):\n    def do_work(self): self.wait(600)\n    def is_healthy(self): mark('check'); time.sleep(600)"
    app.start("health.threshold = 1000\n" + ONE, code, checks=0.2).wait_for_marks("check")
    app.kill()
    assert app.wait_for_marks("stop")


def test_removing_the_state_folder_ends_mop_in_order(app):
    shutil.rmtree(app.start(ONE, "W = Traced", checks=0.1).folder / ".mop")
    assert app.wait() == 1
    assert "was removed" in app.events("application_error")[0]["message"]
    assert app.marks("stop")


def test_a_max_memory_below_the_start_size_is_named_and_does_not_loop(app):
    code = "class W(mop.Worker):\n    def get_stats(self): mark('round')"
    config = "health.threshold = 100_000\n" + ONE + 'max_memory = "2MB"\nreplicas = 12'
    app.start(config, code, checks=0.001).wait_for_marks("round", 100)  # so that rounds fall amid the starts
    app.wait_for_event("worker_too_large", count=12)
    assert (sum(it["restarts"] for it in app.replicas("w")), len(app.events("worker_too_large"))) == (0, 12)


def test_what_a_scheduled_program_leaves_behind_ends_with_its_cycle(app):
    app.start('workers.w = { command = ["sh", "-c", "sleep 600 & echo $!"], interval = "1h" }', "")
    left = int(until(lambda: app.messages("w"))[0])
    assert until(lambda: not alive(left))


@pytest.mark.parametrize(
    ("option", "body", "noticed"),
    [
        ("", "raise OSError", lambda it: it["failing"]),
        ("busy_timeout = 0.2", "self.wait(600)", lambda it: it["call_overdue"]),
        ("max_cycles = 5", "time.sleep(0.01)", lambda it: it["restarts"]),
    ],
)
def test_an_event_workers_events_count_as_cycles(app, option, body, noticed):
    code = f"class W(mop.EventWorker):\n    def poll_event(self): time.sleep(0.01); return 1\n    def process_event(self, event): {body}"
    assert app.start(ONE + option, code, checks=0.1).wait_for_worker("w", noticed)


def test_a_deadlock_is_seen_through_gather_and_wait_for_but_not_in_a_task_left_to_itself(app):
    code = """
    class W(mop.Worker):
        @mop.action
        def ping(self): return "pong"
        async def ask(self):
            try: mark("asked", answer=await self.aio.call("w", "ping"))
            except mop.Error as error: mark("asked", answer=type(error).__name__)
        async def do_work(self):
            await asyncio.gather(self.ask())
            await asyncio.wait_for(self.ask(), 60)
            await asyncio.create_task(self.ask())
            self.task = asyncio.create_task(self.ask())
            await asyncio.sleep(0.05)
    """
    marks = app.start(ONE + 'interval = "1h"', code).wait_for_marks("asked", 4)
    assert [mark["answer"] for mark in marks] == ["Deadlock"] * 3 + ["pong"]


def test_mop_call_takes_paths_durations_and_any_keywords(app):
    code = """
    import datetime, pathlib
    class W(mop.Worker):
        @mop.action
        def take(self, file: pathlib.Path, every: datetime.timedelta, **counts: int): return [file.name, every, counts]
    """
    result = app.start(ONE, code).cli("call", "w", "take", "file=a/b", "every=1m", "n=2")
    assert "".join(result.stdout.split()) == '["b",60.0,{"n":2}]'


def test_a_deadlock_through_any_one_of_several_gathered_calls_is_seen(app):
    code = """
    class W(mop.Worker):
        @mop.action
        async def both(self): return await asyncio.gather(self.aio.call("b", "back"), self.aio.call("c", "hold"))
        @mop.action
        def hold(self): open("held.gate", "w").close(); wait_for("go")
        @mop.action
        def back(self):
            wait_for("held")
            try: self.call("w", "hold")
            except mop.Deadlock: return "seen"
            finally: open("go.gate", "w").close()
    """
    app.start("".join(f'workers.{name}.target = "app:W"\n' for name in "wbc"), code)
    assert app.client.call("w", "both") == ["seen", None]


def test_short_lived_async_clients_leave_no_connection(app):
    parent = psutil.Process(app.start(ONE, "W = Traced").process.pid)
    before = parent.num_fds()

    async def many():
        for _ in range(50):
            with mop.connect(app.config) as client:
                await client.aio.shared.get("a")
            await mop.connect(app.config).aio.shared.get("a")
        await asyncio.to_thread(until, lambda: parent.num_fds() <= before)

    asyncio.run(many())


def test_the_fork_server_may_die_while_a_new_mop_waits_for_the_last_ones_workers(app):
    app.start(ONE, "class W(mop.Worker):\n    def stop(self): wait_for('go')").kill()
    app.launch().wait_for_event("waiting")
    assert "not running yet: it is starting, and may be waiting" in app.cli("health").stderr
    (server,) = app.tree()
    server.kill()
    until(lambda: not app.tree())
    app.open("go")
    app.wait_for_state("RUNNING")


def test_a_worker_that_starts_too_large_is_still_replaced_once_it_grows_between_calls(app):
    code = """
    class W(mop.Worker):
        def start(self): threading.Thread(target=self.leak, daemon=True).start()
        def leak(self): wait_for("go"); self.kept = once("leak") and b"x" * 50_000_000
    """
    app.start(ONE + 'max_memory = "2MB"', code, checks=0.1).open("go")
    assert app.wait_for_restart("w")["last_restart"]["reason"] == "recycled"

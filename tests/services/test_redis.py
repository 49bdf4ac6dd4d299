import json
import signal

import pytest
from support import until

import mop

ONE = '[workers.w]\ntarget = "app:W"\n'
LISTENER = """
class W(mop.Worker):
    @mop.on("news")
    def news(self, value): mark("news", value=value)
    def get_stats(self): mark("round")
"""


@pytest.fixture
def pair(redis_server, make_app):
    def start(config, code):
        return [make_app(name).start(redis_server.config() + config, code, checks=0.2) for name in "ab"]

    return start


def test_instances_of_one_name_share_keys_events_and_status(pair, redis_server, make_app):
    a, b = pair(ONE, LISTENER)
    stranger = make_app("c").start(redis_server.config("other") + ONE, LISTENER)
    a.client.bus.put("k", 1)
    a.client.shared.put("k", 1)
    assert [it.client.bus.get("k") for it in (b, stranger)] + [b.client.shared.get("k")] == [1, None, None]
    for value in (1, 2):
        a.client.bus.publish("news", value)
    assert all([mark["value"] for mark in it.wait_for_marks("news", 2)] == [1, 2] for it in (a, b))
    assert not stranger.marks("news")
    ids = [it.status()["instance"] for it in (a, b)]
    assert [status["instance"] for status in json.loads(a.cli("status", "--all", "--json").stdout)] == ids
    assert all(one in b.cli("status", "--all").stdout for one in ids)
    b.kill()
    until(lambda: a.client.bus.keys("mop.instances.") == [f"mop.instances.{ids[0]}"])


def test_the_parents_topics_act_locally_unless_they_name_an_instance(pair):
    a, b = pair(ONE, LISTENER)
    a.client.bus.publish("worker.restart", "w")
    a.client.bus.publish("worker.restart", {"name": "w", "instance": b.status()["instance"]})
    a.client.bus.publish("news")
    for it in (a, b):
        it.wait_for_marks("news")
        assert it.wait_for_restart("w")["restarts"] == 1
    b.client.bus.publish("admin.shutdown_request", {"instance": "*"})
    assert (a.wait(), b.wait()) == (0, 0)


def test_t4_each_slot_fires_once_among_instances_and_the_survivor_carries_on(pair):
    apps = pair(ONE + 'cron = "* * * * * *"', "def W(): mark('run', slot=int(time.time()))")
    until(lambda: sum(len(it.marks()) for it in apps) >= 4)
    survivor, firing = sorted(apps, key=lambda it: max([mark["slot"] for mark in it.marks()], default=0))
    firing.kill()
    survivor.wait_for_marks("run", len(survivor.marks()) + 3)
    slots = [mark["slot"] for it in apps for mark in it.marks()]
    assert len(slots) == len(set(slots))


def test_d7_while_redis_is_away_calls_raise_and_afterwards_all_returns(pair, redis_server):
    a, b = pair(ONE, LISTENER)
    a.client.bus.increment("n")
    redis_server.stop()
    with pytest.raises(mop.Unavailable, match="Redis"):
        a.client.bus.increment("n")
    a.wait_for_marks("round", len(a.marks("round")) + 6)
    assert a.cli("health").returncode == 0
    assert "not connected" in a.cli("status").stdout
    redis_server.start()
    b.wait_for_event("bus_connected", count=2)
    assert a.client.bus.increment("n") == 2
    a.client.bus.publish("news")
    b.wait_for_marks("news")


def test_mop_starts_without_redis_and_a_slot_waits_for_it(app, redis_server):
    redis_server.stop()
    app.start(redis_server.config() + ONE + 'cron = "* * * * * *"', "def W(): mark('run')")
    app.wait_for_event("cron_slot_waiting")
    assert not app.marks()
    redis_server.start()
    app.wait_for_marks("run")


def test_a_frozen_redis_delays_no_heartbeat_and_no_call_is_applied_twice(app, redis_server):
    bus = app.start(redis_server.config() + ONE, LISTENER, checks=0.2).client.bus
    bus.increment("n")
    rounds = len(app.marks("round"))
    redis_server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(mop.Unavailable):
        bus.increment("n")
    assert len(app.marks("round")) > rounds + 5
    redis_server.process.send_signal(signal.SIGCONT)
    assert bus.get("n") in (1, 2)
    assert app.worker("w")["restarts"] == 0


def test_d5_no_password_shows_anywhere(app, redis_server):
    code = """
    class W(mop.Worker):
        def do_work(self):
            self.store.save_state(self.settings["dsn"])
            raise OSError(f"cannot log in with {self.settings} and {os.environ['API_TOKEN']}")
        def get_stats(self): mark("round"); return self.settings
        @mop.action
        def leak(self): self.do_work()
    """
    config = (
        ONE
        + 'interval = 0.01\nenv.API_TOKEN = "env-hunter2"\nsettings = { password = "set-hunter2", dsn = "postgres://me:url-hunter2@db/x" }'
    )
    app.start(redis_server.config().replace("redis-hunter2", "wrong-hunter2") + config, code, checks=0.1)
    app.wait_for_worker("w", lambda it: it["failing"] and "dsn" in it["stats"])
    with pytest.raises(mop.Unavailable) as refused:
        app.client.bus.get("a")
    app.client.restart("w")
    commands = [
        ["status"],
        ["status", "--json"],
        ["why", "w"],
        ["stack", "w"],
        ["check"],
        ["call", "w", "leak"],
    ]
    shown = [
        str(refused.value),
        app.text,
        *(f"{done.stdout}{done.stderr}" for done in (app.cli(*it) for it in commands)),
    ]
    assert "hunter2" not in "".join(shown)
    assert "postgres://me:***@db/x" in app.text


def test_a_url_needs_a_name_and_the_extra(app):
    (app.folder / "sitecustomize.py").write_text("import sys\nsys.modules['redis'] = None")
    result = app.write('bus.url = "redis://127.0.0.1:1"\n' + ONE).cli(
        "check", env={"PYTHONPATH": str(app.folder)}
    )
    assert "name: is required with bus.url" in result.stderr
    assert "pip install" in result.stderr

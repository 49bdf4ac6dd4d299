"""What is particular to RabbitMQ: connections, clusters and messages."""

import contextlib
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import free_port, need_program, until
from support.proxy import Proxy
from support.rabbit import Cluster, Namespace, broker_config
from support.web import fetch

import mop
from ipc import codec, requests
from mop.config.routes import Broker
from mop.engines.engine import Demand, StepOverdue, StepReady
from mop.engines.rabbitmq.amqp.declarer import Declarer
from mop.engines.rabbitmq.engine import RabbitEngine
from mop.events.stream import EventStream
from mop.logs.secrets import Secrets
from mop.loop.loop import Loop
from mop.route_model import advance
from mop.route_model.hops import StepHop
from mop.state.database import Database
from mop.state.folder import StateFolder
from worker_runtime.client.connection import Connection

ONE = 'workers.w.target = "app:W"\nroutes.r.steps = ["one"]\n'
QUICK = (
    "class W(mop.Worker):\n    @mop.step(attempts=1)\n    def one(self, n): mark('one', n=n); return n + 1"
)


@pytest.fixture
def proxy(rabbit):
    with contextlib.closing(Proxy(rabbit.port)) as proxy:
        proxy.url = f"amqp://guest:guest@127.0.0.1:{proxy.port}/?heartbeat=1"
        yield proxy


def test_r2_an_undecodable_message_fails_alone_and_is_kept(app, rabbit):
    config = broker_config(rabbit.url)
    routes = app.start(config + ONE, QUICK).client.routes
    assert routes.start("r", 1).wait(30) == 2
    with rabbit.channel() as channel:
        for body in (b"\xc1 junk", b"\x81\xa1v\x03"):
            channel.basic_publish("", re.search(r"test-\w+", config)[0] + ".step.one", body)
    app.wait_for_event("run_failed", count=2)
    assert routes.start("r", 2).wait(30) == 3
    newer, junk = sorted(
        json.loads(app.cli("routes", "failed", "--json").stdout), key=lambda run: "decoded" in run["error"]
    )
    assert ("newer MOP" in newer["error"], "cannot be decoded" in junk["error"]) == (True, True)
    assert app.cli("routes", "discard", junk["id"]).returncode == 0


def test_r3_a_step_that_holds_the_gil_through_heartbeats_runs_once(app, rabbit):
    code = "class W(mop.Worker):\n    @mop.step\n    def one(self, n): mark('one'); sleep_holding_the_gil(5); return 'whole'"
    assert (
        app.start(broker_config(rabbit.url + "?heartbeat=1") + ONE, code).client.routes.start("r").wait(60)
        == "whole"
    )
    assert (len(app.marks()), app.events("broker_disconnected")) == (1, [])


def test_r4_a_step_and_a_delay_that_outlast_the_consumer_timeout(app):
    code = """
    class W(mop.Worker):
        stop_timeout = 2
        @mop.step(attempts=2, backoff=5)
        def one(self, n): mark("one"); time.sleep(600)
    """
    cluster = Cluster(settings="consumer_timeout = 4000")
    (cluster.nodes[0].folder / "advanced.config").write_text("[{rabbit, [{channel_tick_interval, 200}]}].")
    with cluster:
        app.start(broker_config(cluster.nodes[0].url, consumer_timeout="4s") + ONE, code)
        with pytest.raises(mop.RouteFailed, match="timeout"):
            app.client.routes.start("r").wait(60)
        assert (len(app.marks()), app.events("broker_disconnected")) == (2, [])
        app.stop()


def test_r5_twenty_five_lost_connections_lose_and_fail_no_run(app, proxy):
    code = QUICK.replace("mark('one', n=n);", "mark('one', n=n); n == 40 and wait_for('go');")
    runs = app.start(
        broker_config(proxy.url) + ONE + "workers.w.replicas = 2", code
    ).client.routes.start_many("r", range(200))
    for count in range(1, 26):
        app.wait_for_event("broker_connected", count=count)
        Connection(str(app.folder / ".mop")).request(requests.GetRoutes())  # a round trip behind the prefetch
        proxy.cut()
    app.open("go")
    assert [run.wait(60) for run in runs] == list(range(1, 201))


def ready(port):
    return fetch(port, "/actuator/health/readiness").status == 200


def test_r6_a_disk_alarm_fails_starts_and_readiness_and_then_all_resumes(app, rabbit):
    port = free_port()
    config = broker_config(rabbit.url) + ONE + f'admin.listen = "127.0.0.1:{port}"'
    routes = app.start(config, QUICK).client.routes
    assert (routes.start("r", 1).wait(30), ready(port)) == (2, True)

    def refused():
        try:
            routes.start("r", 2)
        except mop.Unavailable as error:
            return "blocking publishers" in str(error) and error.run_id

    with rabbit.alarm():
        until(refused)
        assert (ready(port), app.cli("health").returncode) == (False, 0)
    until(lambda: ready(port))
    assert routes.start("r", 3).wait(30) == 4
    with rabbit.alarm():
        until(refused)
        assert app.stop() == 0


def test_r6_a_silent_link_fails_starts_in_time_holds_up_no_stop_and_resumes(app, proxy):
    routes = app.start(broker_config(proxy.url) + ONE, QUICK).client.routes
    assert routes.start("r", 1).wait(30) == 2
    proxy.flowing.clear()
    with pytest.raises(mop.Unavailable, match="RabbitMQ"):
        routes.start("r", 2)
    proxy.flowing.set()
    until(lambda: app.status()["broker"]["problem"] is None)
    assert routes.start("r", 3).wait(30) == 4
    proxy.flowing.clear()
    assert app.stop() == 0


def test_mop_starts_without_the_broker_and_moves_on_to_the_next_node(app, make_app, rabbit):
    absent = f"amqp://me:amqp-hunter2@127.0.0.1:{free_port()}/"
    with pytest.raises(mop.Unavailable, match="not connected to RabbitMQ") as raised:
        app.start(broker_config(absent) + ONE, QUICK).client.routes.start("r", 1)
    assert "hunter2" not in f"{raised.value}{app.text}{app.status()}"
    assert (
        make_app("b")
        .start(broker_config(absent, rabbit.url) + ONE, QUICK)
        .client.routes.start("r", 1)
        .wait(30)
        == 2
    )


def test_a_busy_instance_gives_back_what_another_could_take_and_any_instance_retries(make_app, rabbit):
    code = """
    class W(mop.Worker):
        @mop.step(attempts=1)
        def one(self, n):
            mark("one", n=n)
            if n == 50: wait_for("go")
            if n == 60 and not is_open("fixed"): raise OSError
    """
    config = broker_config(rabbit.url) + ONE
    a = make_app("a").start(config, code)
    runs = a.client.routes.start_many("r", range(100))
    a.wait_for_marks("one", 51)
    b = make_app("b").start(config, code)
    assert [run.wait(30) for run in runs[61:]] == list(range(61, 100))
    until(lambda: runs[60].status() == "failed")
    assert b.client.routes.get(runs[60].id).status() == "failed"
    b.open("fixed")
    assert b.cli("routes", "retry", runs[60].id).returncode == 0
    until(lambda: runs[60].status() == "done")
    a.open("go")
    assert runs[50].wait(30) == 50


def test_amqps_verifies_the_certificate_and_the_host(make_app, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    request = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-days",
        "2",
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    subprocess.run([need_program("openssl"), *request, *names], check=True, capture_output=True)
    settings = f"listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.certfile = {certificate}\nssl_options.keyfile = {key}\nssl_options.verify = verify_none"
    trusting = {"SSL_CERT_FILE": str(certificate)}
    with Cluster(settings=settings):
        for name, host, env, complaint in [
            ("a", "localhost", {}, "self-signed"),
            ("b", "127.0.0.1", trusting, "mismatch"),
        ]:
            app = make_app(name).start(
                broker_config(f"amqps://guest:guest@{host}:{port}/") + ONE, QUICK, env=env
            )
            assert complaint in app.wait_for_event("broker_disconnected")["message"]
        app = make_app("c").start(
            broker_config(f"amqps://guest:guest@localhost:{port}/") + ONE, QUICK, env=trusting
        )
        assert app.client.routes.start("r", 1).wait(30) == 2
        assert app.stop() == 0


def test_a_queue_that_the_broker_refuses_fails_its_runs_and_harms_no_others(app, rabbit):
    config = broker_config(rabbit.url)
    with rabbit.channel() as channel:
        channel.queue_declare(re.search(r"test-\w+", config)[0] + ".step.classic", durable=True)
    routes = app.start(config + ONE, QUICK).client.routes
    with pytest.raises(mop.RouteFailed, match="PRECONDITION_FAILED"):
        routes.start(mop.Route("bad").step("one").step("classic"), 1).wait(30)
    assert routes.start("r", 2).wait(30) == 3
    assert "PRECONDITION_FAILED" in app.status()["broker"]["problem"]
    with rabbit.channel() as channel:
        channel.queue_delete(re.search(r"test-\w+", config)[0] + ".step.classic")
    assert routes.start(mop.Route("mended").step("classic"), 1).status() == "running"
    assert app.events("broker_disconnected") == []


def test_a_busy_instance_still_counts_as_a_consumer_and_its_discard_reaches_the_starter(make_app, rabbit):
    code = """
    class W(mop.Worker):
        @mop.step(attempts=1)
        def one(self, n): n or 1 / 0
        @mop.action
        def hold(self): mark("hold"); wait_for("go")
        @mop.action
        def await_one(self): mark("waiting"); return self.routes.start(mop.Route("r").step("one", "sync"), 7).wait()
    """
    config = broker_config(rabbit.url) + ONE
    a, b = (make_app(name).start(config, code) for name in "ab")

    def consumers():
        return json.loads(a.cli("routes", "--json").stdout)["steps"]["one"]["consumers"]

    until(lambda: consumers() == 2, "b to subscribe")  # an instance runs before it has reached the broker
    with ThreadPoolExecutor() as threads:
        threads.submit(b.client.call, "w", "hold")
        b.wait_for_marks("hold")
        assert [run.wait(30) for run in a.client.routes.start_many("r", [1, 2, 3, 4])] == [1, 2, 3, 4]
        waiting = threads.submit(a.client.call, "w", "await_one")
        a.wait_for_marks("waiting")
        assert consumers() == 2
        b.open("go")
        assert waiting.result() == 7
    with pytest.raises(mop.RouteFailed):
        a.client.routes.start("r", 0, run_id="job").wait(30)
    assert b.cli("routes", "discard", "job").returncode == 0
    until(lambda: a.cli("routes", "show", "job").returncode == 2)


class BareEngine:
    """The engine on a loop of the test's own, with two runs at the step `one` and two replicas for it."""

    def __init__(self, folder, url, namespace, consumer_timeout):
        self.faults, self.ready, self.overdue, events = [], [], [], EventStream()
        events.subscribe(StepReady, self.ready.append)
        events.subscribe(StepOverdue, self.overdue.append)
        self.loop = Loop(self.faults.append)
        self.database = Database(self.loop, StateFolder(str(folder)), events)
        broker = Broker([url], namespace, consumer_timeout=consumer_timeout)
        self.engine = RabbitEngine(self.loop, self.database, events, Secrets(), broker)
        hops, payload = (StepHop("one", "one"),), codec.encode(None)
        runs = [
            advance.begin(advance.Start("r", hops, self.database.instance, 1e9), run_id, payload)
            for run_id in "ab"
        ]
        self.until(lambda: not self.engine.problem)
        started = []
        self.engine.start(runs, True, started.extend, self.faults.append)
        self.until(lambda: started)
        self.engine.serve({"one": Demand(2)})

    def until(self, condition):
        found, deadline, wake = [], self.loop.now + 30, self.loop.timer(lambda: None)

        def goes_on():
            wake.after(0.01)
            found.append(condition())
            return not (found[-1] or self.faults) and self.loop.now < deadline

        self.loop.run(goes_on)
        assert self.faults == []
        assert found[-1]
        return found[-1]

    def take(self, *, ahead):
        return self.until(lambda: self.engine.take("one", ahead=ahead))

    def give_back(self, delivery):
        self.ready.clear()
        self.engine.give_back(delivery)
        self.until(lambda: self.ready)


@pytest.fixture
def bare(tmp_path, rabbit):
    made = []

    def make(consumer_timeout=1800):
        made.append(BareEngine(tmp_path / "state", rabbit.url, Namespace(rabbit).name, consumer_timeout))
        return made[0]

    yield make
    made[0].until(made[0].engine.finish)
    made[0].database.close(10)


def test_a_step_that_is_given_back_is_announced_and_is_next_though_it_was_out_for_long(bare):
    it = bare()
    first, second = it.take(ahead=False), it.take(ahead=True)
    it.until(lambda: it.loop.now > second.since + 0.6)
    it.give_back(second)
    assert (first.run.id, it.engine.take("one", ahead=False)) == ("a", second)


def test_a_step_that_is_given_back_too_late_returns_through_the_broker_to_a_free_replica(bare):
    it = bare(consumer_timeout=2)
    first, second = it.take(ahead=True), it.take(ahead=True)
    it.until(lambda: len(it.overdue) >= 2)
    it.give_back(second)
    it.give_back(first)  # while no more are being fetched
    assert it.engine.take("one", ahead=True) is None
    again = [it.take(ahead=False), it.take(ahead=False)]
    assert {one.run for one in again} == {first.run, second.run}
    assert min(one.since for one in again) > second.since
    assert [event.delivery for event in it.overdue] == [first, second]


def test_a_step_that_is_given_back_after_its_session_was_lost_comes_once(bare):
    it = bare()
    old = [it.take(ahead=True), it.take(ahead=True)]
    old[0].receipt.session.end("cut")
    it.engine.give_back(old[0])
    new = [it.take(ahead=False), it.take(ahead=False)]
    it.engine.give_back(old[1])
    assert sorted(one.run.id for one in new if one not in old) == ["a", "b"]
    assert it.engine.take("one", ahead=False) is None


def test_refreshes_that_come_during_a_count_share_the_next(bare, monkeypatch):
    it, asked, done, declare = bare(), [], [], Declarer.declare
    monkeypatch.setattr(
        Declarer, "declare", lambda *given, **how: asked.append(given[1].name) or declare(*given, **how)
    )
    for steps in [["one"]] * 99 + [["one", "two"]]:
        it.engine.refresh(steps, lambda: done.append(set(it.engine.counts())))
    it.until(lambda: len(done) == 100)
    assert sum(name.endswith(".failed") for name in asked) == 2
    assert done[-1] == {"one", "two"}

"""Private RabbitMQ nodes on loopback. RABBITMQ_BIN names another version's folder of scripts."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pika
import psutil
from pika.adapters.utils.connection_workflow import AMQPConnectorStackTimeout

from ipc import codec
from mop.engines.rabbitmq.amqp.queues import Queues
from mop.route_model.formats import Failure, write
from mop.route_model.hops import StepHop
from mop.route_model.run import Run
from support import free_port, need, until

BIN = Path(os.environ.get("RABBITMQ_BIN", "/usr/lib/rabbitmq/bin"))
_LOOPBACK = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
# Erlang spins by yielding the CPU, so on a busy machine one `rabbitmqctl` would take half a minute.
_NO_SPINNING = "+sbwt none +sbwtdcpu none +sbwtdio none"


class Node:
    def __init__(self, cluster, name, settings):
        self.name, self.port, self.process = name, free_port(), None
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/"
        self.folder = cluster.folder / name.partition("@")[0]
        self.folder.mkdir()
        (self.folder / "env").touch()
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\ndistribution.listener.interface = 127.0.0.1\n{settings}\n"
        )
        self._env = cluster.env | {
            "RABBITMQ_NODENAME": name,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "env"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{_LOOPBACK} {_NO_SPINNING}",
            "RABBITMQ_CTL_ERL_ARGS": f"{_LOOPBACK} {_NO_SPINNING}",
        }

    def launch(self):
        with open(self.folder / "output", "ab") as output:
            self.process = subprocess.Popen(
                [BIN / "rabbitmq-server"],
                env=self._env,
                cwd=self.folder,
                stdout=output,
                stderr=output,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def wait_until_up(self):
        def up():
            assert self.process.poll() is None, (self.folder / "output").read_text()
            with contextlib.suppress(pika.exceptions.AMQPError, AMQPConnectorStackTimeout), self.channel():
                return True

        until(up, "RabbitMQ to start", timeout=120)

    def kill(self):
        if self.process and self.process.poll() is None:
            doomed = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            for process in doomed:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
            psutil.wait_procs(doomed, 10)

    def control(self, *arguments):
        command = [BIN / "rabbitmqctl", "--node", self.name, "--quiet", *arguments]
        return subprocess.run(
            command, env=self._env, check=True, capture_output=True, text=True, timeout=60
        ).stdout

    @contextlib.contextmanager
    def alarm(self):
        self.control("set_disk_free_limit", "100000GB")
        try:
            yield
        finally:
            self.control("set_disk_free_limit", "1MB")

    @contextlib.contextmanager
    def max_message_size(self, size):
        """As in rabbitmq.conf, for the channels that open meanwhile."""
        change = (
            "application:set_env(rabbit, max_message_size, {0}), persistent_term:put(max_message_size, {0})."
        )
        self.control("eval", change.format(size))
        try:
            yield
        finally:
            self.control("eval", change.format(16 * 2**20))

    @contextlib.contextmanager
    def channel(self, url=None):
        with pika.BlockingConnection(pika.URLParameters(url or self.url)) as connection:
            yield connection.channel()


class Cluster:
    def __init__(self, size=1, settings=""):
        need((BIN / "rabbitmq-server").exists() and shutil.which("epmd"), "RabbitMQ to be installed")
        self.folder, port = Path(tempfile.mkdtemp()), free_port()
        (self.folder / ".erlang.cookie").write_text(os.urandom(16).hex())
        (self.folder / ".erlang.cookie").chmod(0o600)
        self.env = os.environ | {
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "LANG": "C.UTF-8",
        }
        self._epmd = subprocess.Popen(["epmd", "-address", "127.0.0.1", "-port", str(port)])
        names = [f"n{number}@localhost" for number in range(size)]
        if size > 1:
            settings += "\ncluster_formation.peer_discovery_backend = classic_config"
            settings += "".join(
                f"\ncluster_formation.classic_config.nodes.{n} = {name}" for n, name in enumerate(names, 1)
            )
        self.nodes = [Node(self, name, settings) for name in names]

    def __enter__(self):
        try:
            for node in self.nodes:
                node.launch()
            for node in self.nodes:
                node.wait_until_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for node in self.nodes:
            node.kill()
        self._epmd.kill()
        self._epmd.wait()
        shutil.rmtree(self.folder)


class Namespace:
    """One application's queues on a shared node, as an operator sees them."""

    def __init__(self, node, *, own_vhost=False, **more):
        self.node, self.name = node, f"test-{os.urandom(4).hex()}"
        self.vhost, self.url = (self.name, node.url + self.name) if own_vhost else ("/", node.url)
        if own_vhost:
            node.control("add_vhost", self.vhost)
            self.control("set_permissions", "guest", ".*", ".*", ".*")
        self.config = broker_config(self.url, namespace=self.name, **more)

    def control(self, command, *arguments):
        return self.node.control(command, "--vhost", self.vhost, *arguments)

    def set_policy(self, queues, kind="policy", **keys):
        definition = json.dumps({key.replace("_", "-"): value for key, value in keys.items()})
        self.control(f"set_{kind}", self.name, f"^{self.name}.{queues}", definition, "--apply-to", "queues")

    def clear_policy(self, kind="policy"):
        self.control(f"clear_{kind}", self.name)

    def ready(self, queue):
        with self.node.channel(self.url) as channel:
            return channel.queue_declare(f"{self.name}.{queue}", passive=True).method.message_count

    def quorum_queues(self):
        rows = (line.split("\t") for line in self.control("list_queues", "name", "type").splitlines())
        return [name for name, kind in rows if name.startswith(self.name) and kind == "quorum"]

    def add_run(self, run_id, step, payload):
        """As an instance that has gone started it, long ago."""
        run = Run(1, run_id, "r", (StepHop(step, step),), codec.encode(payload), "gone", started=1e9)
        with self.node.channel(self.url) as channel:
            channel.confirm_delivery()
            channel.basic_publish("", Queues(self.name).step(step).name, write(run), mandatory=True)

    def add_failures(self, count, payload=None):
        """As an instance that has gone left them: run-0, run-1 and so on, at the step `bad`."""
        queue, hops = Queues(self.name).failed, (StepHop("bad", "bad"),)
        with self.node.channel(self.url) as channel:
            before = channel.queue_declare(queue.name, durable=True, arguments=queue.arguments).method
            for n in range(count):
                run = Run(1, f"run-{n}", "r", hops, codec.encode(payload), "gone")
                failure = Failure(1, run.id, "bad", "no luck", "a line\n" * 40, 1e9 + n, write(run))
                channel.basic_publish("", queue.name, write(failure), pika.BasicProperties(delivery_mode=2))
            until(lambda: self.ready("failed") == before.message_count + count, "the failures", timeout=120)

    @contextlib.contextmanager
    def without_a_leader(self, queue):
        """Its one member is stopped, which clients cannot tell from a lost majority."""
        server = f"quorum_queues, {{'%2F_{self.name}.{queue}', node()}}"
        self.node.control("eval", f"ok = ra:stop_server({server}).")
        try:
            yield
        finally:
            self.node.control("eval", f"ra:restart_server({server}).")


def broker_config(*urls, **more):
    """Each use gets a namespace of its own."""
    keys = {"url": list(urls), "namespace": f"test-{os.urandom(4).hex()}", **more}
    return 'name = "shop"\n' + "".join(f"broker.{key} = {json.dumps(value)}\n" for key, value in keys.items())

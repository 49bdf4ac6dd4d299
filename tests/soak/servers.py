"""The servers that an engine needs, private to one soak."""

import contextlib
import shutil
from typing import NamedTuple

from support.rabbit import Cluster, Node, broker_config
from support.redis_server import RedisServer

ENGINES = ("sqlite", "rabbitmq")


class Servers(NamedTuple):
    config: str = ""
    redis: RedisServer | None = None
    broker: Node | None = None


@contextlib.contextmanager
def servers_for(engine, logs_to):
    if engine == "sqlite":
        yield Servers()
        return
    with contextlib.closing(RedisServer().start()) as redis, Cluster() as cluster:
        (broker,) = cluster.nodes
        # With a short heartbeat, some freezes cost the connection and some do not.
        config = broker_config(f"{broker.url}?heartbeat=2") + f'bus.url = "{redis.url}"\n'
        try:
            yield Servers(config, redis, broker)
        finally:
            for log in broker.folder.glob("*.log"):
                shutil.copy(log, logs_to)

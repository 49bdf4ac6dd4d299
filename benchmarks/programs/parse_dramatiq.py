"""The parsing job as a group of Dramatiq, with Redis as its broker and its backend. The caller joins."""

import dramatiq
import parsing
import redis
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Retries
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

client = redis.Redis(unix_socket_path="redis.sock")
results = Results(backend=RedisBackend(client=client), store_results=True)
dramatiq.set_broker(RedisBroker(client=client, middleware=[Retries(), results]))
count = dramatiq.actor(parsing.count)


def job(files: list[str]) -> parsing.Counts:
    group = dramatiq.group(count.message(file) for file in files).run()
    return parsing.join(group.get_results(block=True, timeout=100_000))

"""The bus on Redis. One thread runs commands and one listens, so an absent Redis never delays the loop."""

import contextlib
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ipc import requests
from ipc.status import BusStatus, Status
from ipc.wire import pack_plain, unpack_plain
from mop.events.storage import BusMessageIgnored
from mop.loop.handover import Handover
from mop.replicas.supervisor import Supervisor
from mop.server.server import LATER, Caller
from mop.services.bus import redis_scripts as scripts
from mop.services.bus.bus import INSTANCES
from mop.services.bus.redis_problems import COMMANDS, SUBSCRIPTION, Problems
from mop.services.bus.redis_subscription import Subscription
from mop.services.bus.redis_table import UNDONE, Command, RedisTable
from mop.services.bus.subscribers import Subscribers
from mop.services.kv.operations import apply
from worker_runtime.errors import Error, Unavailable
from worker_runtime.values import decode, encode

EVENT_FORMAT = 1
MAX_WAITING_BYTES = 256 * 1024 * 1024
_CALL_OVERHEAD = 1024
_MOST_TOGETHER, _MOST_BYTES_TOGETHER = 32, 1024 * 1024
_LEAST_WEIGHT = 160 * 1024  # so that about 100 replies at most wait for the loop
_FRESH_FOR = 0.005
_TIMEOUT, _PATIENCE_AT_THE_END = 5.0, 1.0
_LONGEST_WAIT_IN_LINE = 20.0  # with _TIMEOUT, under the 30 s after which the caller has given up
_PROBE_EVERY = 1.0
_RECONNECT_EVERY = 15.0  # an old primary that was never demoted gives no sign that the address has moved

# Redis answered, and changed nothing. After any other error, a call may have been applied.
_REFUSALS = (redis.ResponseError, redis.BusyLoadingError, redis.AuthenticationError)

_Failed = Callable[[Error], object]


class _Job(NamedTuple):
    submitted: float
    size: int
    work: Callable[[], Any]
    done: Callable[[Any], object]
    failed: _Failed
    command: Command | None
    """Is tried in place of `work`, and can be sent with others of its kind."""


def _ignore(outcome: object) -> None:
    pass


def _size(data: object) -> int:
    if isinstance(data, list | tuple):
        return sum(map(_size, data))
    return len(data) if isinstance(data, bytes | str) else 0


def _open_client(url: str, **options: Any) -> Any:
    return redis.Redis.from_url(
        url,
        socket_timeout=_TIMEOUT,
        socket_connect_timeout=_TIMEOUT,
        retry=Retry(NoBackoff(), 0),  # a retry could apply an increment twice
        encoding_errors="surrogatepass",
        **options,
    )


class _Commands:
    """Runs calls in order on a thread. Between them it tries `probe`, and reconnects if that fails."""

    def __init__(
        self, supervisor: Supervisor, url: str, problems: Problems, probe: Callable[[], None]
    ) -> None:
        self._loop, self._mask = supervisor.loop, supervisor.journal.secrets.mask
        self._problems, self._probe = problems, probe
        self.client = _open_client(url, redis_connect_func=self._greet)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._results, self._waiting_bytes = Handover(supervisor.loop), 0
        self._ended: list[tuple[int, Callable[[], object]]] = []
        self._ended_bytes = 0
        self._link: Any = None
        self._server: str | None = None
        self._failure: Unavailable | None = None
        self._lost_at = self._probe_at = self._connected_at = self._sent_at = 0.0
        self._thread = threading.Thread(target=self._run, name="mop-bus", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_PATIENCE_AT_THE_END)

    def submit(
        self,
        work: Callable[[], Any],
        done: Callable[[Any], object] = _ignore,
        failed: Callable[[Error], object] = _ignore,
        size: int = 0,
        command: Command | None = None,
    ) -> None:
        size += _CALL_OVERHEAD
        if self._waiting_bytes + size > MAX_WAITING_BYTES:
            self._loop.soon(partial(failed, Unavailable("too many calls are waiting for Redis")))
        else:
            self._waiting_bytes += size
            self._jobs.put(_Job(time.monotonic(), size, work, done, failed, command))

    def server(self) -> str:
        if self._server is None:
            try:
                self._server = str(self.client.info("server")["run_id"])
            except (redis.ResponseError, KeyError):  # INFO is optional, so each connection counts as another
                self._server = os.urandom(8).hex()
        return self._server

    def disconnect(self) -> None:
        """The next command looks the address up anew. redis-py would keep a connection to a replica."""
        self.client.connection_pool.disconnect()

    def describe(self, error: Exception) -> str:
        code = getattr(error, "status_code", None) or ""  # redis-py takes some codes off the text
        words = f"{code} {str(error).removeprefix(code).strip()}".strip()
        return self._mask(f"the bus cannot use Redis: {words}")

    def _greet(self, connection: Any) -> None:
        self._server, self._connected_at = None, time.monotonic()
        connection.on_connect()

    def _run(self) -> None:
        following: list[_Job | None] = []
        while True:
            if time.monotonic() >= self._probe_at:
                if time.monotonic() - self._connected_at > _RECONNECT_EVERY:
                    self.disconnect()
                self._passes_probe()
            try:
                patience = max(0.0, self._probe_at - time.monotonic())
                job = following.pop() if following else self._jobs.get(timeout=patience)
            except queue.Empty:
                continue
            if job is None:
                return
            if self._failure and job.submitted < self._lost_at:  # or each would wait out a timeout
                self._fail(job, self._failure)
            elif time.monotonic() - job.submitted > _LONGEST_WAIT_IN_LINE:
                self._fail(job, Unavailable("Redis is too slow for the calls that are waiting for it"))
            else:
                self._perform(self._with_its_like(job, following))
            self._hand_over()
            del job  # which may hold a large value

    def _with_its_like(self, first: _Job, following: list[_Job | None]) -> list[_Job]:
        """Only of one kind, since a read or a deletion could overtake a write that has to be repeated."""
        jobs, room = [first], _MOST_BYTES_TOGETHER - first.size
        while first.command and len(jobs) < _MOST_TOGETHER and room > 0 and not self._jobs.empty():
            job = self._jobs.get()
            if not (job and job.command and job.command.kind is first.command.kind):
                following.append(job)
                break
            jobs.append(job)
            room -= job.size
        return jobs

    def _perform(self, jobs: list[_Job]) -> None:
        refused = self._attempt(jobs)
        # The fault is known already, or is these calls' alone; or else a new connection may find a cure.
        if refused and not (self._failure or self._passes_probe()) and self._passes_probe():
            refused = self._attempt([job for job, _ in refused])
        for job, problem in refused:
            if not self._failure:
                self._results.give(partial(self._problems.note_refusal, problem), 0)
            self._fail(job, Unavailable(problem))

    def _attempt(self, jobs: list[_Job]) -> list[tuple[_Job, str]]:
        """Ends each of them, except for those that Redis refuses."""
        left, refused = deque(jobs), []
        try:
            for command in self._send([job.command for job in jobs if job.command]):
                try:
                    result = command.read(self._link.read_response())
                except redis.ResponseError as error:
                    refused.append((left.popleft(), self.describe(error)))
                else:
                    left.rotate(-1) if result is UNDONE else self._succeed(result, left.popleft())
            while left:
                try:
                    self._succeed(left[0].work(), left[0])
                except Error as error:
                    self._fail(left[0], error)
                except _REFUSALS as error:
                    refused.append((left[0], self.describe(error)))
                left.popleft()
        except Exception as error:
            if isinstance(error, _REFUSALS) and len(jobs) == 1:
                return [(jobs[0], self.describe(error))]
            self._note_failure(error)
            for job in left:
                self._fail(job, Unavailable(self.describe(error)))
        return refused

    def _send(self, commands: list[Command]) -> list[Command]:
        """Not as redis-py's pipeline, which would hold all the replies at once."""
        if commands:
            if time.monotonic() - self._sent_at > _FRESH_FOR:  # the pool replaces one that Redis has closed
                self._link = self.client.connection_pool.get_connection()
                self.client.connection_pool.release(self._link)
            self._link.send_packed_command(self._link.pack_commands([it.words for it in commands]))
            self._sent_at = time.monotonic()
        return commands

    def _succeed(self, result: object, job: _Job) -> None:
        self._ended.append((job.size, partial(job.done, result)))
        self._ended_bytes += _size(result)
        if self._ended_bytes > _MOST_BYTES_TOGETHER:
            self._hand_over()

    def _fail(self, job: _Job, error: Error) -> None:
        """With a copy, since a traceback would keep values alive."""
        self._ended.append((job.size, partial(job.failed, type(error)(*error.args))))

    def _hand_over(self) -> None:
        ended, size, self._ended, self._ended_bytes = self._ended, self._ended_bytes, [], 0
        if ended:
            self._results.give(partial(self._finish, ended), max(size, len(ended) * _LEAST_WEIGHT))

    def _finish(self, ended: list[tuple[int, Callable[[], object]]]) -> None:
        for size, outcome in ended:
            self._waiting_bytes -= size
            self._loop.call(outcome)

    def _passes_probe(self) -> bool:
        try:
            self._probe()
        except Exception as error:
            self._note_failure(error)
            return False
        if self._failure or not self._probe_at:
            self._results.give(partial(self._problems.note, COMMANDS, None), 0)
        self._failure, self._probe_at = None, time.monotonic() + _PROBE_EVERY
        return True

    def _note_failure(self, error: Exception) -> None:
        self.disconnect()
        self._failure, self._probe_at = Unavailable(self.describe(error)), time.monotonic() + _PROBE_EVERY
        if not isinstance(error, _REFUSALS):
            self._lost_at = time.monotonic()
        self._results.give(partial(self._problems.note, COMMANDS, str(self._failure)), 0)


class RedisBus:
    def __init__(
        self,
        supervisor: Supervisor,
        url: str,
        instance: str,
        own_status: Callable[[], Status],
        subscribers: Subscribers,
    ) -> None:
        self._events, self._instance = supervisor.events, instance
        self._own_key, self._own_status, self._subscribers = INSTANCES + instance, own_status, subscribers
        self._status_ttl = max(3 * supervisor.config.health.interval, 3)
        self._problems = Problems(supervisor, self.announce)
        self._commands = _Commands(supervisor, url, self._problems, self._probe)
        self._client, self._submit = self._commands.client, self._commands.submit
        self._prefix = f"mop:{quote(supervisor.config.name, safe='', errors='surrogateescape')}:"
        # Channels, unlike keys, are common to all of a server's databases.
        self._channel = f"{self._prefix}events:{self._client.connection_pool.connection_kwargs.get('db', 0)}"
        self._absent_key = f"{self._prefix}probe"
        self._table = RedisTable(self._client, f"{self._prefix}key:", self._commands.server)
        self._run_id = os.urandom(8).hex()
        heard = Handover(supervisor.loop)
        self._subscription = Subscription(
            _open_client(url),
            self._channel,
            f"{self._prefix}probe:{self._run_id}",
            pack_plain((EVENT_FORMAT, self._run_id, None, None))[:-2],
            lambda data: heard.give(partial(self._receive, data), len(data)),
            lambda error: supervisor.loop.soon_from_thread(
                partial(self._problems.note, SUBSCRIPTION, self._commands.describe(error) if error else None)
            ),
        )
        self._subscription.start()
        self._commands.start()

    def serve(self, request: requests.SpaceRequest, caller: Caller) -> object:
        work, command = partial(apply, self._table, request), self._table.command(request)
        self._submit(work, caller.answer, caller.refuse, _size(request), command)
        return LATER

    def publish(self, request: requests.Publish, caller: Caller) -> object:
        message = pack_plain((EVENT_FORMAT, self._run_id, request.topic, request.value))
        words = self._publishing(self._channel, message)
        self._submit(
            partial(self._client.execute_command, *words),
            lambda _: self._subscribers.publish(request, caller),
            caller.refuse,
            len(message),
            Command(requests.Publish, words, int),
        )
        return LATER

    def instances(self, request: requests.GetInstances, caller: Caller) -> object:
        """A page at a time, so that other calls go on while a large database is searched."""
        others: dict[str, Status] = {}

        def gather(page: tuple[list[tuple[str, bytes | None]], str | None]) -> None:
            try:
                others.update((key, decode(status)) for key, status in page[0] if status)
            except Error as error:
                caller.refuse(error)
                return
            if page[1] is None:
                caller.answer([self._own_status(), *(others[key] for key in sorted(others))])
            elif caller.waiting:
                self._submit(partial(self._read_statuses, page[1]), gather, caller.refuse)

        self._submit(partial(self._read_statuses, None), gather, caller.refuse)
        return LATER

    def status(self) -> BusStatus:
        problems = self._problems
        return {"engine": "redis", "connected": problems.connected, "problem": problems.worst}

    def announce(self) -> None:
        if self._problems.writable:
            status = encode(self._own_status())
            self._submit(
                partial(self._table.write, self._own_key, status, self._status_ttl), size=len(status)
            )

    def claim_slot(self, worker: str, slot: int, done: Callable[[int], None], failed: _Failed) -> None:
        self._submit(lambda: int(self._on_slot(scripts.CLAIM, worker, slot)), done, failed)

    def give_back_slot(self, worker: str, slot: int) -> None:
        self._submit(partial(self._on_slot, scripts.GIVE_BACK, worker, slot))

    def lease_slot(
        self, route: str, slot: int, seconds: float, done: Callable[[tuple[int, int]], None], failed: _Failed
    ) -> None:
        self._submit(
            lambda: tuple(self._on_lease(scripts.LEASE, route, slot, int(seconds * 1000))), done, failed
        )

    def end_lease(self, route: str) -> None:
        self._submit(partial(self._on_lease, scripts.END_LEASE, route))

    def settle_slot(self, route: str, slot: int, done: Callable[[object], None], failed: _Failed) -> None:
        self._submit(partial(self._on_lease, scripts.SETTLE, route, slot), done, failed)

    def close(self) -> None:
        self._submit(partial(self._table.remove, self._own_key))
        self._commands.close()

    def _on_slot(self, script: str, worker: str, slot: int) -> Any:
        return self._client.eval(script, 1, f"{self._prefix}cron:{worker}", slot, self._run_id)

    def _on_lease(self, script: str, route: str, *arguments: int) -> Any:
        """The owner outlasts a restart, since only that instance knows whether it stored the run."""
        return self._client.eval(script, 1, f"{self._prefix}route:{route}", self._instance, *arguments)

    def _publishing(self, channel: str, message: bytes) -> tuple[object, ...]:
        """Its reply is how many heard it on that very server."""
        return "EVAL", scripts.PUBLISH, b"1", self._absent_key, channel, message

    def _read_statuses(self, cursor: str | None) -> tuple[list[tuple[str, bytes | None]], str | None]:
        keys, following = self._table.page(INSTANCES, cursor)
        return [(key, self._table.read(key)) for key in keys if key != self._own_key], following

    def _probe(self) -> None:
        self._client.set(self._absent_key, b"", xx=True)  # refused as any write is, but writes nothing
        was_subscribed = self._subscription.is_open
        heard = self._client.execute_command(*self._publishing(self._subscription.own_channel, b""))
        if not heard and was_subscribed:
            self._commands.disconnect()  # either of the two may be the one that was left behind
            self._subscription.move()

    def _receive(self, data: bytes) -> None:
        with contextlib.suppress(ValueError, TypeError):
            match unpack_plain(data):
                case [int(version), str(), str(topic), bytes(value)] if version == EVENT_FORMAT:
                    self._subscribers.deliver(topic, value, False)
                    return
        self._events.emit(BusMessageIgnored())

"""Small calls of `store` have a lane of their own, and keep their order with those that do not take it."""

import asyncio
import contextlib
import random
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, until
from support.app import App

import mop
from ipc import requests
from ipc.store_lane import KINDS, MOST_BYTES, STORE_SOCKET
from ipc.wire import pack_plain, unpack_plain
from worker_runtime.client.connection import Connection
from worker_runtime.values import encode


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    app = App(tmp_path_factory.mktemp("lane"))
    try:
        yield app.start('workers.w.target = "app:W"', "class W(mop.Worker): pass")
    finally:
        app.tear_down()


def open_line(app):
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.settimeout(PATIENCE)
    with contextlib.chdir(app.folder):
        line.connect(f".mop/{STORE_SOCKET}")
    return line


def packet(request):
    return bytes([KINDS.index(type(request))]) + pack_plain(request)


def database(app):
    return contextlib.closing(sqlite3.connect(app.folder / ".mop/state.db", isolation_level=None))


def test_what_does_not_fit_the_lane_goes_the_other_way(running):
    store, ask = running.client.store, Connection(str(running.folder / ".mop")).store_lane.ask
    assert ask(requests.Put("store", "small", encode(1))) == [None]
    assert ask(requests.Get("store", "small")) == [encode(1)]
    for size in [*range(MOST_BYTES - 32, MOST_BYTES + 2), 9_000_000]:
        store.put("edge", value := random.randbytes(size))
        assert (store.get("edge"), store.exists("edge")) == (value, True)
    assert ask(requests.Get("store", "edge")) == []
    long_keys = [f"long/{number:01000}" for number in range(100)]
    for key in long_keys:
        store.put(key, 0)
    assert store.keys("long/") == long_keys


def test_a_bad_packet_is_declined_and_a_bad_write_fails_alone(running):
    chance, store = random.Random(1), running.client.store
    packets = [packet(requests.Put("states", "w.0", b"junk")), packet(requests.Put("store", "a", "text"))]
    with open_line(running) as line:
        for one in [*packets, *(chance.randbytes(chance.randint(1, 60)) for _ in range(200))]:
            line.send(one)
            assert unpack_plain(line.recv(100)) == [], one
    store.put("text", "x")

    def count(_):
        with pytest.raises(mop.Invalid, match="cannot add"):
            store.increment("text")
        return store.increment("count")

    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(count, range(100))) == list(range(1, 101))


def test_behind_a_stalled_database_an_earlier_write_never_lands_on_a_later_one(running):
    client = running.client

    async def stall(blocker, line):
        blocker.execute("BEGIN IMMEDIATE")
        ahead = asyncio.gather(*(client.aio.store.put("queued", number) for number in range(100)))
        await asyncio.sleep(0)
        await client.aio.shared.get("behind them on their connection")
        with open_line(running) as impatient:
            impatient.send(packet(requests.Put("store", "given up", encode(1))))
        line.send(packet(requests.Put("store", "queued", encode("latest"))))
        blocker.execute("ROLLBACK")
        await ahead

    with database(running) as blocker, open_line(running) as line:
        asyncio.run(stall(blocker, line))
        was_done = bool(unpack_plain(line.recv(100)))
    assert (client.store.get("queued"), client.store.exists("given up")) == (
        "latest" if was_done else 99,
        False,
    )


def test_a_listing_leaves_out_what_has_expired_and_keeps_odd_keys(running):
    store, keys = running.client.store, ["odd", "odd\0", "odd\0\0", "odd\xff", "odd\U0010ffff"]
    for key in keys:
        store.put(key, 0)
    store.put("odd one out", 0, ttl=0.01)
    until(lambda: not store.exists("odd one out"))
    assert store.keys("odd") == keys
    store.put("", 0)
    assert store.keys()[0] == ""

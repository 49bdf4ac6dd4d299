"""The pieces that make requests quick, without a running MOP."""

import socket
import weakref

import pytest

from ipc import requests, watch
from ipc.stream import Reader, Writer
from ipc.wire import pack_plain
from mop.loop.loop import Loop
from mop.server.envelopes import Envelopes, Unreadable
from mop.server.peer import Peer, Peers


class Sender:
    """On a false clock, where giving way takes `turn` seconds, and a message `delay`."""

    def __init__(self, monkeypatch, cpus=2):
        self.now, self.turn = 0.0, 1e-6
        monkeypatch.setattr(watch, "monotonic", lambda: self.now)
        monkeypatch.setattr(watch.os, "sched_yield", lambda: setattr(self, "now", self.now + self.turn))
        monkeypatch.setattr(watch.os, "sched_getaffinity", lambda pid: range(cpus))
        self._watch = watch.Watch(lambda: ["message"] if self.now >= self._due else [])

    def send(self, count, delay):
        """How many were seen by watching, and the seconds that each cost."""
        began, seen = self.now, 0
        for _ in range(count):
            self._due = self.now + delay
            seen += bool(self._watch.look())
        return seen, (self.now - began) / count


@pytest.mark.parametrize("turn", [1e-6, 3e-3], ids=["late messages", "a busy machine"])
def test_watching_in_vain_costs_about_a_microsecond_a_wait_and_resumes_when_it_pays(monkeypatch, turn):
    sender = Sender(monkeypatch)
    assert sender.send(1000, 20e-6)[0] == 1000
    sender.turn = turn
    assert sender.send(50_000, 1e-3)[1] < 1.25e-6
    sender.turn = 1e-6
    assert sender.send(5000, 20e-6)[0] > 1900


def test_nothing_is_watched_for_on_a_lone_cpu(monkeypatch):
    assert Sender(monkeypatch, cpus=1).send(1000, 20e-6) == (0, 0)


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        theirs.setblocking(False)
        yield ours, Reader(theirs, usual_read=2**20)


def test_gathered_frames_go_in_order_with_the_next_write_a_push_or_a_full_buffer(pair):
    writer, reader = Writer(pair[0], pytest.fail, pytest.fail), pair[1]
    writer.write(b"a", more=True)
    with pytest.raises(BlockingIOError):
        reader.read()
    writer.write(b"b")
    assert reader.read() == [b"a", b"b"]
    writer.write(b"c", more=True)
    writer.push()
    assert reader.read() == [b"c"]
    for _ in range(5):
        writer.write(bytes(1000), more=True)
    assert len(reader.read()) == 5


def test_a_backlog_is_announced_once_and_ends_with_its_connection(pair):
    told = []
    writer = Writer(pair[0], told.append, pytest.fail)
    size = writer.write(bytes(2**23))
    assert 0 < size < writer.write(b"a", more=True) == writer.push()
    assert told == [True]
    pair[0].close()
    writer.clear()
    with pytest.raises(OSError, match="Bad file"):
        writer.write(bytes(2**23))


def test_a_request_is_read_alike_in_one_pass_and_in_two():
    envelopes = Envelopes()
    envelopes.expect(requests.Get)
    for key in ("plain", "lone \ud800"):
        request = requests.Get("shared", key)
        assert envelopes.read(pack_plain((7, 3, "Get", request))) == (7, 3, request)
    for name, fields in [("Get", ["shared", b"key"]), ("Get", []), ("Put", ["shared", "key"])]:
        with pytest.raises(Unreadable) as raised:
            envelopes.read(pack_plain((7, None, name, fields)))
        assert raised.value.id == 7


def test_a_closed_connection_is_freed_without_the_collector():
    ours, theirs = socket.socketpair()
    with theirs:
        peer = Peer(Peers(Loop(print), print), ours)
        peer.close()
        reference, peer = weakref.ref(peer), None
        assert reference() is None

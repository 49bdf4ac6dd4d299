"""One byte back and forth between two processes, over ZeroMQ REQ/REP on a Unix socket."""

import os

import zmq
from reporting import Meter

ENDPOINT = "ipc://round-trips"


def answer() -> None:
    socket = zmq.Context().socket(zmq.REP)
    socket.bind(ENDPOINT)
    while True:
        socket.send(socket.recv())


def ask() -> None:
    socket = zmq.Context().socket(zmq.REQ)
    socket.connect(ENDPOINT)
    socket.send(b"?")
    socket.recv()  # connecting is not part of the rate
    meter = Meter()
    while True:
        socket.send(b"?")
        socket.recv()
        meter.tick()


if __name__ == "__main__":
    if os.fork():
        ask()
    else:
        answer()

"""Probes and alerts reach a URL in one way."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mop.builtins import command
from worker_runtime.system import direct_http


@pytest.mark.parametrize(("url", "port"), [("http://[::1]/", 80), ("http://[::1]:81/", 81)])
def test_an_ipv6_address_stays_whole(url, port):
    connection, _, _ = direct_http.prepare(url, 1)  # it is never opened
    assert (connection.host, connection.port) == ("::1", port)


def test_a_probe_sends_its_path_as_a_browser_would_and_its_password():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        command._get(f"http://:pw@127.0.0.1:{server.server_port}/santé?q=a b&r=%2F", 30)
    assert asked == [("/sant%C3%A9?q=a%20b&r=%2F", "Basic OnB3")]

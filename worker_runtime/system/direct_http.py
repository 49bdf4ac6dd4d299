"""Reaches a URL as it is written: `http.client` asks no proxy, and follows no redirect."""

import base64
import http.client
from urllib.parse import quote, unquote, urlsplit


def prepare(url: str, timeout: float) -> tuple[http.client.HTTPConnection, str, dict[str, str]]:
    """A connection that is yet to be opened, with the path and the headers for its request."""
    parts, headers = urlsplit(url), {}
    if parts.username is not None:
        credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    path = quote((parts.path or "/") + (parts.query and f"?{parts.query}"), safe="%/?&=:@!$'()*+,;[]")
    # With no port, it would take the end of an IPv6 address for one.
    return kind(parts.hostname or "", parts.port or kind.default_port, timeout=timeout), path, headers

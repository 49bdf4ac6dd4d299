"""Sockets that the parent binds for a worker's replicas to share, so that a restart refuses no connection."""

import socket
from collections.abc import Collection

Address = tuple[str, int]


class Ports:
    def __init__(self) -> None:
        self._bound: dict[Address, socket.socket] = {}

    def descriptor(self, address: Address) -> int:
        """It is only bound: connections are refused until a replica is ready, and listens."""
        if address not in self._bound:
            host, port = address
            bound = socket.socket(
                socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
            )
            try:
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                bound.bind(address)
            except OSError as error:
                bound.close()
                ours = any(port == other for _, other in self._bound)
                fix = (
                    "MOP holds that port itself; stop its worker first"
                    if ours
                    else "free the port, or change `listen`"
                )
                reason = f"cannot listen on {host}:{port}: {error.strerror}; {fix}"
                raise OSError(error.errno, reason) from None
            self._bound[address] = bound
        return self._bound[address].fileno()

    def keep_only(self, addresses: Collection[Address | None]) -> None:
        """A socket that no replica will serve must close, or its clients would wait for ever."""
        for address in self._bound.keys() - addresses:
            self._bound.pop(address).close()

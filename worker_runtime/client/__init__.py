"""The client of a running application: what `mop.connect` returns, and a worker's `supervisor`."""

from typing import Any, Self

from ipc import requests
from worker_runtime.client.connection import Connection


class Client:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def status(self) -> dict[str, Any]:
        """The same data as `mop status --json`."""
        status: dict[str, Any] = self._connection.request(requests.GetStatus())
        return status

    def shutdown(self) -> None:
        """Begin the ordered stop, without waiting for it."""
        self._connection.request(requests.Shutdown())

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

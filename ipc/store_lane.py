"""The store's lane: one small request at a time, straight to a thread that uses the database.

A request is one packet: the place of its kind in `KINDS`, as a byte, and then its fields. The answer is
a list of the result alone. An empty one says that nothing was done, and that the service lane must be asked.
"""

from typing import get_args

from ipc import requests
from ipc.stream import SOCKETS_FOLDER

STORE_SOCKET = f"{SOCKETS_FOLDER}/store"
MOST_BYTES = 64 * 1024
KINDS = get_args(requests.SpaceRequest)
READS = frozenset({requests.Get, requests.Exists, requests.Keys})

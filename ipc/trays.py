"""A file in memory to which a worker adds a chunk's results, each after its length, for the caller."""

import os
import struct

from ipc.large import MIB, Large

_LENGTH = struct.Struct("!I")
_MOST_BYTES = 8 * MIB


def add(tray: Large, result: bytes) -> bool:
    """Returns whether it did. A part of a result at the end is as good as none."""
    entry = _LENGTH.pack(len(result)) + result
    tray.written += len(entry)
    try:
        return tray.written <= _MOST_BYTES and os.write(tray.descriptor, entry) == len(entry)
    except OSError:
        return False


def count_empty(tray: Large) -> int:
    """Of a tray that is given nothing but empty entries."""
    return os.fstat(tray.descriptor).st_size // _LENGTH.size


def read(tray: Large) -> list[bytes]:
    data, results, end = tray.view().tobytes(), [], 0
    while (start := end + _LENGTH.size) <= len(data):
        if (end := start + _LENGTH.unpack_from(data, end)[0]) <= len(data):
            results.append(data[start:end])
    return results

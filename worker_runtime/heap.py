"""Prepares the fork server's heap, so that its children go on sharing as much of it as they can."""

import gc

_SIZES = range(48, 513, 16)
_BYTES_OVERHEAD = 33
_MOST_PLUGS, _FRESH_RUN = 20_000, 12 * 1024
_plugs: list[object] = []


def settle() -> None:
    gc.collect()
    _plug_holes()
    gc.freeze()  # or each child's first collection writes to every object


def _plug_holes() -> None:
    """Imports leave free slots all over the heap. A child that used one would have to copy its whole page."""
    for size in _SIZES:
        length, run, last = size - _BYTES_OVERHEAD, 0, 0
        for _ in range(_MOST_PLUGS):
            _plugs.append(plug := bytes(length))
            run, last = run + size if id(plug) == last + size else 0, id(plug)
            if run >= _FRESH_RUN:
                break

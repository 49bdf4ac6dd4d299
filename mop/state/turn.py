"""A lock for two threads that alternate. A plain one would go straight back to the busier of them."""

import threading


class Turn:
    def __init__(self) -> None:
        self._next, self._present = threading.Lock(), threading.Lock()

    def __enter__(self) -> bool:
        """Returns whether it had to wait."""
        with self._next:
            return not self._present.acquire(False) and self._present.acquire()

    def __exit__(self, *exception: object) -> None:
        self._present.release()

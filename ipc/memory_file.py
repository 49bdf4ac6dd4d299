"""A large value in a file that has no name and no disk. The kernel frees it when its last holder has gone."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterable
from fcntl import fcntl
from functools import cache
from typing import Any, ClassVar

from ipc.large import IN_MEMORY, SMALL, Large, Value

# Linux's numbers, since not every build of Python has these names.
_CLOEXEC_AND_SEALABLE, _ADD_SEALS, _ALL_SEALS = 3, 1033, 15
_READ_AND_WRITE, _PRIVATE, _MAP_FAILED = 3, 2, ctypes.c_void_p(-1).value
_SEQUENTIAL = 2
_PLENTY = 128  # of a usual limit of 1,024 descriptors


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    libc.mmap.restype, libc.munmap.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_size_t)
    libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return libc


def _unmap(address: int, size: int) -> None:
    """With this advice the kernel does not note each page as used lately, which is half of the work."""
    _libc().madvise(address, size, _SEQUENTIAL)
    _libc().munmap(address, size)


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def create(name: bytes) -> int:
    """Not `os.memfd_create`, which a Python that was built for an old C library lacks."""
    if (descriptor := int(_libc().memfd_create(name, _CLOEXEC_AND_SEALABLE))) < 0:
        raise _last_error()
    return descriptor


class MemoryFile(Large):
    count = total_bytes = 0
    """Of those that this process holds."""
    close: ClassVar[Callable[[int], object]] = os.close

    def __init__(self, descriptor: int) -> None:
        """Takes over the descriptor. It is -1 if this process had no room for the one that it was sent."""
        self.descriptor, self._size, self._identity = descriptor, 0, 0
        MemoryFile.count += 1
        if descriptor >= 0:
            self.measure()

    @classmethod
    def empty(cls) -> "MemoryFile":
        return cls(create(b"mop value"))

    def append(self, parts: Iterable[Any]) -> None:
        with open(self.descriptor, "wb", closefd=False) as file:
            file.writelines(parts)

    def measure(self) -> None:
        found = os.fstat(self.descriptor)
        MemoryFile.total_bytes += found.st_size - self._size
        self._size, self._identity = found.st_size, found.st_ino

    def seal(self) -> "MemoryFile":
        """From now on nobody can change it under its readers."""
        fcntl(self.descriptor, _ADD_SEALS, _ALL_SEALS)
        self.measure()
        return self

    def view(self) -> memoryview:
        """Not by Python's `mmap`, which would keep a descriptor open for each array."""
        if self.descriptor < 0:
            raise OSError("too many open files")
        if self._size <= IN_MEMORY.inline:  # it is quicker, and a process may have only so many mappings
            return memoryview(os.pread(self.descriptor, self._size, 0))
        address = _libc().mmap(None, self._size, _READ_AND_WRITE, _PRIVATE, self.descriptor, 0)
        if address == _MAP_FAILED:
            raise _last_error()
        memory = (ctypes.c_char * self._size).from_address(address)
        weakref.finalize(memory, _unmap, address, self._size).atexit = False
        return memoryview(memory).cast("B")

    def __len__(self) -> int:
        return self._size

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MemoryFile) and self._identity == other._identity

    def __del__(self) -> None:
        kind = type(self)  # at an exit, the module's names may have gone already
        kind.count -= 1
        kind.total_bytes -= self._size
        if self.descriptor >= 0:
            kind.close(self.descriptor)


def hold(parts: Iterable[Any]) -> Value:
    """A caller with very many values in flight sends what it can inline, and keeps its descriptors."""
    if MemoryFile.count >= _PLENTY and sum(map(len, parts)) <= SMALL.inline:
        return b"".join(parts)
    file = MemoryFile.empty()
    file.append(parts)
    return file.seal()

"""numpy's arrays and scalars as plain fields and a buffer. Imported once a value holds one."""

from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

_COPIED_BELOW = 64 * 1024  # a small array must not keep all of a large value in memory


def is_one(value: object) -> bool:
    """Other subclasses have more to them than their elements."""
    return type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)


def is_scalar(value: object) -> bool:
    return isinstance(value, np.generic)


def describe(value: Any) -> tuple[Any, list[int], str]:
    """The dtype, shape and order."""
    dtype = value.dtype
    if dtype.hasobject:
        raise ValueError(
            f"an array of dtype {dtype} holds Python objects, so it cannot be sent; "
            "use a plain dtype, or .tolist()"
        )
    descr = dtype.str if dtype.isbuiltin == 1 else dtype_to_descr(dtype)
    if dtype.isbuiltin == 2 or descr_to_dtype(descr) != dtype:
        raise ValueError(f"an array of dtype {dtype} cannot be sent; use one of numpy's own dtypes")
    order = "F" if value.flags.f_contiguous and not value.flags.c_contiguous else "C"
    return descr, list(value.shape), order


def elements(value: Any, order: Any) -> memoryview:
    """They are copied only if they do not lie side by side."""
    return memoryview(np.asarray(value).ravel(order).view(np.uint8) if value.nbytes else b"")


def read_array(descr: Any, shape: list[int], order: Any, buffer: memoryview) -> Any:
    if (dtype := descr_to_dtype(descr)).hasobject:  # its bytes would be taken for addresses
        raise ValueError(dtype)
    if not buffer:
        return np.zeros(shape, dtype, order)
    array = np.ndarray(shape, dtype, buffer, order=order)
    return array.copy(order) if buffer.readonly or len(buffer) < _COPIED_BELOW else array


def read_scalar(descr: Any, data: bytes, shown: object) -> Any:
    return read_array(descr, [], "C", memoryview(data))[()]

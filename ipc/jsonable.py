"""Values as JSON can hold them, for the command line, HTTP and status."""

import base64
import math
from datetime import date, timedelta
from typing import Any

_AS_THEY_ARE, _SEQUENCES = frozenset({str, bool, type(None)}), (list, tuple, set)


def jsonable(value: Any) -> Any:
    if isinstance(value, int):
        if -(2**63) <= value < 2**64:
            return value
        return str(value) if value.bit_length() < 14_000 else hex(value)  # Python refuses longer decimals
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else str(jsonable(key)): (
                item if type(item) in _AS_THEY_ARE else jsonable(item)
            )
            for key, item in value.items()
        }
    if isinstance(value, _SEQUENCES):
        return [item if type(item) in _AS_THEY_ARE else jsonable(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, date):
        return value.isoformat() if value == value else None  # pandas has NaT
    if isinstance(value, timedelta):
        return value.total_seconds()
    if value is None or isinstance(value, str):
        return value
    return jsonable(_unpacked(value))


def _unpacked(value: Any) -> Any:
    """An array as nested lists, a frame as a list of its rows, and anything else as text."""
    match type(value).__module__.partition(".")[0], type(value).__name__:
        case "numpy", _ if value.dtype.kind in "Mm" or value.dtype.char in "gG":
            return value.astype(str).tolist()
        case ("numpy", _) | ("pandas", "Series"):
            return value.tolist()
        case "pandas", "DataFrame":
            has_own_index = type(value.index).__name__ != "RangeIndex"
            return (value.reset_index(allow_duplicates=True) if has_own_index else value).to_dict("records")
        case "pandas", "NAType":
            return None
        case "polars", "DataFrame":
            return value.to_dicts()
        case "polars", "Series":
            return value.to_list()
        case "pyarrow", "Table":
            return value.to_pylist()
    return str(value)

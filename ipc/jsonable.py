"""Values as JSON can hold them, for the command line, HTTP and status."""

import base64
import math
from datetime import date, timedelta
from typing import Any


def jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else str(jsonable(key)): jsonable(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple | set):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return str(value) if value.bit_length() < 14_000 else hex(value)  # Python refuses longer decimals
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value if value is None or isinstance(value, int | str) else str(value)

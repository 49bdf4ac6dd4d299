"""The tables that set up built-in workers."""

from collections.abc import Callable

from mop.config import values
from mop.config.tables import Reader
from mop.config.workers import WorkerConfig
from mop.core.policy import Tier


def _admin(reader: Reader, table: object) -> WorkerConfig:
    settings = {"listen": ("127.0.0.1", 9374)} | reader.table("admin", table, {"listen": values.address})
    return WorkerConfig("admin", "mop.builtins.admin:Admin", {"stop_timeout": 5.0}, settings, tier=Tier.ADMIN)


BUILT_IN_READERS: dict[str, Callable[[Reader, object], WorkerConfig]] = {"admin": _admin}

"""The table `[alerts]`."""

from dataclasses import dataclass, field

from mop.config import programs, values
from mop.config.tables import Parser, PerReplica, Reader
from mop.config.variables import is_numbered

_SHORTEST_SECRET_PATH = 16  # one such as /alerts is ordinary text elsewhere


@dataclass(frozen=True)
class AlertsConfig:
    webhook: str | None = field(default=None, repr=False)
    command: list[str] | None = field(default=None, repr=False)

    @property
    def destinations(self) -> list[str]:
        return [name for name in _KEYS if getattr(self, name)]

    def private_values(self) -> list[object]:
        """Whoever has a webhook's URL can post to it."""
        url = self.webhook or ""
        path = url.partition("://")[2].partition("/")[2]
        return [{"secret": [url, *[path] * (len(path) >= _SHORTEST_SECRET_PATH)]}, self.command]


def _webhook(value: object) -> str | None:
    """An empty one is none, so that a variable can turn it off."""
    text = value.strip() if isinstance(value, str) else value
    return None if text == "" else values.url("http", "https")(text)


def _command(value: object) -> list[str]:
    if is_numbered(value):
        raise ValueError("${replica} is only for a worker")
    return values.command(value)


_KEYS: dict[str, Parser] = {"webhook": _webhook, "command": PerReplica(_command, splits_text=True)}


def read_alerts(reader: Reader, table: object) -> AlertsConfig:
    alerts = AlertsConfig(**reader.table("alerts", table, _KEYS))
    programs.check(reader, "alerts", alerts.command, None, reader.variables.added)
    return alerts

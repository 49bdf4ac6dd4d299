"""The tables [routes.NAME] and [broker]."""

from dataclasses import dataclass, field
from datetime import tzinfo

from ipc import codec
from mop.config import values
from mop.config.file import ConfigError
from mop.config.options import system_zone
from mop.config.tables import Parser, Reader, join, raw
from mop.core.cron import Cron
from mop.core.policy import Policy
from worker_runtime.errors import Error, Invalid
from worker_runtime.route import KEYS_OF_THE_MARK, PRIORITIES, Item, item_from_the_file
from worker_runtime.units import parse_duration


@dataclass(frozen=True)
class Broker:
    urls: list[str] = field(default_factory=list, repr=False)
    namespace: str = ""
    retention: float = 7 * 86400.0
    consumer_timeout: float = 1800.0

    @property
    def margin(self) -> float:
        """Kept back from `consumer_timeout`, to wait for a replica and to report a step that overran."""
        return min(60.0, self.consumer_timeout / 4)

    @property
    def longest_step(self) -> float:
        return self.consumer_timeout - self.margin


@dataclass(frozen=True)
class CronRoute:
    cron: Cron
    payload: bytes = field(default=codec.encode(None), repr=False)
    """Encoded."""
    catch_up: float = Policy.catch_up
    priority: int = 0


def _urls(value: object) -> list[str]:
    if value == []:
        raise ValueError("must be a URL, or a list of at least one")
    return [values.url("amqp", "amqps")(one) for one in (value if isinstance(value, list) else [value])]


def _namespace(value: object) -> str:
    if len((name := values.text(value)).encode()) > 100 or name.startswith("amq."):
        raise ValueError("must take at most 100 bytes, and not begin with `amq.`")
    return name


_BROKER: dict[str, Parser] = {
    "url": _urls,
    "namespace": _namespace,
    "retention": values.positive_duration,
    "consumer_timeout": values.positive_duration,
}


def _payload(value: object) -> bytes:
    return codec.encode(values.settings({"payload": value})["payload"])


_CRON: dict[str, Parser] = {
    "cron": values.cron,
    "payload": _payload,
    "timezone": values.timezone,
    "catch_up": parse_duration,
    "priority": lambda value: PRIORITIES[values.one_of(*PRIORITIES)(value)],
}
_ROUTE: dict[str, Parser] = {"steps": lambda value: value, **dict.fromkeys(_CRON, raw)}
"""`steps` is not `raw`, so that its variables are expanded."""
_HINTS = KEYS_OF_THE_MARK | dict.fromkeys(
    ("interval", "every", "schedule"), 'a route is scheduled by cron, as in "*/5 * * * *"'
)


def read_broker(reader: Reader, table: object, application: str) -> Broker:
    if isinstance(table, dict) and "url" in table:
        table = {"namespace": application.replace("${", "$${") or "mop", **table}
    found = reader.table("broker", table, _BROKER)
    return Broker(found.pop("url", []), **found)


def read_routes(reader: Reader, table: object) -> dict[str, list[Item]]:
    if not isinstance(table, dict):
        reader.note("routes", "give each route a table with its name, written [routes.NAME]")
        return {}
    routes = {name: _read_route(reader, join("routes", name), entry) for name, entry in table.items()}
    if routes:
        from mop.route_model.plan import plan

        for name in filter(routes.get, routes):
            try:
                plan(name, routes)
            except Error as error:
                reader.note(join("routes", name), error)
    return routes


def read_cron_routes(reader: Reader, table: object, zone: tzinfo | None) -> dict[str, CronRoute]:
    """The keys that `read_routes` leaves. `zone` is the application's."""
    routes = {}
    for name, entry in table.items() if isinstance(table, dict) else ():
        path = join("routes", name)
        written = {key: entry[key] for key in _CRON if key in entry} if isinstance(entry, dict) else {}
        if "cron" not in written:
            for key in written:
                reader.note(join(path, key), "is only for a route with cron; add that, or leave this out")
        elif "cron" in (found := reader.table(path, written, _CRON)):
            try:
                cron = Cron.parse(found.pop("cron"), found.pop("timezone", zone) or system_zone())
            except ConfigError:
                reader.note(path, "needs a timezone, since the system's has no name")
            else:
                routes[name] = CronRoute(cron, **found)
    return routes


def _read_route(reader: Reader, path: str, table: object) -> list[Item]:
    steps = reader.table(path, table, _ROUTE, _HINTS).get("steps")
    if steps is None and isinstance(table, dict) and "steps" in table:  # a variable in it is not set
        return []
    if not isinstance(steps, list) or not steps:
        reader.note(path, 'needs a list of steps, as in steps = ["parse", { step = "load", mode = "sync" }]')
        return []
    items: list[Item] = []
    for index, entry in enumerate(steps):
        try:
            items.append(item_from_the_file(entry, f"{path}.steps[{index}]"))
        except Invalid as error:
            reader.mistakes += str(error).splitlines()
    return items

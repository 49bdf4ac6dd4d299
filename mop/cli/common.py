"""What the commands share: --config, the way to the running instance, and exit statuses."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, overload

import click

from mop.config.file import ConfigError, default_path, read
from mop.logs.text import printable
from worker_runtime.errors import Error, Invalid, NotFound, NotRunning

if TYPE_CHECKING:
    from ipc import replies, requests
    from ipc.status import RoutesOverview, Status
    from ipc.wire import Message

    _Change = requests.Restart | requests.StopWorker | requests.StartWorker | requests.Scale

FAILED, MISTAKE, NOT_RUNNING, INTERRUPTED = 1, 2, 3, 130
QUICK = 10.0
PATIENCE = 600.0  # for runs, since on RabbitMQ a request may read the whole queue of failed ones

config_option = click.option(
    "--config",
    "-c",
    default=default_path,
    type=click.Path(readable=False),
    metavar="FILE",
    help="The application's file.  [default: $MOP_CONFIG, then ./mop.toml]",
)


def names_in(config: str, table: str = "workers") -> list[str]:
    try:
        document = read(config)
    except ConfigError:
        return []
    names = list(found) if isinstance(found := document.get(table), dict) else []
    return [*names, *document.keys() & {"admin", "http", "scripts"}] if table == "workers" else names


def complete_worker(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    names = names_in(context.params.get("config") or default_path())
    return [name for name in names if name.startswith(typed)]


worker_argument = click.argument("name", shell_complete=complete_worker)


def as_json_text(value: object) -> str:
    from ipc.jsonable import jsonable

    return json.dumps(jsonable(value), indent=2)


class Failure(click.ClickException):
    def __init__(self, message: object, status: int) -> None:
        super().__init__(str(message))
        self.status = status

    @property
    def exit_code(self) -> int:  # type: ignore[override]
        return self.status

    def show(self, file: object = None) -> None:
        click.echo(f"mop: {printable(self.message)}", err=True)


@contextlib.contextmanager
def clear_errors() -> Iterator[None]:
    try:
        yield
    except (ConfigError, NotFound, Invalid) as error:
        raise Failure(error, MISTAKE) from None
    except NotRunning as error:
        raise Failure(error, NOT_RUNNING) from None
    except Error as error:
        raise Failure(error, FAILED) from None


@overload
def ask(config: str, request: requests.GetStatus, timeout: float | None = ...) -> Status: ...
@overload
def ask(config: str, request: requests.GetInstances, timeout: float | None = ...) -> list[Status]: ...
@overload
def ask(config: str, request: requests.GetRoutes, timeout: float | None = ...) -> RoutesOverview: ...
@overload
def ask(config: str, request: requests.GetHealth, timeout: float | None = ...) -> replies.Health: ...
@overload
def ask(
    config: str, request: requests.GetStacks, timeout: float | None = ...
) -> list[replies.ReplicaStacks]: ...
@overload
def ask(config: str, request: requests.GetLogs, timeout: float | None = ...) -> replies.LogLines: ...
@overload
def ask(config: str, request: requests.GetAdmin, timeout: float | None = ...) -> replies.AdminAccess: ...
@overload
def ask(
    config: str, request: requests.GetActions, timeout: float | None = ...
) -> list[replies.ActionListing]: ...
@overload
def ask(config: str, request: requests.GetRun, timeout: float | None = ...) -> replies.RunWithPayload: ...
@overload
def ask(
    config: str, request: requests.GetFailedRuns, timeout: float | None = ...
) -> list[replies.RunRecord]: ...
@overload
def ask(config: str, request: requests.ListRuns, timeout: float | None = ...) -> replies.RunPage: ...
@overload
def ask(config: str, request: _Change, timeout: float | None = ...) -> replies.ChangeOutcome: ...
@overload
def ask(config: str, request: Message, timeout: float | None = ...) -> Any: ...
def ask(config: str, request: Message, timeout: float | None = QUICK) -> Any:
    from mop.state.finding import is_locked, running_for
    from worker_runtime.client.connection import ENDED, Connection

    with clear_errors():
        folder = running_for(config)
        try:
            return Connection(folder).request(request, timeout)
        except NotRunning as error:
            if error.args != (ENDED,) and is_locked(folder):
                why = "it is starting, and may be waiting for the last one's workers to stop; see its log"
                raise NotRunning(f"MOP is not running yet: {why}") from None
            raise

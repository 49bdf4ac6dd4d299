"""`mop call`."""

import click

from ipc import requests
from mop.cli.common import MISTAKE, Failure, as_json_text, ask, clear_errors, config_option, worker_argument
from mop.logs.text import printable


@click.command()
@worker_argument
@click.argument("action", required=False)
@click.argument("arguments", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--timeout", default="30s", show_default=True, metavar="DURATION", help="How long to wait.")
@config_option
def call(name: str, action: str | None, arguments: tuple[str, ...], timeout: str, config: str) -> None:
    """Call an action, or list a worker's actions.

    Each VALUE is converted by the parameter's annotation; write lists and dicts as JSON. The result is
    printed as JSON.
    """
    from worker_runtime import values
    from worker_runtime.client import action_request

    if action is None:
        _list_actions(name, config)
        return
    given: dict[str, str] = {}
    for key, equals, value in (argument.partition("=") for argument in arguments):
        if not equals or key in given:
            raise Failure(f"write each argument once, as KEY=VALUE; {key!r} is not", MISTAKE)
        given[key] = value
    with clear_errors():
        seconds = values.seconds("--timeout", timeout)
        result = values.decode(ask(config, action_request(name, action, given, seconds, "text"), seconds))
    click.echo(as_json_text(result))


def _list_actions(name: str, config: str) -> None:
    actions = ask(config, requests.GetActions(name))
    if not actions:
        click.echo(f"{name} has no actions; mark a method with @mop.action.")
    for action in actions:
        words = [action["name"]]
        for parameter in action["parameters"]:
            word = f"{parameter['name']}=<{parameter['type'] or 'any'}>"
            words.append(word if parameter["required"] else f"[{word}, default {parameter['default']}]")
        click.echo(printable("\n    ".join([" ".join(words), *action["help"].splitlines()])))

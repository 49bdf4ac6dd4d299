"""All the commands, as one group."""

import click

from mop import linux_only
from mop.cli import alerts, call, completion, control, importing, inspect, lifecycle, profile, routes, why
from mop.cli.common import clear_errors

_WORK_ANYWHERE = (lifecycle.init, importing.import_files, completion.completion)


class _Commands(click.Group):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        """With no command it is `run`, and --config may also come before a command's name."""
        first = arguments[0] if arguments else ""
        if not context.resilient_parsing and (not first or first.startswith(("-c", "--config"))):
            end = 2 if first in ("-c", "--config") else 1
            option, rest = arguments[:end], arguments[end:]
            arguments = (
                [rest[0], *option, *rest[1:]] if rest and rest[0] in self.commands else ["run", *arguments]
            )
        elif first.endswith(".toml"):
            context.fail(f"To run that file, write: mop --config {first}")
        return super().parse_args(context, arguments)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mop-supervisor", prog_name="mop")
def cli() -> None:
    """Run Python workers in their own processes, on schedule, and learn why any of them restarted.

    With no command, `mop` runs ./mop.toml. New here? Try `mop init`, then `mop run`.
    """


for module in (lifecycle, inspect, why, profile, control, call, importing, completion):
    for command in vars(module).values():
        if isinstance(command, click.Command) and command.callback.__module__ == module.__name__:
            cli.add_command(command)
cli.add_command(routes.routes)
cli.add_command(alerts.alerts)


def _refuse(**options: object) -> None:
    context = click.get_current_context()
    if not context.invoked_subcommand:
        with clear_errors():
            linux_only.refuse(f"`{context.command_path}`")


def _refuse_what_needs_linux(group: click.Group) -> None:
    """The commands stay, for their help."""
    for command in group.commands.values():
        if command not in _WORK_ANYWHERE:
            command.callback = _refuse
        if isinstance(command, click.Group):
            _refuse_what_needs_linux(command)


if not linux_only.supported():
    _refuse_what_needs_linux(cli)

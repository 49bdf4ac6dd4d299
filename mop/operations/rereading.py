"""The file as it is now, and the workers as they would be once a change is done."""

import threading

from ipc.calls import Description
from mop.config import application as configuration
from mop.config import run_options
from mop.config.application import Config
from mop.core.policy import Policy
from mop.operations.changes import Changes
from mop.replicas.supervisor import Supervisor

Described = dict[str, tuple[Policy, Description]]


async def read_the_file(supervisor: Supervisor, changes: Changes) -> Config | Exception:
    """On a thread, since the disk may be slow."""
    old = supervisor.config
    outcome: list[Config | Exception] = []

    def read() -> None:
        try:
            outcome.append(run_options.apply(configuration.load(old.path), old.exit_with, old.watch))
        except Exception as error:
            outcome.append(error)
        supervisor.loop.soon_from_thread(changes.advance)

    threading.Thread(target=read, daemon=True).start()
    while not outcome:
        await changes.next_state()
    return outcome[0]


def described(supervisor: Supervisor, config: Config, imported: Described) -> Described:
    """Each of `config`'s workers as it was just `imported`, or else as it runs, if it ever has."""
    groups = supervisor.application.groups
    return {
        name: imported.get(name) or (groups[name].policy, supervisor.descriptions[name])
        for name in config.workers
        if name in imported or (name in groups and groups[name].described)
    }

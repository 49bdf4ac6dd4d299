"""Writes an application as TOML, with its notes as comments."""

import re
import textwrap
from collections.abc import Iterable

import tomlkit
from tomlkit.items import Item, Table

from mop.config.file import ConfigError
from mop.importing.model import VARIABLE, Application, Rank, Worker
from mop.logs.text import encodable, printable

_WIDTH = 110
_DEFAULTS = {
    "directory": ".",
    "replicas": 1,
    "restart": "always",
    "stop_signal": "TERM",
    "start_priority": 100,
}
_PLAIN_WORD = re.compile(r"(?:[\w@%+=:,./-]|\0[\w+]+\0)+")


def notes(application: Application) -> list[str]:
    """Each is said once, with the names of all the workers that it concerns."""
    return _listed(application, _concerned(application))


def _concerned(application: Application) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for worker in application.workers:
        for note in dict.fromkeys(worker.notes):
            names.setdefault(note, []).append(worker.name)
    return names


def _listed(application: Application, concerned: dict[str, list[str]]) -> list[str]:
    of_workers = [f"{', '.join(names)}: {note}" for note, names in concerned.items()]
    return [*dict.fromkeys(application.notes), *of_workers]


def write(application: Application) -> str:
    document, workers = tomlkit.document(), application.workers
    shared = {note: names for note, names in _concerned(application).items() if len(names) > 1}
    for line in _comment(_listed(application, shared)):
        document.add(tomlkit.comment(line))
    if common := _common_variables(workers):
        document["env"] = {name: _item(value, workers[0]) for name, value in common.items()}
    tables, priorities = tomlkit.table(is_super_table=True), _priorities(workers)
    for worker in workers:
        table = tables[worker.name] = tomlkit.table()
        table.add(tomlkit.comment(_harmless(f"From {worker.origin}")))
        for line in _comment(note for note in dict.fromkeys(worker.notes) if note not in shared):
            table.add(tomlkit.comment(line))
        _fill(table, worker, priorities[worker.rank], common)
    document["workers"] = tables
    return tomlkit.dumps(document)


def _fill(table: Table, worker: Worker, priority: int, common: dict[str, str]) -> None:
    if "=" not in worker.command[0] and all(map(_PLAIN_WORD.fullmatch, worker.command)):
        table["command"] = _item(" ".join(worker.command), worker)
    else:
        table["command"] = [_item(word, worker) for word in worker.command]
    for key, value in (worker.keys | {"start_priority": priority}).items():
        if value != _DEFAULTS.get(key):
            table[key] = _item(value, worker) if isinstance(value, str) else value
    for name, value in worker.env.items():
        if name not in common:
            table.add(tomlkit.key(["env", name]), _item(value, worker))


def _item(text: str, worker: Worker) -> Item:
    parts = VARIABLE.split(text)
    if any(literal.endswith("$") for literal in parts[:-1:2]):
        raise ConfigError(
            worker.origin, ["MOP cannot write a $ right before a variable; put it in the value"]
        )
    parts[::2] = [literal.replace("${", "$${") for literal in parts[::2]]
    parts[1::2] = [f"${{{expression}}}" for expression in parts[1::2]]
    text = "".join(parts)
    return tomlkit.string(
        text, literal=bool(re.search(r'["\\]', text)) and "'" not in text and text.isprintable()
    )


def _harmless(text: str) -> str:
    return encodable(printable(text)).replace("\n", r"\n")


def _comment(notes: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, "- ", "  ", break_long_words=False, break_on_hyphens=False)
    return [line for note in notes for line in wrapper.wrap(_harmless(note))]


def _priorities(workers: list[Worker]) -> dict[Rank, int]:
    """The files' own numbers, where those alone give the order."""
    ranks = sorted({worker.rank for worker in workers})
    numbers = [rank.priority for rank in ranks] if len(ranks) > 1 else [Rank().priority]
    if numbers != sorted(set(numbers)):
        numbers = [10 * place for place in range(1, len(ranks) + 1)]
    return dict(zip(ranks, numbers, strict=True))


def _common_variables(workers: list[Worker]) -> dict[str, str]:
    """For [env]. A worker's own variables see it, so none goes there that one of them draws on."""
    if len(workers) < 2:
        return {}
    drawn_on = {
        name for worker in workers for value in worker.env.values() for name in VARIABLE.findall(value)
    }
    return {
        name: value
        for name, value in workers[0].env.items()
        if name not in drawn_on and "\0" not in value and all(one.env.get(name) == value for one in workers)
    }

"""Tells the formats apart, and makes one application of all the files."""

import itertools
import os
import re

from mop.importing import crontab, procfile, supervisord
from mop.importing.files import Files, Source
from mop.importing.model import Application, Worker

RESERVED = ("admin", "http", "scripts", "mop")  # the reader that refuses them needs Linux
_CRON_DAEMON = re.compile(
    r"^(?:\S*sh -\w*c )?(?:exec )?(?:\S*/)?(?:busybox )?(?:crond?|supercronic)(?: [^;&|]*)?$"
)


def convert(paths: list[str], files: Files, user_column: bool | None) -> Application:
    application = Application()
    sources = [files.read(path) for path in {os.path.realpath(path): path for path in paths}.values()]
    openings = {source: _opening(source) for source in sources}
    if sections := [source for source, (_, line) in openings.items() if line.startswith("[")]:
        supervisord.read(sections, files, application)
    for source, (number, line) in openings.items():
        if not line:
            application.notes.append(f"{source.name} has nothing but comments.")
        elif procfile.ENTRY.fullmatch(line):
            procfile.read(source, files, application)
        elif crontab.recognizes(line):
            crontab.read(source, user_column, application)
        elif source not in sections:
            raise source.mistake(
                number, "expected supervisord's [section], a Procfile's name: command, or a crontab's line"
            )
    _leave_out_cron_daemons(application)
    _give_names(application.workers)
    return application


def _opening(source: Source) -> tuple[int, str]:
    return next(((number, line) for number, line in source.lines() if not line.startswith(";")), (0, ""))


def _leave_out_cron_daemons(application: Application) -> None:
    has_schedules = any("cron" in worker.keys for worker in application.workers)
    for worker in [worker for worker in application.workers if _CRON_DAEMON.search(" ".join(worker.command))]:
        if has_schedules:
            application.workers.remove(worker)
            application.notes.append(
                f"{worker.name} is a cron daemon. It is left out, or the imported jobs would run twice."
            )
        else:
            worker.notes.append(
                "a cron daemon. Import its crontab too, and MOP runs those jobs in its place."
            )


def _give_names(workers: list[Worker]) -> None:
    """Each gets one that MOP takes, and that cannot be mistaken for another's replica."""
    taken = set(RESERVED)
    wanted = {worker.name for worker in workers}
    for worker in workers:
        tidy = re.sub(r"[^\w.@+-]|\.(?=\d+$)", "-", worker.name[:190]).lstrip("-") or "program"
        numbered = (name for count in itertools.count(2) if (name := f"{tidy}-{count}") not in wanted)
        name = next(name for name in itertools.chain([tidy], numbered) if name not in taken)
        if name != worker.name and not worker.name_is_made_up:
            reason = "is taken or reserved" if tidy == worker.name else "does not suit MOP"
            worker.notes.append(f"renamed, since the name {worker.name} {reason}.")
        worker.name = name
        taken.add(name)

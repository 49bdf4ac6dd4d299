"""What the options of `mop run` make of the file."""

from dataclasses import replace

from mop.config.application import Config
from mop.config.file import ConfigError
from mop.config.options import SCHEDULES
from mop.config.workers import WorkerConfig

_SCHEDULING = (*SCHEDULES, "passive")


def apply(config: Config, exit_with: str | None, watch: bool) -> Config:
    workers = config.workers
    if exit_with is not None:
        workers = workers | {exit_with: _awaited(config, exit_with)}
    return replace(config, workers=workers, exit_with=exit_with, watch=watch)


def _awaited(config: Config, name: str) -> WorkerConfig:
    """One that has a schedule, or waits for a trigger, becomes a job for this run."""
    can_end = [it.name for it in config.workers.values() if it.runs_program or _has_cycles(it)]
    if name not in can_end:
        what = f"{name} never ends" if name in config.workers else f"there is no worker named {name!r}"
        choices = f": {', '.join(can_end)}" if can_end else ", and the file has none"
        raise ConfigError(
            "--exit-with",
            [f"{what}; name a command, or a table with once, cron, interval or passive{choices}"],
        )
    worker = config.workers[name]
    if worker.options.get("replicas") == 0 or worker.options.get("enabled") is False:
        raise ConfigError(
            "--exit-with",
            [f"{name} is disabled or has no replicas; to run it only on request, set passive = true"],
        )
    if not _has_cycles(worker):
        return worker
    options = {key: value for key, value in worker.options.items() if key not in _SCHEDULING}
    return replace(worker, options=options | {"once": True})


def _has_cycles(worker: WorkerConfig) -> bool:
    if worker.runs_program or worker.built_in:
        return worker.runs_program_each_cycle
    options = worker.options
    return bool(options.get("once") or options.get("passive") or options.keys() & SCHEDULES)

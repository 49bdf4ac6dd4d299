"""Commands that need no running instance: init, check and run."""

import contextlib
import gc
import os
import signal

import click

from mop.cli.common import FAILED, MISTAKE, Failure, clear_errors, complete_worker, config_option
from mop.config.file import ConfigError, folder_of, read

_TEMPLATES = os.path.join(os.path.dirname(__file__), "templates")


@click.command()
@config_option
def init(config: str) -> None:
    """Write a small working mop.toml and app.py. Nothing is overwritten."""
    files = {config: "mop.toml", os.path.join(os.path.dirname(config), "app.py"): "app.py"}
    if existing := [path for path in files if os.path.lexists(path)]:
        raise Failure(f"{' and '.join(existing)} would be overwritten, so nothing was written", MISTAKE)
    try:
        os.makedirs(folder_of(config), exist_ok=True)
        for path, template in files.items():
            with open(os.path.join(_TEMPLATES, f"{template}.txt"), "rb") as source, open(path, "xb") as file:
                file.write(source.read())
    except OSError as error:
        raise Failure(f"cannot write {error.filename}: {error.strerror}", FAILED) from None
    option = "" if config == "mop.toml" else f" --config {config}"
    click.echo(f"Wrote {' and '.join(files)}. Start them with `mop run{option}`; Ctrl-C stops them.")


@click.command()
@click.option(
    "--exit-with",
    metavar="NAME",
    shell_complete=complete_worker,
    help="Stop when this once worker or command ends, and exit with its status.",
)
@click.option("--watch", is_flag=True, help="For development: restart workers when their code is saved.")
@config_option
def run(exit_with: str | None, watch: bool, config: str) -> None:
    """Run the application in the foreground, until SIGTERM or Ctrl-C."""
    from mop.parent import daemon_signals
    from mop.processes import interpreter

    gc.disable()  # imports make no garbage; the supervisor turns it on again
    with clear_errors():
        document = read(config)
    # Held until the loop takes them: now one would end MOP abruptly or, for PID 1, be lost.
    signal.pthread_sigmask(signal.SIG_BLOCK, [*daemon_signals.HANDLED])
    # An interpreter takes its variables as it boots, and the file's are not known yet.
    early = None if document.keys() & {"env", "env_file"} else interpreter.start({}, folder_of(config))
    try:
        from mop.config import run_options
        from mop.config.application import from_document
        from mop.parent import main

        with clear_errors():
            status = main.run(run_options.apply(from_document(document, config), exit_with, watch), early)
    finally:
        with contextlib.suppress(ChildProcessError):
            if early and not os.waitpid(early.pid, os.WNOHANG)[0]:  # the run ended before it came to be used
                os.kill(early.pid, signal.SIGKILL)
                os.waitpid(early.pid, 0)
    # All is flushed, and a thread that is stuck on stdout or a disk must not hold up the exit.
    os._exit(status)


@click.command()
@config_option
def check(config: str) -> None:
    """Check the file and import every target, calling no hook. Shows the orders and the next cron times."""
    from mop.cli.plan_text import print_plan
    from mop.config.application import load
    from mop.parent.check import check_imports

    with clear_errors():
        loaded = load(config)
    try:
        findings = check_imports(loaded)
    except OSError as error:
        raise Failure(f"the check needs a writable state_dir or temporary folder: {error}", FAILED) from None
    if findings.problems:
        raise Failure(ConfigError(config, findings.problems), MISTAKE if findings.mistakes else FAILED)
    click.echo(f"{config} is fine.")
    print_plan({name: policy for name, (policy, _) in findings.workers.items() if policy.replicas}, loaded)

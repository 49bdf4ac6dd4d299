"""The command line. Each command imports what it needs when it runs, so that all of them start quickly."""

import gc
import os
import sys


def main() -> None:
    # Started with stdout closed, we would otherwise write the log into whichever socket opened first.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stdout:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.disable()  # imports make no garbage
    from mop.cli.commands import cli

    gc.freeze()
    gc.enable()
    try:
        cli(prog_name="mop")
    finally:
        gc.freeze()  # collecting at the exit would take a tenth of a command's time

import argparse
import importlib
import pkgutil
import signal
import sys

from benchmarks import machine, suites
from benchmarks.supervisors import has_pm2

SUITES = {
    module.name: importlib.import_module(f"{suites.__name__}.{module.name}")
    for module in pkgutil.iter_modules(suites.__path__)
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Runs MOP and its peers in turns on the same work.",
        epilog="suites:\n" + "\n".join(f"  {name:17}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="turns for each (default: 5)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"no suite named {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind as for Ctrl-C, so that teardowns run
        signal.signal(number, signal.default_int_handler)
    print(machine.describe())
    if not has_pm2():
        print("pm2 is left out: it needs node and npm, and then `make bench` installs it.")
    print(f"Rounds: {arguments.rounds}. Figures are medians, with the range in brackets.")
    for name in arguments.suites or SUITES:
        print(f"\n== {name}: {SUITES[name].__doc__}", flush=True)
        for comparison in SUITES[name].run(arguments.rounds):
            print(f"\n{comparison}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("interrupted")

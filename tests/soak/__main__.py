import argparse
import random
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

from soak import checker
from soak.run import soak
from soak.servers import ENGINES
from soak.summary import summary
from worker_runtime.system import linux

_EVIDENCE = """\
  marks       the workers' records
  chaos.json  the faults and the parent's size, on the same clock
  *.log       of every parent, the deploys and the broker
  .mop/       the state folder"""


def main():
    parser = argparse.ArgumentParser(
        "soak", description="Run MOP under random faults, and check the outcome."
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--seconds", type=int, default=600, help="on each engine")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to tidy up, as after Ctrl-C
    linux.adopt_orphans()  # so that what a killed parent leaves is still ours to find, and to kill
    verdicts = [passes(engine, options.seed, options.seconds) for engine in options.engines]
    return 0 if all(verdicts) else 1


def passes(engine, seed, seconds):
    folder = Path(tempfile.mkdtemp(prefix="mop-soak-")).resolve()
    print(f"{engine}: seed {seed}, {seconds} s, in {folder} (kept if it fails)", flush=True)
    passed = False
    try:
        with soak(folder, engine, seed, seconds) as evidence:
            problems = checker.problems(evidence)
            print(summary(evidence, problems), flush=True)
        passed = not problems
    except (Exception, pytest.fail.Exception):  # the other engine still gets its turn
        traceback.print_exc()
    finally:
        if passed:
            shutil.rmtree(folder)
        else:
            print(f"{engine}: FAILED with seed {seed}. The evidence is in {folder}:\n{_EVIDENCE}", flush=True)
    return passed


if __name__ == "__main__":
    sys.exit(main())

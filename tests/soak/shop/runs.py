"""Fan-outs, batches, cancels, checkpoints, and steps that run programs.

A run's token decides what harm it does itself, so that each kind of recovery happens often, wherever the faults fall.
"""

import contextlib
import os
import random
import signal
import subprocess
import time

from kit import is_open, mark, once
from recorded import Prepared, Producer, Recorded, step

import mop

_ROUNDS, _PAST_THE_STOP_TIMEOUT = 6, 2.5


def _run():
    return mop.current_step().run_id


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


class Planner(Producer):
    interval = "700ms"

    def produce(self, token):
        if self.is_free("convert"):
            self.begin_in_turn("convert", None)
        width = random.randrange(12)
        items = [f"{token}:{place}" for place in range(width)]
        self.begin("survey", {"items": items}, {"width": width}, run_id=token)
        self.begin("simulate", token)
        self._cancel_one()

    def _cancel_one(self):
        delay = random.choice([None, None, 1])
        run = self.begin("doomed", [0, 1, 2], {"delay": delay}, delay=delay)
        self.wait(random.random() * 0.3)
        mark("cancelled", run=run.id, was_going=run.cancel())


class Parts(Prepared):
    @step
    def flip(self, item):
        if item.startswith("0") and item.endswith(":1"):
            mark("aborted", item=item)
            raise mop.Abort("the join tolerates one")
        return item[::-1]

    @mop.step(attempts=100, backoff="100ms", batch=4, wait="20ms")
    def shout(self, flipped):
        items, steps = [one[::-1] for one in flipped], mop.current_steps()
        spoiler = next((item for item in items if item[0] in "1234" and item.endswith(":0")), None)
        spoiled = bool(spoiler) and once(f"once/{spoiler}")
        runs, attempts = [one.run_id for one in steps], [one.attempt for one in steps]
        mark("batch", items=items, runs=runs, attempts=attempts, spoiled=spoiled)
        if spoiled and spoiler[0] == "1":
            _die()
        if spoiled:
            raise RuntimeError("the whole batch fails")
        return [
            ValueError("one item fails") if item.endswith(":7") and attempt == 1 else item[::-1].upper()
            for item, attempt in zip(items, attempts, strict=True)
        ]

    @step
    def listed(self, payload):
        return payload["items"]

    @step
    def counted(self, payload):
        return len(payload["items"])

    @step
    def joined(self, results):
        mark("joined", run=_run(), results=results)

    @step
    def simulate(self, token):
        current = mop.current_step()
        mark("resumed", run=_run(), resume=current.resume)
        _, first = current.resume or (None, 0)
        for number in range(first, _ROUNDS):
            mark("round", run=_run(), saved=number)
            if number == 3 and token[0] in "01234" and once(f"once/{token}"):
                _die() if token[0] == "0" else 1 / 0
            time.sleep(0.02)
            current.checkpoint([_run(), number + 1])
        mark("simulated", run=_run())

    @step
    def opening(self, payload):
        self._stage(0)

    @step
    def middle(self, payload):
        self._stage(1)

    @step
    def closing(self, payload):
        self._stage(2, checkpoints=3)

    def _stage(self, stage, checkpoints=0):
        run = _run().partition("@@")[0]
        for number in range(checkpoints + 1):
            if number:
                mop.current_step().checkpoint(number)
            mark("went_on", run=run, stage=stage)
            time.sleep(0.03)
        mark("stage_ended", run=run, stage=stage)


class Programs(Recorded):
    """Like careless code, its steps return whatever their program has printed, however that ended."""

    start_priority = 1  # so that a deploy comes here before any fault can halt it

    @mop.step(attempts=100, backoff="100ms", timeout="2m")
    def timed(self, payload):
        return [self._run_program("timed")]

    @step
    def untimed(self, outputs):
        return [*outputs, self._run_program("untimed")]

    @step
    def converted(self, outputs):
        mark("converted", run=_run(), outputs=outputs)

    def _run_program(self, name):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [self.lock]}
        program = subprocess.Popen("printf 'half '; read line; printf whole", shell=True, text=True, **pipes)
        self.wait(0.4)
        if is_open("deploying"):
            mark("awaiting_a_deploy")
            while is_open("deploying") and not self.wait(0.05):
                pass
        if self.stopping:
            mark("overtaken", step=name, run=_run(), attempt=mop.current_step().attempt)
            with contextlib.suppress(subprocess.TimeoutExpired):
                program.wait(_PAST_THE_STOP_TIMEOUT)
        output = program.communicate()[0]
        mark("program_ended", step=name, run=_run(), attempt=mop.current_step().attempt, output=output)
        return output

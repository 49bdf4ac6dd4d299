"""Large values, and a model that is scaled by its work."""

import os
import time
import tomllib
from pathlib import Path

from kit import mark
from recorded import Prepared, Producer, checksum, step

import mop

_MIB = 2**20


class Hauler(Producer):
    """Each size is just past that at which a value goes another way."""

    interval = "3s"

    def produce(self, token):
        blob = os.urandom(8 * _MIB + 1)
        for haul in (self._store, self._start, self._call, self._burst):
            with self.asking():
                haul(blob)

    def _store(self, blob):
        mark("large_read", checksum=checksum(self.store.get("large")))
        mark("large_offered", checksum=checksum(blob))
        self.store.put("large", blob)
        mark("large_stored", checksum=checksum(blob))

    def _start(self, blob):
        if self.is_free("haul"):
            payload = blob[: self.settings["largest_payload"]]
            self.begin_in_turn("haul", payload, {"checksum": checksum(payload)})

    def _call(self, blob):
        sent = blob[: 2 * _MIB]
        answer = self.call("model", "stamp", {"blob": sent}, timeout=3)
        mark("large_answered", sent=checksum(sent), checksum=checksum(answer))

    def _burst(self, blob):
        """More than one replica does in the time that another takes to start."""
        tokens = [blob[place : place + 8].hex() for place in range(24)]
        for token, answer in zip(tokens, self.map("model", "predict", tokens, timeout=3), strict=True):
            mark("answered", asked=token, answer=answer)

    @step
    def load(self, blob):
        return blob + b"!"

    @step
    def unload(self, blob):
        mark("hauled", run=mop.current_step().run_id, checksum=checksum(blob))
        return len(blob)


class Model(Prepared):
    @mop.action(batch=4)
    def predict(self, tokens):
        time.sleep(0.03 * len(tokens))
        mark("predicted", size=len(tokens))
        return [token[::-1] for token in tokens]

    @mop.action
    def stamp(self, blob):
        mark("stamped")
        return blob + b"!"

    def stop(self):
        table = tomllib.loads(Path("mop.toml").read_text())["workers"][self.name]
        mark("stopped", is_outdated=table["settings"] != self.settings)

"""One soak, from starting the servers to gathering the evidence."""

import contextlib
import json

from soak.application import Application
from soak.chaos import Chaos
from soak.evidence import gather
from soak.gauge import gauging
from soak.plan import plan
from soak.servers import servers_for


@contextlib.contextmanager
def soak(folder, engine, seed, seconds):
    """Yields the evidence before tidying up, which would kill the processes that were left."""
    faults = plan(seed, seconds, engine)
    with servers_for(engine, logs_to=folder) as servers:
        app = Application(folder, servers.config, seconds)
        chaos, samples = Chaos(app, servers), []
        try:
            app.start()
            with gauging(app) as samples:
                chaos.run(faults, seconds)
            app.wind_down()
            app.read_back()
            planned = {fault.kind for fault in faults}
            yield gather(folder, app.records, engine, seconds, planned, chaos.struck, samples)
        finally:
            # For whoever has to explain a failure; the clock is that of the workers' records.
            (folder / "chaos.json").write_text(json.dumps({"faults": chaos.struck, "samples": samples}))
            app.tear_down()

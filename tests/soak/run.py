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
    with servers_for(engine) as servers:
        app = Application(folder, servers.config)
        try:
            app.start()
            with gauging(app) as samples:
                struck = Chaos(app, servers).run(faults, seconds)
            # For whoever has to explain a failure; the clock is that of the workers' records.
            (folder / "chaos.json").write_text(json.dumps({"faults": struck, "samples": samples}))
            app.wind_down()
            app.read_back()
            yield gather(folder, seconds, {fault.kind for fault in faults}, struck, samples)
        finally:
            app.tear_down()

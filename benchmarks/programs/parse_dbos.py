"""The parsing job on a queue of DBOS, with a workflow for each file. The caller joins."""

import functools

import parsing
import route_dbos
from dbos import DBOS, DBOSClient

THREADS = 4

count = DBOS.workflow(name="count")(parsing.count)


@functools.cache
def client() -> DBOSClient:
    return DBOSClient(system_database_url=route_dbos.URL)


def job(files: list[str]) -> parsing.Counts:
    handles = [client().enqueue({"workflow_name": "count", "queue_name": "runs"}, file) for file in files]
    return parsing.join(handle.get_result(polling_interval_sec=0.05) for handle in handles)


if __name__ == "__main__":
    route_dbos.main(THREADS)

"""Serves all that is known of one run, for people."""

from functools import partial

from ipc import requests
from ipc.large import MIB, reference_in
from ipc.replies import FailedAttempt, PartAtWork, Retry, RunOutline, RunProgress, RunStory
from ipc.status import CodeLine
from mop.config.own_code import find_line
from mop.engines.engine import Engine, Record, Whereabouts
from mop.engines.storage import listing
from mop.loop.tasks import Task, outcome_of, result_of
from mop.replicas.supervisor import Supervisor
from mop.route_model import fan
from mop.route_model.hops import steps_of
from mop.route_model.run import Run, Status, owner_of
from mop.routes.attempts import Attempt
from mop.routes.dispatch import Dispatch
from mop.routes.views import RouteViews
from mop.routes.waiters import unknown_run
from mop.server.server import LATER, Caller, ServiceServer
from mop.state import pieces
from mop.state.database import Database
from worker_runtime.route import CHILD_SEPARATOR

_MOST_ATTEMPTS, _MOST_PARTS, _MOST_AHEAD = 50, 30, 20


class Stories:
    def __init__(
        self,
        server: ServiceServer,
        supervisor: Supervisor,
        database: Database,
        engine: Engine,
        dispatch: Dispatch,
        views: RouteViews,
    ) -> None:
        self._supervisor, self._database, self._engine = supervisor, database, engine
        self._dispatch, self._views = dispatch, views
        server.handle(requests.DescribeRun, self._serve)
        server.handle(requests.OutlineRun, self._serve)

    def _serve(self, request: requests.DescribeRun | requests.OutlineRun, caller: Caller) -> object:
        async def answer() -> object:
            record = await outcome_of(self._engine.get, request.run_id)
            if record is None:
                raise unknown_run(request.run_id)
            return await (self._story if type(request) is requests.DescribeRun else self._outline)(record)

        Task(self._supervisor.loop, answer()).then(caller.answer, caller.refuse)
        return LATER

    async def _outline(self, record: Record) -> RunOutline:
        from mop.routes.outline import MOST_BYTES_READ, outline  # only a dashboard asks

        payload, status = self._views.payload(record), record.change.status
        if payload and reference_in(payload):
            read = partial(pieces.read, payload, 0, MOST_BYTES_READ // MIB)
            payload = b"".join(await outcome_of(self._database.submit, read))
        elif self._engine.is_shared and status is Status.CANCELLED:
            payload = None
        mask = self._supervisor.journal.secrets.mask
        return {"is_result": status is Status.DONE, "text": outline(payload, mask) if payload else None}

    async def _story(self, record: Record) -> RunStory:
        run = record.change.run
        parts, failed_parts = await outcome_of(
            self._database.submit,
            lambda db: (listing.parts_of(run.id, _MOST_PARTS, db), listing.count_failed_parts(run.id, db)),
        )
        found = await result_of(self._views.locate, record)
        shown, is_running = self._views.run(record), record.change.status is Status.RUNNING
        if found and found[0] != shown["step_id"]:  # its record is behind
            record = record.moved_to(found[0])
            shown = self._views.run(record)
        run, offer = record.change.run, self._dispatch.offers.get(shown["step"] or "")
        at_work = (job.driver for job in self._dispatch.at_work() if job.delivery.run.id == run.id)
        attempts = self._views.attempts.of_family(run.id)
        return {
            **shown,
            "line": self._line(shown["traceback"], run.step),
            "most_attempts": offer.patience.attempts if offer and not run.is_at_a_shape else None,
            "at_work": next((str(driver.origin) for driver in at_work), None),
            "parts_at_work": self._parts_at_work(run),
            "retry": self._retry(run, [record, *parts], attempts) if is_running else None,
            "unserved": self._unserved(run) if is_running else {},
            "ahead": [hop.id for hop in run.hops[1 : 1 + _MOST_AHEAD] if shown["step_id"]],
            "progress": _progress(record, found, failed_parts),
            "attempts": list(map(self._attempt, attempts[:_MOST_ATTEMPTS])),
            "parts": [self._views.run(one._replace(step_known=not self._engine.is_shared)) for one in parts],
            "is_held": record.is_held,
            "is_foreign": self._engine.is_shared and run.starter != self._database.instance,
        }

    def _parts_at_work(self, run: Run) -> list[PartAtWork]:
        jobs = (job for job in self._dispatch.at_work() if _is_part(job.delivery.run.id, run))
        now = self._supervisor.loop.now
        return [
            {"run_id": job.delivery.run.id, "replica": str(job.driver.origin), "seconds": now - job.began}
            for job in sorted(jobs, key=lambda job: job.began)[:_MOST_PARTS]
        ]

    def _retry(self, run: Run, stored: list[Record], attempts: list[Attempt]) -> Retry | None:
        """The state folder outlasts a restart, but knows nothing of the attempts in a broker."""
        of_its_shape = f"{run.id}{CHILD_SEPARATOR}{run.step_id}["
        found = [
            (one.run_id, one.step_id, one.attempt, one.error)
            for one in attempts
            if not one.is_last and one.time >= run.started and one is self._views.attempts.last_of(one.run_id)
            if one.run_id.startswith(of_its_shape) or (one.run_id, one.step_id) == (run.id, run.step_id)
        ] or [
            (change.run.id, change.run.step_id, change.run.attempt - 1, change.error)
            for change, *_ in stored
            if change.status is Status.RUNNING and change.error
        ]
        for run_id, step_id, attempt, error in found:
            if run_id == run.id or _is_part(run_id, run):
                error = self._supervisor.journal.secrets.mask(error)
                return {"run_id": run_id, "step_id": step_id, "attempt": attempt, "error": error}
        return None

    def _unserved(self, run: Run) -> dict[str, str]:
        needed, steps = set(steps_of(run.hops)), self._views.steps().items()
        return {name: why for name, it in steps if name in needed and (why := self._views.unserved(name, it))}

    def _attempt(self, one: Attempt) -> FailedAttempt:
        return {
            "run_id": one.run_id,
            "step_id": one.step_id,
            "attempt": one.attempt,
            "time": self._supervisor.journal.timestamp(one.time),
            "error": one.error,
            "traceback": one.traceback or None,
            "line": self._line(one.traceback, one.step),
            "is_last": one.is_last,
        }

    def _line(self, traceback: str | None, step: str) -> CodeLine | None:
        offer = self._dispatch.offers.get(step)
        return find_line(traceback, self._supervisor.config.workers.get(offer.worker) if offer else None)


def _is_part(run_id: str, run: Run) -> bool:
    """At any depth, but not of a detached child."""
    return run_id.startswith(run.id + CHILD_SEPARATOR) and owner_of(run_id) == run.owner_id


def _progress(record: Record, found: Whereabouts | None, failed: int | None) -> RunProgress | None:
    change, counts = record.change, found[1] if found else record.progress
    of_parts = fan.fan_of(change.run) is not None
    if of_parts and change.status is Status.FAILED and (told := fan.counts_in(change.error)):
        failed, counts = told[0], (told[1], told[1])  # a broker's join is gone by now
    return counts and {"done": counts[0], "total": counts[1], "failed": failed, "of_parts": of_parts}

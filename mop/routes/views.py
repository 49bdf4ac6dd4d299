"""Routes, steps and runs as operators see them."""

import time
from collections.abc import Callable, Container, Sized
from typing import Any

from msgspec.structs import replace

from ipc.replies import RunRecord, RunWithPayload
from ipc.status import CronRouteStatus, RouteItem, RoutesOverview, StepStatus
from mop.core.application import State
from mop.engines.engine import Engine, Record, StepCounts, Whereabouts
from mop.replicas.supervisor import Supervisor
from mop.route_model.hops import WaitHop
from mop.route_model.run import Change, Status
from mop.routes.attempts import Attempts
from mop.routes.dispatch import Dispatch
from worker_runtime.route import PRIORITIES, Item, name_of

_PRIORITY_NAMES = {number: name for name, number in PRIORITIES.items()}


class RouteViews:
    def __init__(
        self,
        supervisor: Supervisor,
        engine: Engine,
        dispatch: Dispatch,
        known_steps: Callable[[], list[str]],
        servers_of: Callable[[str], Sized],
    ) -> None:
        self._supervisor, self._engine, self._dispatch = supervisor, engine, dispatch
        self._known_steps, self._servers_of = known_steps, servers_of
        self._mask = supervisor.journal.secrets.mask
        self.attempts = Attempts(supervisor.events, self._mask)
        self.next_slot: Callable[[str], int | None] = lambda route: None

    def overview(self) -> RoutesOverview:
        problem, routes = self._engine.problem, self._supervisor.config.routes
        return {
            "broker": {"engine": self._mask(self._engine.name), "problem": problem and self._mask(problem)},
            "routes": {name: [_route_item(item, routes) for item in items] for name, items in routes.items()},
            "steps": self.steps(),
            "cron_routes": {name: self._cron_route(name) for name in self._supervisor.config.cron_routes},
        }

    def run(self, record: Record) -> RunRecord:
        if self._engine.is_shared and record.step_known and record.change.status is Status.RUNNING:
            record = self._with_last_attempt(record)
        change, run = record.change, record.change.run
        timestamp, head = self._supervisor.journal.timestamp, run.hops[0] if run.hops else None
        until = head.until if type(head) is WaitHop and change.status is Status.RUNNING else 0.0
        is_held = until > time.time()
        located = run.hops and (record.step_known or is_held or change.status is Status.FAILED)
        return {
            "id": run.id,
            "route": run.route,
            "status": change.status.value,
            "step": run.step if located else None,
            "step_id": run.step_id if located else None,
            "attempt": run.attempt if located else None,
            "error": self._mask(change.error) or None,
            "traceback": self._mask(change.traceback) or None,
            "priority": _PRIORITY_NAMES.get(run.priority, "normal"),
            "started": timestamp(run.started) if run.started else None,
            "held_until": timestamp(until) if is_held else None,
            "ended": timestamp(record.time) if record.time else None,
        }

    def run_with_payload(self, record: Record) -> RunWithPayload:
        return {**self.run(record), "payload": self.payload(record)}

    def payload(self, record: Record) -> bytes | None:
        in_the_broker = self._engine.is_shared and record.change.status is Status.RUNNING
        return None if in_the_broker else record.change.run.payload

    def locate(self, record: Record, done: Callable[[Whereabouts | None], object]) -> None:
        """None if nothing is known beyond its record."""
        if record.change.status is not Status.RUNNING:
            done(None)
        elif jobs := self._dispatch.jobs_of(record.change.run.id):
            done((jobs[0].delivery.run.step_id, jobs[0].own.progress if jobs[0].own else None))
        else:
            self._engine.locate(record, done)

    def _with_last_attempt(self, record: Record) -> Record:
        """The state folder hears nothing of the attempts at a run that is in the broker."""
        run = record.change.run
        last = self.attempts.last_of(run.id)
        if not last or last.is_last or last.step_id != run.step_id or last.time < run.started:
            return record
        run = replace(run, attempt=last.attempt + 1)
        return record._replace(change=Change(run, Status.RUNNING, error=last.error, traceback=last.traceback))

    def _cron_route(self, name: str) -> CronRouteStatus:
        cron, slot = self._supervisor.config.cron_routes[name].cron, self.next_slot(name)
        next_run = self._supervisor.journal.timestamp(slot) if slot else None
        return {"cron": cron.text, "timezone": str(cron.zone), "next_run": next_run}

    def steps(self) -> dict[str, StepStatus]:
        counts, running = self._engine.counts(), self._dispatch.running()
        sent_ahead = self._dispatch.sent_ahead()
        steps: dict[str, StepStatus] = {}
        for step in dict.fromkeys([*self._known_steps(), *counts]):
            counted, offer = counts.get(step, StepCounts(0, 0)), self._dispatch.offers.get(step)
            rate, seconds = self._dispatch.pace(step)
            steps[step] = {
                "worker": offer.worker if offer else None,
                "waiting": counted.waiting + sent_ahead[step],
                "running": running[step],
                "failed": counted.failed,
                "consumers": len(self._servers_of(step)) + counted.other_consumers,
                "rate": rate,
                "seconds": seconds,
            }
        return steps

    def unserved(self, name: str, step: StepStatus) -> str | None:
        """In words, if runs wait at the step and nothing will take them."""
        application = self._supervisor.application
        if not step["waiting"] or step["consumers"] or application.state is not State.RUNNING:
            return None
        message = f"the step {name} has no consumer, and {step['waiting']:,} waiting"
        if (group := application.groups.get(step["worker"] or "")) is None:
            return f"{message}: no worker offers it"
        return f"{message}: {group.name} is stopped" if group.stopped else message


def _route_item(item: Item, routes: Container[str]) -> RouteItem:
    kind, what, mode, *rest = item
    options: dict[str, Any] = dict(*rest)
    shown: Any = {"mode": mode} | {
        key: options[key] for key in ("name", "each", "tolerate") if key in options
    }
    if kind == "parallel":
        shown |= {"shape": kind, "branches": {name_of(one): _route_item(one, routes) for one in what}}
    elif kind == "choose":
        branches = {case: _route_item(one, routes) for case, one in what.items()}
        shown |= {"shape": kind, "key": options["key"], "branches": branches}
    elif kind == "split":
        total = sum(weight for _, weight in what)
        branches = {
            name: _route_item(("route" if name in routes else "step", name, "async"), routes)
            for name, _ in what
        }
        shown |= {
            "shape": kind,
            "branches": branches,
            "shares": {name: weight / total for name, weight in what},
        }
    else:
        shown[kind] = what
    found: RouteItem = shown
    return found

"""Serves the requests about routes, and joins an engine to the workers."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ipc import requests
from ipc.large import Large
from mop.core.application import State
from mop.core.replica import Replica
from mop.engines.engine import Demand, Engine, Failed, Record, RunChanged, StepCounts
from mop.events.routes import RoutesMistaken, RunsCancelled
from mop.loop.tasks import Task
from mop.replicas.supervisor import Supervisor
from mop.route_model import advance, plan
from mop.route_model.cancellation import Cancellation
from mop.route_model.hops import Hops, steps_of
from mop.route_model.run import Change, Status, owner_of
from mop.routes import offers
from mop.routes.dispatch import Dispatch
from mop.routes.inquiries import Inquiries
from mop.routes.running_steps import RunningSteps, check_large
from mop.routes.stories import Stories
from mop.routes.views import RouteViews
from mop.routes.waiters import Waiters, unknown_run
from mop.server.server import LATER, Caller, ServiceServer
from mop.services.deadlocks import Beside, Deadlocks
from mop.state.database import Database
from mop.state.large_values import LargeValues, Pin
from worker_runtime.errors import Invalid, NotFound
from worker_runtime.route import check_name

_BYTES_BESIDE_A_PAYLOAD = 512
_MOST_BUILT_STEPS = 200


class Routes:
    def __init__(
        self,
        server: ServiceServer,
        supervisor: Supervisor,
        database: Database,
        engine: Engine,
        deadlocks: Deadlocks,
        large_values: LargeValues,
    ) -> None:
        self._large_values = large_values
        self._supervisor, self._database, self._deadlocks = supervisor, database, deadlocks
        self.engine, self.dispatch = engine, Dispatch(supervisor, database, engine)
        self.views = RouteViews(supervisor, engine, self.dispatch, self._steps, self._servers)
        self._waiters = Waiters(deadlocks, supervisor.journal.secrets, large_values, self._sole_servers)
        self._all_offers_known = self._narrowed = False
        self._built_steps: dict[str, None] = {}
        """Named by routes that were built in code, so that status counts their queues too."""
        self._offered_by: object = None
        supervisor.events.subscribe(RunChanged, self._waiters.changed)
        self.dispatch.on_settled_at_a_stop = self._refuse_stranded
        supervisor.on_described.append(lambda group, description: self._review_offers())
        supervisor.on_reconfigured.append(self._review_offers)
        supervisor.on_change.append(self._follow_replicas)
        RunningSteps(server, supervisor, engine, self.dispatch, large_values)
        Inquiries(server, supervisor.loop, database, engine, self.views)
        Stories(server, supervisor, database, engine, self.dispatch, self.views)
        server.handle(requests.StartRuns, self._start)
        server.handle(requests.AwaitRun, self._await)
        server.handle(requests.GetRoutes, self._overview_now)
        server.handle(requests.CancelRuns, self._cancel)
        server.handle(requests.RetryRuns, partial(self._on_failed_runs, self.engine.retry))
        server.handle(requests.DiscardRun, partial(self._on_failed_runs, self.engine.discard))

    def each_round(self) -> None:
        self._waiters.drop_expired()
        self.engine.refresh(self._steps(), lambda: None)

    def finish(self) -> bool:
        """Returns whether all is stored. The loop then has no further turn in which to tell the waiters."""
        if stored := self.engine.finish():
            self._refuse_stranded()
        return stored

    def start(
        self,
        request: requests.StartRuns,
        accepted: bool,
        done: Callable[[tuple[bool, list[str]]], object],
        failed: Failed,
    ) -> None:
        """It may also raise its error. Work that was `accepted` earlier may use the disk's reserve."""
        name, hops = self._plan(request.route)
        start = advance.Start(
            name,
            hops,
            self._database.instance,
            time.time(),
            request.priority,
            request.not_before,
            request.trace,
        )
        pins: list[Pin] = []

        def begin(runs: list[tuple[str, Any]]) -> None:
            changes = [advance.begin(start, run_id, payload) for run_id, payload in runs]
            size = sum(len(payload) + _BYTES_BESIDE_A_PAYLOAD for _, payload in runs)
            copies = 1 + len(changes[0].children) if changes else 0
            self._database.make_room(size * copies, accepted=accepted)
            self.engine.start(changes, request.fresh, stored, failed)

        async def write_and_begin() -> None:
            runs = dict(request.runs)
            for run_id, payload in request.runs:
                if isinstance(payload, Large):
                    check_large(self.engine, payload)
                    pins.append(await self._large_values.write(payload, accepted=accepted))
                    runs[run_id] = pins[-1].reference
            begin(list(runs.items()))

        def stored(new: list[Change]) -> None:
            pins.clear()
            known = {run_id for run_id, _ in request.runs} - {change.run.id for change in new}
            done((not request.not_before and any(hop.awaited for hop in hops), list(known)))
            for change in new:
                self.dispatch.announce_ends(change, None)

        if any(isinstance(payload, Large) for _, payload in request.runs):
            Task(self._supervisor.loop, write_and_begin()).then(lambda _: None, failed)
        else:
            begin(request.runs)

    def _plan(self, route: Any) -> tuple[str, Hops]:
        routes, offered = self._supervisor.config.routes, self.dispatch.offers
        try:
            name, hops = plan.plan(route, routes, offered)
        except NotFound as error:
            steps = f"; and the steps: {', '.join(offered)}" if offered and isinstance(route, str) else ""
            raise NotFound(f"{error}{steps}. A route that is new in the file needs `mop reload`") from None
        built = not isinstance(route, str)  # a route in the file was checked when it was read
        if built and self._all_offers_known and not self.engine.is_shared:
            for step in steps_of(hops):
                if step not in offered:
                    raise NotFound(offers.no_such_step(step, offered))
        if built and len(self._built_steps) < _MOST_BUILT_STEPS:
            self._built_steps |= dict.fromkeys(steps_of(hops))
        return name, hops

    # Requests

    def _start(self, request: requests.StartRuns, caller: Caller) -> object:
        self.start(request, self._supervisor.is_in_a_step(caller.incarnation), caller.answer, caller.refuse)
        return LATER

    def _cancel(self, request: requests.CancelRuns, caller: Caller) -> object:
        def cancelled(count: int) -> None:
            if count or self.engine.is_shared:
                self._supervisor.events.emit(RunsCancelled(f"the {kind} {name}"))
            if count or not request.run_id or self.engine.is_shared:  # another instance may have started it
                caller.answer(count)
            else:
                self.engine.get(name, found, caller.refuse)

        def found(record: Record | None) -> None:
            caller.answer(0) if record else caller.refuse(unknown_run(name))

        request = request._replace(run_id=owner_of(request.run_id))
        named = [
            (kind, name)
            for kind, name in zip(("run", "runs of the route", "runs at the step"), request, strict=True)
            if name
        ]
        if len(named) != 1:
            raise Invalid("name one of a run, a route and a step")
        kind, name = named[0]
        if not request.run_id:
            check_name("route" if request.route else "step", name)
        self.engine.cancel(Cancellation(time.time(), *request), cancelled, caller.refuse)
        return LATER

    def _await(self, request: requests.AwaitRun, caller: Caller) -> object:
        waiter = self._waiters.add(request, caller)  # first, so that no change is missed

        def found(record: Record | None) -> None:
            if record and record.change.run.part and record.change.status is Status.RUNNING:
                owner = record.change.run.owner_id  # only its join hears of a part's end
                self._waiters.refuse(
                    waiter, Invalid(f"a part cannot be waited for; wait for its run, {owner}")
                )
            self._waiters.found(waiter, record)
            caller.let_go()
            if caller.waiting and not self._waiters.can_end(
                waiter
            ):  # unless another instance has just joined
                self.engine.refresh(self._steps(), partial(self._waiters.refuse_if_stuck, waiter))
            if self._narrowed:
                self._refuse_stranded()
            if self._narrowed and caller.waiting:
                self.engine.serve_only(self._waiters, [request.run_id])

        self.engine.get(request.run_id, found, partial(self._waiters.refuse, waiter))
        return LATER

    def _on_failed_runs(
        self, act: Callable[..., None], request: requests.RetryRuns | requests.DiscardRun, caller: Caller
    ) -> object:
        def done(count: int) -> None:
            if count or request.run_id is None:
                caller.answer(count)
            else:
                caller.refuse(
                    NotFound(f"there is no failed run {request.run_id!r}; `mop routes failed` lists them")
                )

        if (
            type(request) is requests.RetryRuns
            and request.run_id
            and (owner := owner_of(request.run_id)) != request.run_id
        ):
            raise Invalid(
                f"a part cannot be retried alone: if its run, {owner}, has failed, retry that; "
                "if it went on without the part, the part can only be discarded"
            )
        act(request.run_id, done, caller.refuse)
        return LATER

    def _overview_now(self, request: requests.GetRoutes, caller: Caller) -> object:
        self.engine.refresh(self._steps(), lambda: caller.answer(self.views.overview()), thorough=True)
        return LATER

    # Upkeep

    def _steps(self) -> list[str]:
        routes = self._supervisor.config.routes
        named = (step for items in routes.values() for step in plan.steps_named(items, routes))
        return list(dict.fromkeys([*named, *self.dispatch.offers, *self._built_steps]))

    def _servers(self, step: str) -> list[Replica]:
        offer = self.dispatch.offers.get(step)
        return (
            [one for one in self._deadlocks.servers_of(offer.worker) if one.policy.enabled] if offer else []
        )

    def _sole_servers(self, step: str) -> list[Replica] | None:
        others = self.engine.counts().get(step, StepCounts(0, 0)).other_consumers
        if others or (offer := self.dispatch.offers.get(step)) is None:
            return None
        return Beside(self._servers(step)) if offer.manner.concurrency else self._servers(step)

    def _review_offers(self) -> None:
        supervisor, groups = self._supervisor, self._supervisor.application.groups
        starting = supervisor.application.state is State.STARTING
        if starting and any(group.size and not group.described for group in groups.values()):
            return
        workers = {
            name: (group.policy, supervisor.descriptions[name])
            for name, group in groups.items()
            if group.described
        }
        offered_by = (
            supervisor.config.routes,
            [(name, policy, found.steps) for name, (policy, found) in workers.items()],
        )
        if offered_by == self._offered_by:
            return
        self._offered_by, self._all_offers_known = offered_by, len(workers) == len(groups)
        self.dispatch.offer(offers.collect(workers, supervisor.config.broker)[0])
        mistakes = offers.mistakes(workers, supervisor.config, complete=self._all_offers_known)
        if mistakes and starting:
            supervisor.application.fail("\n".join(mistakes), mistaken=True)
        elif mistakes and not supervisor.reloading:
            supervisor.events.emit(RoutesMistaken("\n".join(mistakes)))

    def _follow_replicas(self) -> None:
        if self._supervisor.application.draining:
            if not self._narrowed:
                self._narrowed = True
                self.engine.serve_only(self._waiters, self._waiters.run_ids())
            self._refuse_stranded()
        self.engine.serve(
            {
                step: Demand(sum(one.ever_started for one in self._servers(step)), offer.manner)
                for step, offer in self.dispatch.offers.items()
            }
        )

    def _refuse_stranded(self) -> None:
        elsewhere = {step for step, counts in self.engine.counts().items() if counts.other_consumers}
        stopped = {step for step in self.dispatch.offers if not self._servers(step)} - elsewhere
        self._waiters.refuse_stranded(stopped, self.dispatch.in_hand())

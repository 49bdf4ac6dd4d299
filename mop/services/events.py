"""Holds each event for the workers that subscribe to it, and hands it to a free replica."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from ipc import calls
from ipc.wire import Message
from mop.core.group import Group
from mop.core.mailbox import Letter, Mailbox
from mop.crew.crew import Crew
from mop.crew.driver import Driver
from mop.crew.jobs import Job
from mop.logs.origin import Origin
from worker_runtime.marks import matches


class Events:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._subscriptions: dict[str, list[tuple[str, str, bool]]] = {}
        self._mailboxes: defaultdict[str, Mailbox] = defaultdict(Mailbox)
        self._numbers = itertools.count()
        self._errors: Counter[Origin] = Counter()
        self._reported_drops: Counter[str] = Counter()
        self.own_topics: dict[str, Callable[[bytes, bool], None]] = {}
        """The parent's handlers. Each takes the value, and whether this instance published it."""
        crew.on_described.append(self._subscribe)
        crew.on_reconfigured.append(self._forget_removed)

    def deliver(self, topic: str, value: bytes, local: bool) -> None:
        letter = Letter(next(self._numbers), topic, value)
        for worker, subscriptions in self._subscriptions.items():
            kinds = {broadcast for _, pattern, broadcast in subscriptions if matches(pattern, topic)}
            if kinds and (group := self._crew.application.groups.get(worker)):
                mailbox = self._mailboxes[worker]
                if False in kinds:
                    mailbox.add(letter)
                if True in kinds:
                    mailbox.broadcast(letter, range(group.size))
                if mailbox.dropped and not self._reported_drops[worker]:
                    self.report_drops()
                self._crew.wake(worker)
        if handler := self.own_topics.get(topic):
            handler(value, local)

    def has_subscriber(self, topic: str) -> bool:
        return any(
            matches(pattern, topic) for found in self._subscriptions.values() for _, pattern, _ in found
        )

    def take(self, driver: Driver) -> Job | None:
        subscriptions = driver.description.subscriptions
        found = (
            subscriptions
            and driver.name in self._mailboxes
            and self._mailboxes[driver.name].take(driver.replica.index)
        )
        if not subscriptions or not found:
            return None
        (_, topic, value), broadcast = found
        matching = [(name, kind) for name, pattern, kind in subscriptions if matches(pattern, topic)]
        methods = [name for name, _ in matching if ((name, True) in matching) == broadcast]
        return Job(
            calls.Event(topic, value, list(dict.fromkeys(methods))),
            f"the event {topic}",
            driver.replica.policy.work_timeout,
            partial(self._handled, driver.origin),
            lambda loss: self._errors.update([driver.origin]),
        )

    def details(self, driver: Driver) -> dict[str, Any]:
        if driver.name not in self._subscriptions:
            return {"events": None}
        mailbox = self._mailboxes[driver.name]
        waiting, errors = mailbox.waiting(driver.replica.index), self._errors[driver.origin]
        return {"events": {"waiting": waiting, "dropped": mailbox.dropped, "errors": errors}}

    def report_drops(self) -> None:
        for worker, mailbox in self._mailboxes.items():
            if fresh := mailbox.dropped - self._reported_drops[worker]:
                self._reported_drops[worker] = mailbox.dropped
                message = f"it is not keeping up, so the oldest are dropped: {mailbox.dropped:,} so far"
                self._crew.journal.event(
                    logging.WARNING, "events_dropped", message, Origin(worker), count=fresh
                )

    def report_undelivered(self) -> None:
        for worker, mailbox in self._mailboxes.items():
            if left := mailbox.waiting(0):
                message = f"{left:,} were still waiting when it stopped"
                self._crew.journal.event(
                    logging.WARNING, "events_dropped", message, Origin(worker), count=left
                )

    def _handled(self, origin: Origin, reply: Message) -> None:
        if isinstance(reply, calls.Failed):
            self._errors[origin] += 1

    def _forget_removed(self) -> None:
        for worker in self._subscriptions.keys() - self._crew.config.workers.keys():
            del self._subscriptions[worker]
            self._mailboxes.pop(worker, None)
            del self._reported_drops[worker]

    def _subscribe(self, group: Group, description: calls.Description) -> None:
        self._subscriptions.pop(group.name, None)
        if description.subscriptions and group.policy.enabled:
            self._subscriptions[group.name] = description.subscriptions

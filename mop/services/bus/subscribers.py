"""Holds each event for the workers that subscribe to it, and hands it to a free replica."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable

from ipc import calls, requests
from ipc.status import EventCounts
from mop.core.group import Group
from mop.core.mailbox import LONGEST_WAIT, MAX_BYTES, Letter, Mailbox, Publisher
from mop.events.origin import Origin
from mop.events.workers import EventsDropped
from mop.replicas.driver import Driver
from mop.replicas.jobs import Job, Pause
from mop.replicas.supervisor import Supervisor
from mop.server.server import Caller
from mop.services.bus.bursts import Bursts
from mop.services.bus.jobs import Series, job_for
from worker_runtime.api.decorators import LOG_TOPICS, matches

_Methods = tuple[list[str], tuple[str, ...]]
_SURELY_FITS = MAX_BYTES // 4  # with the largest request, and those that are put back
_MOST_TOPICS_KEPT = 256  # of at most 4 KiB each


class _Audience:
    """Who subscribes to one topic."""

    def __init__(self, topic: str, subscriptions: dict[str, list[calls.Subscription]]) -> None:
        self._topic = topic
        self.workers = [
            (worker, kinds)
            for worker, offered in subscriptions.items()
            if (kinds := {broadcast for _, pattern, broadcast in offered if matches(pattern, topic)})
        ]
        self._latest: tuple[object, bool, _Methods] = None, False, ([], ())

    def methods(self, description: calls.Description, broadcast: bool) -> _Methods:
        """By the replica's own description, as it may run older code than the latest."""
        if self._latest[0] is not description or self._latest[1] != broadcast:
            offered = description.subscriptions
            matching = [(name, kind) for name, pattern, kind in offered if matches(pattern, self._topic)]
            names = dict.fromkeys(name for name, _ in matching if ((name, True) in matching) == broadcast)
            self._latest = description, broadcast, (list(names), tuple(names))
        return self._latest[2]


class Subscribers:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._subscriptions: dict[str, list[calls.Subscription]] = {}
        self._mailboxes: defaultdict[str, Mailbox] = defaultdict(Mailbox)
        self.log_listeners: set[str] = set()
        """The workers that subscribe to any of the log's topics."""
        self._audiences: dict[str, _Audience] = {}
        self._bursts = Bursts(supervisor)
        self._added = 0
        """The bytes of the events since every queue was last seen to be empty."""
        self._numbers = itertools.count()
        self.errors: Counter[Origin] = Counter()
        self._reported_drops: Counter[str] = Counter()
        self._timer = supervisor.loop.timer(self._end_waits)
        self.own_topics: dict[str, Callable[[bytes, bool], None]] = {}
        """The parent's handlers. Each takes the value, and whether this instance published it."""
        supervisor.on_described.append(self._subscribe)
        supervisor.on_reconfigured.append(self._forget_removed)

    def publish(self, request: requests.Publish, caller: Caller) -> None:
        """Deliver a local client's event, and answer it once there is room."""
        topic, value = request
        if topic not in self.own_topics and (self._added < _SURELY_FITS or self._is_all_taken()):
            caller.answer()  # first, so that it prepares its next meanwhile
            try:
                self.deliver(topic, value, True)
            except Exception as error:  # or the caller would get a second answer
                self._supervisor.loop.report(error)
            return
        publisher = Publisher(self._supervisor.loop.now, caller.answer)
        patient = None if topic in self.own_topics else publisher
        self.deliver(topic, value, True, patient, self._supervisor.driver_of(caller.incarnation))
        publisher.release()
        if publisher.is_waiting and self._timer.due is None:
            self._timer.after(LONGEST_WAIT)

    def deliver(
        self,
        topic: str,
        value: bytes,
        local: bool,
        publisher: Publisher | None = None,
        source: Driver | None = None,
    ) -> None:
        """With no `publisher` to hold, a full queue drops its oldest at once."""
        letter = Letter.of(next(self._numbers), topic, value)
        self._added += letter.size
        for worker, kinds in self.audience(topic).workers:
            if group := self._supervisor.application.groups.get(worker):
                mailbox = self._mailboxes[worker]
                occupied = source.replica.index if source and source.name == worker else None
                if False in kinds:
                    mailbox.add(letter, publisher, occupied)
                if True in kinds:
                    mailbox.broadcast(letter, group.size, publisher, occupied)
                if mailbox.dropped:
                    self._report_first_drop(worker)
                if len(group.replicas) == 1:  # several are sent theirs singly in any case
                    self._bursts.wake(worker)
                else:
                    self._supervisor.wake(worker)
        if handler := self.own_topics.get(topic):
            handler(value, local)

    def audience(self, topic: str) -> _Audience:
        if (found := self._audiences.get(topic)) is None:
            if len(self._audiences) >= _MOST_TOPICS_KEPT:
                self._audiences.clear()
            found = self._audiences[topic] = _Audience(topic, self._subscriptions)
        return found

    def has_subscriber(self, topic: str) -> bool:
        return bool(self._subscriptions and self.audience(topic).workers)

    def take(self, driver: Driver, ahead: bool) -> Job | Pause | None:
        if not driver.description.subscriptions or (mailbox := self._mailboxes.get(driver.name)) is None:
            return None
        replica, gathered = driver.replica, self._bursts.gathered
        if gathered and mailbox.waiting(0) <= gathered.get(driver.name, -1):
            return None
        if ahead and Series in map(type, replica.calls):  # what it leaves undone must come first
            return None
        if replica.slots.overlapping:
            return Pause() if mailbox.waiting(replica.index) else None
        # If one were taken back, no other replica could have it without seeing events out of order.
        only_broadcasts = ahead and len(replica.group.replicas) > 1
        if found := mailbox.take(replica.index, self._supervisor.loop.now, only_broadcasts=only_broadcasts):
            return job_for(self, mailbox, driver, *found)
        # Or the replica would not be free until the last part.
        return Pause() if replica.slots.in_bulk and mailbox.waiting(replica.index) else None

    def has_work(self, group: Group) -> bool:
        return group.name in self._mailboxes and self._mailboxes[group.name].has_letters_for_any

    def has_work_for_the_first(self, group: Group) -> bool:
        return group.name in self._mailboxes and self._mailboxes[group.name].waiting(0) > 0

    def handled(self, driver: Driver, mailbox: Mailbox, *, failed: bool) -> None:
        mailbox.note_advance(driver.replica.index, self._supervisor.loop.now)
        if failed:
            self.errors[driver.origin] += 1

    def event_counts(self, driver: Driver) -> EventCounts | None:
        if driver.name not in self._subscriptions:
            return None
        mailbox = self._mailboxes[driver.name]
        waiting, errors = mailbox.waiting(driver.replica.index), self.errors[driver.origin]
        return {"waiting": waiting, "dropped": mailbox.dropped, "errors": errors}

    def report_drops(self) -> None:
        for worker, mailbox in self._mailboxes.items():
            if fresh := mailbox.dropped - self._reported_drops[worker]:
                self._reported_drops[worker] = mailbox.dropped
                message = f"it is not keeping up, so the oldest are dropped: {mailbox.dropped:,} so far"
                self._supervisor.events.emit(EventsDropped(Origin(worker), fresh, message))

    def close(self) -> None:
        for worker in list(self._mailboxes):
            self._close_mailbox(worker)

    def _is_all_taken(self) -> bool:
        groups = self._supervisor.application.groups
        for worker, mailbox in self._mailboxes.items():
            if worker in groups and any(map(mailbox.waiting, range(groups[worker].size or 1))):
                return False
        self._added = 0
        return True

    def _report_first_drop(self, worker: str) -> None:
        """Later ones are summed up at each monitoring round."""
        if self._mailboxes[worker].dropped and not self._reported_drops[worker]:
            self.report_drops()

    def _end_waits(self) -> None:
        for worker, mailbox in self._mailboxes.items():
            mailbox.end_waits(self._supervisor.loop.now)
            self._report_first_drop(worker)
        deadlines = (due for mailbox in self._mailboxes.values() for due in mailbox.deadlines())
        self._timer.set(min(deadlines, default=None))

    def _close_mailbox(self, worker: str) -> None:
        self.report_drops()
        del self._reported_drops[worker]
        if left := self._mailboxes.pop(worker).close():
            message = f"{left:,} were still waiting when it stopped"
            self._supervisor.events.emit(EventsDropped(Origin(worker), left, message))

    def _forget_removed(self) -> None:
        self._audiences.clear()
        for worker in self._subscriptions.keys() - self._supervisor.config.workers.keys():
            del self._subscriptions[worker]
            self.log_listeners.discard(worker)
        for worker in self._mailboxes.keys() - self._supervisor.config.workers.keys():
            self._close_mailbox(worker)

    def _subscribe(self, group: Group, description: calls.Description) -> None:
        self._audiences.clear()
        self._subscriptions.pop(group.name, None)
        self.log_listeners.discard(group.name)
        if description.subscriptions and group.policy.enabled:
            self._subscriptions[group.name] = description.subscriptions
            if any(pattern.startswith(LOG_TOPICS) for _, pattern, _ in description.subscriptions):
                self.log_listeners.add(group.name)

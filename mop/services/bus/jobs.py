"""An event on its way to a replica, and a series of quick ones that goes as one call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipc import calls, trays
from ipc.memory_file import MemoryFile
from ipc.wire import Message
from mop.core.calls import REQUEST
from mop.core.mailbox import Letter, Mailbox
from mop.core.slots import MOST_BYTES
from mop.replicas.jobs import Job, Loss, is_error

if TYPE_CHECKING:
    from mop.replicas.driver import Driver
    from mop.services.bus.subscribers import Subscribers

_FEWEST_IN_A_SERIES, MOST_IN_A_SERIES = 8, 64


class EventJob(Job):
    __slots__ = ("_broadcast", "_driver", "_letter", "_mailbox", "_subscribers")
    counted_as = "event"
    request: calls.Event

    def __init__(
        self, subscribers: Subscribers, mailbox: Mailbox, driver: Driver, letter: Letter, broadcast: bool
    ) -> None:
        super().__init__(f"the event {letter.topic}", driver.replica.policy.work_timeout, REQUEST)
        _, topic, value, self.size = letter
        methods, self.pace_key = subscribers.audience(topic).methods(driver.description, broadcast)
        self.request = calls.Event(topic, value, methods)
        self._subscribers, self._mailbox, self._driver = subscribers, mailbox, driver
        self._letter, self._broadcast = letter, broadcast

    def answered(self, reply: Message) -> None:
        self._subscribers.handled(self._driver, self._mailbox, failed=isinstance(reply, calls.Failed))

    def lost(self, loss: Loss) -> None:
        self._subscribers.errors[self._driver.origin] += 1

    def returned(self) -> None:
        self.put_back([self._letter])

    def put_back(self, letters: list[Letter]) -> None:
        for letter in reversed(letters):
            self._mailbox.put_back(self._driver.replica.index, letter, self._broadcast)


class Series(Job):
    """Its tray tells how many have begun, so a process that dies takes only one with it."""

    counted_as = "event"

    def __init__(self, first: EventJob, later: list[Letter], tray: MemoryFile, driver: Driver) -> None:
        super().__init__(first.label, first.timeout, REQUEST)
        self.request = first.request._replace(later=[letter.value for letter in later], tray=tray)
        self.size = first.size + sum([letter.size for letter in later])
        self._first, self._later, self._tray, self._replica = first, later, tray, driver.replica

    def tally(self, reply: Message) -> tuple[int, int]:
        return 1 + trays.count_empty(self._tray), is_error(reply)

    def answered(self, reply: Message) -> None:
        self._put_back_the_rest()
        self._first.answered(reply)

    def lost(self, loss: Loss) -> None:
        self._put_back_the_rest()
        self._first.lost(loss)

    def returned(self) -> None:
        self._first.put_back(self._later)
        self._first.returned()

    def _put_back_the_rest(self) -> None:
        if rest := self._later[trays.count_empty(self._tray) :]:
            self._first.put_back(rest)
            self._replica.slots.forget_pace(self._first.pace_key)
            for replica in self._replica.group.replicas:  # others may have been added meanwhile
                replica.ask_for_work()


def job_for(
    subscribers: Subscribers, mailbox: Mailbox, driver: Driver, letter: Letter, broadcast: bool
) -> Job:
    first, replica = EventJob(subscribers, mailbox, driver, letter, broadcast), driver.replica
    if (
        len(replica.group.replicas) > 1
        or not mailbox.has_more_like(letter, broadcast)
        or replica.policy.counts_each_call
    ):
        return first
    most = min(replica.slots.how_many_fit(first.pace_key, calls.LONGEST_SERIES), MOST_IN_A_SERIES)
    if later := mailbox.take_series(letter, broadcast, range(_FEWEST_IN_A_SERIES - 1, most), MOST_BYTES):
        try:
            return Series(first, later, MemoryFile.empty(), driver)
        except OSError:  # descriptors are short
            first.put_back(later)
    return first

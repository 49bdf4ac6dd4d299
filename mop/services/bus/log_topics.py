"""Publishes each event of the log on this instance's topic `mop.EVENT`. A subscriber of the events."""

import logging
from functools import partial

from mop.events.event import Logged
from mop.logs.text import encodable
from mop.replicas.supervisor import Supervisor
from mop.services.bus.subscribers import Subscribers
from worker_runtime.api.decorators import LOG_TOPICS
from worker_runtime.values import encode

MOST_ECHOES, _FORGET_ECHOES_AFTER = 20, 600.0


class LogTopics:
    def __init__(self, supervisor: Supervisor, subscribers: Subscribers) -> None:
        self._supervisor, self._subscribers = supervisor, subscribers
        self._echoes, self._last_echo = 0, 0.0
        supervisor.events.subscribe(Logged, self._on_event)

    def _on_event(self, event: Logged) -> None:
        if not self._subscribers.log_listeners:
            return
        if event.about.worker not in self._subscribers.log_listeners:
            self._echoes = 0
        topic, journal = LOG_TOPICS + event.name, self._supervisor.journal
        if self._subscribers.has_subscriber(topic) and not self._is_echo_too_many(event):
            value = {
                "time": journal.timestamp(),
                "level": logging.getLevelName(event.severity),
                "worker": event.about.worker,
                "replica": event.about.replica,
                "event": event.name,
                **{key: getattr(event, key) for key in event.keys},
                "message": encodable(event.message),
            }
            masked = encode({key: journal.secrets.mask_all(item) for key, item in value.items()})
            # Not at once: whoever emits may be amid a change to the replica that this would feed.
            self._supervisor.loop.soon(partial(self._subscribers.deliver, topic, masked, True))

    def _is_echo_too_many(self, event: Logged) -> bool:
        """What befalls a listener may come of its listening, as when each event crashes it."""
        if event.about.worker not in self._subscribers.log_listeners or "run_id" in event.keys:
            return False
        now = self._supervisor.loop.now
        self._echoes = self._echoes * (now - self._last_echo < _FORGET_ECHOES_AFTER) + 1
        self._last_echo = now
        return self._echoes > MOST_ECHOES

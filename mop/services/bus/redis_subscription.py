"""The thread that listens for other instances' events, and subscribes again whenever it must."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

_LOOK_UP_EVERY, _QUIET_BEFORE_ASKING, _PATIENCE = 0.25, 5.0, 5.0
_SHORTEST_PAUSE, _LONGEST_PAUSE, _NAP = 0.05, 1.0, 0.001


class Subscription:
    """Only this instance hears `own_channel`, so a message there shows which server it is subscribed on."""

    def __init__(
        self,
        client: Any,
        channel: str,
        own_channel: str,
        own_beginning: bytes,
        on_message: Callable[[bytes], None],
        on_problem: Callable[[Exception | None], None],
    ) -> None:
        self._client, self._channel, self.own_channel = client, channel, own_channel
        self._on_message, self._on_problem = on_message, on_problem
        self._own_beginning, self._own_heard_at = own_beginning, 0.0
        """Of this instance's events, which it has delivered already."""
        self._must_move = False
        self.is_open = False

    def start(self) -> None:
        threading.Thread(target=self._listen, name="mop-events", daemon=True).start()

    def move(self) -> None:
        self._on_problem(ConnectionError("its subscription is not on the server that takes its commands"))
        self.is_open, self._must_move = False, True

    def _listen(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            self._must_move = False
            try:
                with contextlib.closing(self._client.pubsub()) as link:
                    self._hear(link)
            except Exception as error:
                pause = _SHORTEST_PAUSE if self.is_open else min(pause * 2, _LONGEST_PAUSE)
                self.is_open = False
                self._on_problem(error)
                time.sleep(pause)

    def _hear(self, link: Any) -> None:
        link.subscribe(self._channel, self.own_channel)
        silence = _QUIET_BEFORE_ASKING
        while not self._must_move:
            if (message := link.get_message(timeout=_LOOK_UP_EVERY)) is None:
                silence += _LOOK_UP_EVERY
                if silence == _QUIET_BEFORE_ASKING:  # only an answer tells a quiet link from a dead one
                    link.subscribe(self.own_channel)  # not PING, which a Redis that cannot save refuses
                elif silence > _QUIET_BEFORE_ASKING + _PATIENCE:
                    raise TimeoutError("it does not answer")
                continue
            silence = 0.0
            if message["channel"] != self.own_channel.encode():
                if message["type"] == "message":
                    self._take(message["data"], link)
            elif message["type"] == "subscribe":
                self.is_open = True
                self._on_problem(None)
        self.is_open = False

    def _take(self, data: bytes, link: Any) -> None:
        """Waking for each echo of its own burst would take the GIL from the threads that publish it."""
        if not data.startswith(self._own_beginning):
            self._on_message(data)
            return
        if time.monotonic() - self._own_heard_at < _NAP and not link.connection.can_read():
            time.sleep(_NAP)
        self._own_heard_at = time.monotonic()

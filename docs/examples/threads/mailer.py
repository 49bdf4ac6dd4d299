"""Four threads send the letters that an action puts in an outbox."""

import queue
import threading
import time

import mop


class Mailer(mop.EventWorker):
    def initialize(self):
        self.outbox = queue.SimpleQueue()  # in place of a socket, or a broker's client

    @mop.action
    def send(self, count: int):
        """Put this many letters in the outbox."""
        for number in range(count):
            self.outbox.put(number)

    def poll_event(self):
        try:
            return self.outbox.get(timeout=0.2)  # with a timeout, so that the thread notices a stop
        except queue.Empty:
            return None

    def process_event(self, letter):
        time.sleep(0.2)  # in place of a slow mail server
        self.log.info("sent letter %d on thread %d", letter, threading.get_native_id())
        self.shared.increment("sent")

    def get_backlog(self):
        return self.outbox.qsize()

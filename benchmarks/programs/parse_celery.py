"""The parsing job as a chord of Celery, with Redis as its broker and its backend."""

import os

import parsing
from celery import Celery, chord

URL = f"redis+socket://{os.path.abspath('redis.sock')}"

app = Celery(broker=URL, backend=URL)
app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True, worker_enable_remote_control=False)
count, join = app.task(parsing.count), app.task(parsing.join)


def job(files: list[str]) -> parsing.Counts:
    return chord([count.s(file) for file in files])(join.s()).get(interval=0.01)

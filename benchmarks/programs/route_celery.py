"""The three-step route on Celery. Each task sends the next, which is lighter than a chain."""

import os

from celery import Celery
from stepping import step

app = Celery(broker=os.environ["BROKER_URL"])
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    task_default_queue=os.environ["QUEUE"],
    task_default_queue_type="quorum",
    task_default_exchange_type="topic",
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    task_ignore_result=True,
    worker_enable_remote_control=False,
)


@app.task
def first(run: int) -> None:
    step(0, run)
    second.delay(run)


@app.task
def second(run: int) -> None:
    step(1, run)
    third.delay(run)


@app.task
def third(run: int) -> None:
    step(2, run)


def start(runs: range) -> None:
    with app.producer_or_acquire() as producer:
        for run in runs:
            first.apply_async((run,), producer=producer)

"""The three-step route on Dramatiq, which acknowledges a message when its actor has sent the next."""

import os

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.middleware import Retries
from stepping import step


class QuorumBroker(RabbitmqBroker):
    def _build_queue_arguments(self, queue_name: str) -> dict[str, str]:  # it has no setting for this
        return super()._build_queue_arguments(queue_name) | {"x-queue-type": "quorum"}


dramatiq.set_broker(QuorumBroker(url=os.environ["BROKER_URL"], confirm_delivery=True, middleware=[Retries()]))
QUEUE = os.environ["QUEUE"]


@dramatiq.actor(queue_name=QUEUE)
def first(run: int) -> None:
    step(0, run)
    second.send(run)


@dramatiq.actor(queue_name=QUEUE)
def second(run: int) -> None:
    step(1, run)
    third.send(run)


@dramatiq.actor(queue_name=QUEUE)
def third(run: int) -> None:
    step(2, run)


def start(runs: range) -> None:
    for run in runs:
        first.send(run)

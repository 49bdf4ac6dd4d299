"""Opens the parent's services and joins them to one another."""

import time
from contextlib import ExitStack

from ipc import requests
from ipc.channels import SERVICE_SOCKET, ChannelError, flush_and_close_all
from mop.crew.crew import Crew
from mop.crew.cycles import Cycles
from mop.crew.monitor import Monitor
from mop.crew.timetable import Arbiter
from mop.services.actions import Actions
from mop.services.bus import Bus, MemoryBus
from mop.services.events import Events
from mop.services.inspection import Inspection
from mop.services.server import Caller, ServiceServer
from mop.services.spaces import Spaces
from mop.services.steering import Steering
from mop.services.waits import Waits
from mop.state.database import Database
from mop.state.folder import StateError, StateFolder

_PATIENCE_WITH_THE_DISK = 10.0


def open_services(crew: Crew, folder: StateFolder, closing: ExitStack) -> None:
    database = Database(crew.loop, folder.path)
    closing.callback(database.close, _PATIENCE_WITH_THE_DISK)
    server = _open_server(crew, folder, closing)
    events = Events(crew)
    inspection = Inspection(server, crew, database.instance)
    bus, arbiter = _open_bus(crew, database.instance, inspection, events)
    closing.callback(bus.close)
    server.handle(requests.Publish, bus.publish)
    server.handle(requests.GetInstances, bus.instances)
    spaces = Spaces(server, database, bus.serve, crew.journal.secrets)
    cycles = Cycles(crew, database, arbiter)
    closing.callback(cycles.close)
    steering = Steering(server, crew, events, database.instance)
    closing.callback(steering.close)

    def count_events(request: requests.CountEvents, caller: Caller) -> None:
        for driver in crew.drivers(request.worker)[request.replica :][:1]:
            driver.history.count_events(time.time(), *request[2:])

    server.handle(requests.CountEvents, count_events)
    crew.sources += [Actions(server, crew, Waits(crew)), cycles, events]
    inspection.details += [bus.details]
    inspection.replica_details += [cycles.details, events.details, spaces.details]
    Monitor(crew).each_round += [cycles.review, crew.journal.report_drops, events.report_drops, bus.announce]


def _open_server(crew: Crew, folder: StateFolder, closing: ExitStack) -> ServiceServer:
    try:
        server = ServiceServer(crew.loop, f"{folder.short_path}/{SERVICE_SOCKET}")
    except ChannelError as error:
        raise StateError(f"cannot make a Unix socket in {folder.path}: {error.strerror}") from None
    closing.callback(folder.remove_sockets)
    closing.callback(flush_and_close_all)
    closing.callback(server.close)
    return server


def _open_bus(
    crew: Crew, instance: str, inspection: Inspection, events: Events
) -> tuple[Bus, Arbiter | None]:
    if crew.config.bus_url is None:
        return MemoryBus(instance, inspection.status, events.deliver), None
    from mop.services.redis_bus import RedisBus

    bus = RedisBus(crew, crew.config.bus_url, instance, inspection.status, events.deliver)
    return bus, bus

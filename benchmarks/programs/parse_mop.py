"""The parsing job as a route of MOP."""

import parsing
from route_mop import routes

import mop


@mop.step
def count(file: str) -> parsing.Counts:
    return parsing.count(file)


@mop.step
def join(parts: list[parsing.Counts]) -> parsing.Counts:
    return parsing.join(parts)


def job(files: list[str]) -> parsing.Counts:
    return routes().start("route", files).wait()

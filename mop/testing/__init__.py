"""Test helpers: `harness` runs one in the test's own process, `running` a whole application."""

from mop.testing.application import running
from mop.testing.worker import Harness, harness

__all__ = ["Harness", "harness", "running"]

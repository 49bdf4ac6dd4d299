"""Decisions. Nothing here does I/O or reads a clock: time comes in as an argument, and effects go out."""

"""Joins the core's decisions to real processes: one driver for each replica, and the work that feeds it."""

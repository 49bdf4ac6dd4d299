"""Durable routes: a pure model of how a run advances, and two engines that store it."""

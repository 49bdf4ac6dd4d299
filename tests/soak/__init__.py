"""A mixed application under random faults, and the proof that it lost nothing. See `make soak`."""

"""Real processes: launching, talking, signalling, reaping and reading their output."""

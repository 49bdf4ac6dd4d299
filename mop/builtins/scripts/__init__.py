"""The built-in worker `scripts`, and the confined processes in which scripts run."""

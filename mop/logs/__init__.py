"""The one stream of log lines: the parent's events and all that workers write."""

"""All that runs in MOP's child processes, and the client that reaches the parent."""

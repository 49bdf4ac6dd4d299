"""What the parent serves to workers, to the command line and to other clients."""

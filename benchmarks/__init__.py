"""Runs MOP and its peers in turns on the same work. `make bench` installs them and runs this."""

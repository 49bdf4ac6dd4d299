"""Each module here is a suite: a one-line docstring, and `run(rounds)`, which returns its Comparisons."""

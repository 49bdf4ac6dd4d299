import os
import sys

# `python -m` searches the working directory first, where a user's click.py or ipc.py would replace ours.
if not sys.flags.safe_path and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from mop.cli import main

main()

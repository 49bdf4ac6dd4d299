import json  # noqa: F401
import logging  # noqa: F401

import numpy  # noqa: F401
import waiting

if __name__ == "__main__":
    waiting.run_alone()
else:
    Worker = waiting.mop_worker()

import time

TIME_TO_RECOVER = 120  # a replica's backoff reaches 30 s, and the broker may be starting


def within(seconds, condition):
    """Wait for a true value. Unlike `support.until`, return the false one when the time is up."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return value

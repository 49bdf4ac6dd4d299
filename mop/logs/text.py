"""Makes workers' text safe to show on a terminal."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def printable(text: str) -> str:
    """Control characters are spelt out, so that no worker's text can steer a terminal or forge a line."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)

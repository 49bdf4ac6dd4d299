"""Workers' text and code, as they are shown to people."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ipc.status import CodeLine

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def printable(text: str) -> str:
    """Control characters are spelt out, so that no worker's text can steer a terminal or forge a line."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def first_line(text: str | None) -> str | None:
    return text and text.partition("\n")[0][:200]


def encodable(text: str) -> str:
    """What UTF-8 cannot hold, such as the stray bytes of a file's name, is spelt out."""
    return text.encode(errors="backslashreplace").decode()


def place_in_code(line: "CodeLine") -> str:
    code = line["code"] and f": {line['code']}"
    return f"{line['file']}:{line['line']}, in {line['function']}{code}"

"""Finds the line of the user's own code in a traceback, or in a worker's stacks."""

import os
import re

import ipc
from ipc.status import CodeLine
from mop.config.workers import WorkerConfig

_FRAME = re.compile(
    r'(?m)^([ |]* )File "(.+)", line (\d{1,9})(?:, in (.+))?$'  # a syntax error names no function
    r"(?:\n\1  +(\S.*))?"
)
_STACK_TITLE = re.compile(r"(?m)^(?=(?:Main thread|Thread|Task|Greenlet)[^\n]* \(most recent call last\):$)")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_ROOT = os.path.dirname(os.path.dirname(ipc.__file__))
_NOT_THE_USERS = (
    "<",
    os.path.dirname(os.__file__) + "/",
    *(f"{_ROOT}/{package}/" for package in ("mop", "ipc", "worker_runtime")),
)
_LONGEST = 300


def find_line(text: str | None, worker: WorkerConfig | None) -> CodeLine | None:
    """The innermost such frame: of the last exception in a chain, or of the first thread that has one.

    `worker` says which installed package is the user's. The line is as masked as `text` is.
    """
    for part in _STACK_TITLE.split(text or ""):
        for _, file, line, function, code in reversed(_FRAME.findall(part)):
            if is_own(file, worker):
                return {
                    "file": file[-_LONGEST:],
                    "line": int(line),
                    "function": function[:_LONGEST] or "<module>",
                    "code": code[:_LONGEST],
                }
    return None


def is_own(file: str, worker: WorkerConfig | None) -> bool:
    if installed := _INSTALLED.match(file):
        package = worker.module.partition(".")[0] if worker else ""
        top = file[installed.end() :].partition("/")[0]
        return package != "mop" and top in (package, f"{package}.py")
    return not file.startswith(_NOT_THE_USERS)

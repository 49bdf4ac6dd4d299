"""Exceptions from user code as text, without the runtime's own frames."""

import os
import traceback

from worker_runtime.errors import Refused

_RUNTIME = os.path.dirname(__file__)
_IMPORTER = ("<frozen importlib", os.path.join(os.path.dirname(os.__file__), "importlib"))
_EVENT_LOOP = os.path.join(os.path.dirname(os.__file__), "asyncio")
_MAX_CHARACTERS = 32 * 1024


def summarize(error: BaseException) -> str:
    try:
        text = str(error)[:2000]
    except Exception:
        text = ""
    if isinstance(error, Refused):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def format_traceback(error: BaseException) -> str:
    if isinstance(error, Refused):
        return ""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((_RUNTIME, _EVENT_LOOP, *_IMPORTER)):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if len(text) > _MAX_CHARACTERS:
        return f"{text[: _MAX_CHARACTERS // 2]}\n[...]\n{text[-_MAX_CHARACTERS // 2 :]}"
    return text


def explain(error: BaseException) -> str:
    return format_traceback(error) or summarize(error)

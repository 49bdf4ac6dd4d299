"""Runs inside a script's process: loads one script, then answers calls. Nothing here is a defence."""

import ast
import importlib
import importlib.util
import inspect
import io
import linecache
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from ipc import codec, extensions
from ipc.stream import frame
from ipc.wire import RenewedPacker, unpack_plain
from mop.builtins.scripts import zones

_ALLOWED = """
    __future__ abc base64 bisect calendar cmath collections collections.abc copy dataclasses datetime decimal
    enum fractions functools hashlib heapq itertools json math numbers operator random re statistics string
    textwrap typing unicodedata uuid
"""
ALLOWED_MODULES = tuple(_ALLOWED.split())
_ENCODINGS = (
    "ascii cp1252 cp850 idna iso8859_15 latin_1 unicode_escape utf_8_sig utf_16 utf_16_be utf_16_le utf_32"
)
# Those above import these only when they need them, by which time no file can be read.
_IMPORTED_LATE = (
    *("_strptime", "encodings.punycode", "locale", "warnings", "weakref"),
    *(f"encodings.{name}" for name in _ENCODINGS.split()),
)
KINDS = ("calculate", "execute", "validate")
DONE, FAILED, OUT_OF_MEMORY = range(3)
"""A reply is (one of these, the result or the error, a traceback, what it printed)."""
MOST_PRINTED = 4096


class _Mistake(Exception):
    def __init__(self, message: str, line: int | None = None) -> None:
        self.message, self.line = message, line


class _Printed(io.StringIO):
    def write(self, text: str) -> int:
        super().write(text[: max(0, MOST_PRINTED - self.tell())])
        return len(text)


def import_modules() -> None:
    for name in (*ALLOWED_MODULES, *_IMPORTED_LATE, *["_pylong"] * (sys.version_info >= (3, 12))):
        importlib.import_module(name)


def serve(channel: int) -> None:
    extensions.find_zone = zones.known.__getitem__
    with open(channel, "r+b", buffering=0) as stream:
        reader = io.BufferedReader(stream)
        script, pack = _Script(), RenewedPacker(2 * MOST_PRINTED).pack
        step: Callable[[bytes], bytes] = script.load
        while header := reader.read(4):
            sys.stdout = sys.stderr = printed = _Printed()
            try:
                reply = DONE, step(reader.read(int.from_bytes(header))), ""
            except MemoryError:
                reply = OUT_OF_MEMORY, b"", ""
            except BaseException as error:
                reply = FAILED, *script.explain(error)
            unsent = memoryview(frame(pack((*reply, printed.getvalue()))))
            while unsent:
                unsent = unsent[stream.write(unsent) :]
            step = script.call


class _Script:
    def load(self, request: bytes) -> bytes:
        self._file, source = unpack_plain(request)
        tree = ast.parse(source, self._file)  # from bytes, so that a BOM or a declared encoding counts
        _check_imports(tree)
        self._lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[self._file] = (0, None, self._lines, self._file)
        module = sys.modules["script"] = types.ModuleType("script")
        exec(compile(tree, self._file, "exec", dont_inherit=True), vars(module))
        kinds = [kind for kind in KINDS if callable(getattr(module, kind, None))]
        if len(kinds) != 1:
            raise _Mistake(
                "it must define exactly one of calculate(context), execute(context) and validate(value)"
            )
        self._kind, self._function = kinds[0], getattr(module, kinds[0])
        line = getattr(getattr(inspect.unwrap(self._function), "__code__", None), "co_firstlineno", None)
        if inspect.iscoroutinefunction(self._function):
            raise _Mistake(f"{self._kind} cannot be async", line)
        try:
            inspect.signature(self._function).bind(None)
        except TypeError:
            raise _Mistake(f"{self._kind} must take one argument", line) from None
        return codec.encode(self._kind)

    def call(self, request: bytes) -> bytes:
        if not request.startswith(codec.FORMAT):
            zone_files, request = unpack_plain(request)
            zones.learn(zone_files)
        result = self._function(codec.decode(request))
        if self._kind == "validate" and type(result) is not list:
            raise _Mistake(f"validate must return a list of problems, not {type(result).__name__}")
        try:
            return codec.encode(result)
        except codec.CodecError as error:
            raise _Mistake(f"its result cannot be returned: {error}") from None

    def explain(self, error: BaseException) -> tuple[bytes, str]:
        frames = [one for one in traceback.extract_tb(error.__traceback__) if one.filename == self._file]
        line: Any = frames[-1].lineno if frames else None
        if isinstance(error, _Mistake):
            line, message = error.line, error.message
        elif isinstance(error, SyntaxError) and not frames:
            line, message = error.lineno, f"SyntaxError: {error.msg}"
        else:
            message = f"{type(error).__name__}: {error}"[:2000]
        summary = f"{self._file}{f', line {line}' if line else ''}: {message}"
        stack = ["Traceback (most recent call last):\n", *traceback.format_list(frames[-20:]), message]
        return codec.encode(summary), "".join(stack) if frames else ""


def _check_imports(tree: ast.AST) -> None:
    """Only to say so early and clearly."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (
                [alias.name for alias in node.names]
                if isinstance(node, ast.Import)
                else ["." * node.level + (node.module or "")]
            )
            for name in names:
                if name not in ALLOWED_MODULES:
                    allowed = ", ".join(ALLOWED_MODULES[1:])
                    raise _Mistake(f"a script cannot import {name}; it may import: {allowed}", node.lineno)

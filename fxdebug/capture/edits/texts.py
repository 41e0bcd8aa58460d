"""The versions of a source file that can be had, and which of them shows a line of running code."""

import ast
import functools
import linecache
import logging
import os
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import executing

from fxdebug.capture.edits.matching import is_compiled_from
from fxdebug.safety.interrupts import suppress
from fxdebug.safety.warning_places import ignoring_warnings

Lines = tuple[str, ...]

_COARSE_CLOCK = 2  # seconds by which a file system's times may be behind


@dataclass(frozen=True)
class Text:
    """A file's lines, under the numbers that the running code has for them."""

    filename: str
    lines: Lines
    shift: int = 0  # how far down the code has moved since
    is_current: bool = True  # else the file holds another text by now

    def line(self, number: int) -> str:
        index = number + self.shift - 1
        return self.lines[index] if 0 <= index < len(self.lines) else ""

    def statement(self, line: int) -> ast.stmt | None:
        found: Any = _parsed(self.filename, self.lines, self.shift).statements_at_line(line + self.shift)
        return max(found, key=lambda node: (node.lineno, node.col_offset), default=None)

    def expression(self, code: CodeType, offset: int, line: int) -> ast.AST | None:
        moved = _moved_up(code, -self.shift) if self.shift else code
        frame: Any = _StoppedFrame(moved, offset, line + self.shift, _parsed(self.filename, self.lines, 0))
        return _Parsed.executing(frame).node


@dataclass
class _StoppedFrame:
    """What `executing` reads of a frame. The tape keeps no real ones."""

    f_code: CodeType
    f_lasti: int
    f_lineno: int
    source: executing.Source


class _Parsed(executing.Source):
    """A source that is handed its text, where the stock one reads the file again."""

    @classmethod
    def for_frame(cls, frame: Any, use_cache: bool = True) -> executing.Source:
        return frame.source


def text_of(code: CodeType, line: int) -> Text | None:
    """A text that shows this line as it ran. None if the file has lost it."""
    filename = code.co_filename
    current = _read(filename)
    if current is not None and (shift := _shift_in(filename, current, code, line)) is not None:
        return Text(filename, current, shift)
    remembered = tuple(linecache.getlines(filename))
    has_no_file = linecache.cache.get(filename, (0, 0))[1:2] == (None,)  # as a notebook's cell, which never changes
    if has_no_file or not _is_python(filename, current):
        return Text(filename, remembered)
    if (shift := _shift_in(filename, remembered, code, line)) is None:
        return None
    found_at: Any = linecache.cache[filename][-1]  # Python looks along its path for a relative name
    return Text(filename, remembered, shift, is_current=_read(found_at) == remembered)


def is_untouched(filename: str) -> bool:
    """Whether the file is older than this program. Code that it doesn't show has then only borrowed its name."""
    now = logging.makeLogRecord({})  # it knows when `logging` was imported, which torch does at the latest
    with suppress(OSError, ValueError):
        status = os.stat(filename)
        return max(status.st_mtime, status.st_ctime) < now.created - now.relativeCreated / 1000 - _COARSE_CLOCK
    return False


def _is_python(filename: str, lines: Lines | None) -> bool:
    return filename.endswith(".py") or bool(lines and _functions(filename, lines))


def _read(filename: str) -> Lines | None:
    with suppress(OSError, ValueError, SyntaxError):
        status = os.stat(filename)
        return _read_version(filename, status.st_mtime_ns, status.st_ctime_ns, status.st_size)
    return None


@functools.lru_cache(maxsize=64)
def _read_version(filename: str, *version: int) -> Lines:
    with tokenize.open(filename) as file:
        return tuple(file)


@functools.lru_cache(maxsize=64)
def _parsed(filename: str, lines: Lines, shift: int) -> _Parsed:
    """The parsed text. Its nodes get the running code's line numbers, and are still looked up by the text's."""
    with ignoring_warnings():
        source = _Parsed(filename, lines)
    if shift and source.tree is not None:
        ast.increment_lineno(source.tree, -shift)
    return source


@functools.lru_cache(maxsize=64)
def _functions(filename: str, lines: Lines) -> dict[str, list[CodeType]]:
    """All the code in a text, by its qualified name. Nothing if that isn't Python."""
    found: dict[str, list[CodeType]] = {}
    with suppress(SyntaxError, ValueError), ignoring_warnings():
        for code in _all_code(compile("".join(lines), filename, "exec", dont_inherit=True)):
            found.setdefault(code.co_qualname, []).append(code)
    return found


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


@functools.lru_cache(maxsize=4096)
def _shift_in(filename: str, lines: Lines, code: CodeType, line: int) -> int | None:
    """How far down the line's statement has moved in this text, if it is still there."""
    namesakes = _functions(filename, lines).get(code.co_qualname, [])
    if any(fresh == code and fresh.co_linetable == code.co_linetable for fresh in namesakes):
        return 0
    moved = [(fresh.co_firstlineno - code.co_firstlineno, fresh) for fresh in namesakes]
    unmoved = [(0, fresh) for shift, fresh in moved if shift]  # a decorator may have been added or taken away
    for shift, fresh in sorted(moved, key=lambda pair: abs(pair[0])) + unmoved:
        statement = Text(filename, lines, shift).statement(line)
        if statement is not None and is_compiled_from(code, _moved_up(fresh, shift), statement):
            return shift
    return None


def _moved_up(code: CodeType, shift: int) -> CodeType:
    constants = tuple(_moved_up(item, shift) if isinstance(item, CodeType) else item for item in code.co_consts)
    return code.replace(co_firstlineno=max(code.co_firstlineno - shift, 0), co_consts=constants)

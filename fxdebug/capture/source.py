"""From code objects and offsets to what a report shows: files, lines, carets and variable names."""

import ast
import builtins
import itertools
import linecache
import os
import re
from dataclasses import dataclass, field
from pathlib import PurePath
from types import CodeType
from typing import Any

import executing

from fxdebug.capture import stacks
from fxdebug.capture.tape import RawStack
from fxdebug.interrupts import let_through
from fxdebug.schema.data import Frame

_MAX_LINE = 400
_TRACE_LINE = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)\n(?!\s*File ")(.*)', re.MULTILINE)


@dataclass
class _StoppedFrame:
    """What `executing` reads of a frame. The tape keeps no real ones."""

    f_code: CodeType
    f_lasti: int
    f_lineno: int
    f_globals: dict[str, Any] = field(default_factory=dict)


class Sources:
    """Resolves stacks for one report, each place once."""

    def __init__(self) -> None:
        self._frames: dict[tuple[int, int], Frame] = {}
        self._names: dict[tuple[int, int], tuple[str, ...]] = {}
        self._files: dict[str, str] = {}

    def frames(self, stack: RawStack) -> tuple[Frame, ...]:
        """The user's frames, the outermost first."""
        return tuple(self._frame(code, at) for code, at in reversed(stack) if stacks.is_users(code.co_filename))

    def definition(self, code: CodeType) -> Frame:
        """The `def` line of a function, past its decorators."""
        lines = range(code.co_firstlineno, code.co_firstlineno + 30)
        texts = ((line, linecache.getline(code.co_filename, line).strip()) for line in lines)
        first = code.co_firstlineno, linecache.getline(code.co_filename, code.co_firstlineno).strip()
        line, text = next((pair for pair in texts if pair[1].startswith(f"def {code.co_name}")), first)
        return Frame(self._file(code.co_filename), line, code.co_name, text[:_MAX_LINE])

    def assigned_names(self, code: CodeType, offset: int) -> tuple[str, ...]:
        """The variables that get this instruction's result: one name, or `("", *names)` for an unpacking."""
        key = (id(code), offset)
        if key not in self._names:
            self._names[key] = _assigned_names(expression(code, offset))
        return self._names[key]

    def _file(self, filename: str) -> str:
        if filename not in self._files:
            self._files[filename] = shareable_path(filename)
        return self._files[filename]

    def _frame(self, code: CodeType, offset: int) -> Frame:
        key = (id(code), offset)
        if key not in self._frames:
            line, end_line, start, end = position(code, offset)
            raw = linecache.getline(code.co_filename, line).rstrip()
            text = raw.lstrip()
            span: tuple[int, ...] = ()
            if start is not None and end is not None and text:
                indent, encoded = len(raw) - len(text), raw.encode(errors="replace")
                ends = (start, end if end_line == line else len(encoded))  # these count bytes
                span = tuple(min(len(encoded[:e].decode(errors="replace")) - indent, _MAX_LINE) for e in ends)
            span = span if span and 0 <= span[0] < span[1] else ()
            self._frames[key] = Frame(self._file(code.co_filename), line, code.co_name, text[:_MAX_LINE], span)
        return self._frames[key]


def position(code: CodeType, offset: int) -> tuple[int, int | None, int | None, int | None]:
    """An instruction's first and last line, and its first and last column."""
    line, *rest = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), (None,) * 4)
    return (line or code.co_firstlineno, *rest)  # type: ignore[return-value]


def expression(code: CodeType, offset: int) -> ast.AST | None:
    """The expression that an instruction runs, where the source shows it for certain."""
    frame: Any = _StoppedFrame(code, offset, position(code, offset)[0])
    return executing.Source.executing(frame).node


def statement(code: CodeType, offset: int) -> ast.stmt | None:
    found: Any = executing.Source.for_filename(code.co_filename).statements_at_line(position(code, offset)[0])
    return max(found, key=lambda node: (node.lineno, node.col_offset), default=None)


def shareable_path(filename: str) -> str:
    """A path relative to site-packages or the working folder, where it lies inside one."""
    parts = PurePath(filename).parts
    for index in reversed(range(len(parts))):
        if parts[index] in ("site-packages", "dist-packages"):
            return "/".join(parts[index + 1 :])
    try:
        return PurePath(filename).relative_to(os.getcwd()).as_posix()
    except (ValueError, OSError) as error:
        let_through(error)
        return filename


def parse_stack_trace(text: str) -> tuple[Frame, ...]:
    """The user's frames in the `stack_trace` of an fx node."""
    return tuple(
        Frame(shareable_path(file), int(line), function.strip(), code.strip()[:_MAX_LINE])
        for file, line, function, code in _TRACE_LINE.findall(text + "\n")
        if stacks.is_users(file)
    )


def _assigned_names(node: ast.AST | None) -> tuple[str, ...]:
    parent = getattr(node, "parent", None)
    if isinstance(node, ast.AugAssign):
        return (node.target.id,) if isinstance(node.target, ast.Name) else ()
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and hasattr(builtins, node.func.id):
        return ()  # sum(tensors) runs many ops under one instruction
    target = None
    if isinstance(parent, ast.Assign) and parent.value is node:
        target = parent.targets[0]
    elif isinstance(parent, ast.AnnAssign | ast.NamedExpr) and parent.value is node:
        target = parent.target
    elif isinstance(parent, ast.Tuple) and isinstance(assign := getattr(parent, "parent", None), ast.Assign):
        targets = getattr(assign.targets[0], "elts", ())
        if assign.value is parent and len(targets) == len(parent.elts) and not _has_star([*targets, *parent.elts]):
            target = targets[[item is node for item in parent.elts].index(True)]
    if isinstance(target, ast.Tuple | ast.List):
        return () if _has_star(target.elts) else ("", *map(_name, target.elts))
    return (_name(target),) if _name(target) else ()


def _has_star(nodes: list[Any]) -> bool:
    return any(isinstance(node, ast.Starred) for node in nodes)


def _name(target: ast.AST | None) -> str:
    return target.id if isinstance(target, ast.Name) and target.id != "_" else ""

"""From code objects and offsets to what a report shows: files, lines, carets and variable names."""

import ast
import builtins
import itertools
import os
import re
from types import CodeType
from typing import Any

from fxdebug.capture import stacks
from fxdebug.capture.edits.texts import is_untouched, text_of
from fxdebug.capture.tape import RawStack
from fxdebug.files import shareable_path
from fxdebug.schema.data import Frame

MAX_LINE = 400
_TRACE_LINE = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)\n(?!\s*File ")(.*)', re.MULTILINE)


class Sources:
    """Resolves stacks for one report, each place once."""

    def __init__(self) -> None:
        self._frames: dict[tuple[int, int], Frame] = {}
        self._names: dict[tuple[int, int], tuple[str, ...]] = {}
        self._files: dict[str, str] = {}
        self._edited: dict[str, bool] = {}  # each file that has changed, and whether a line of it can't be quoted

    def frames(self, stack: RawStack) -> tuple[Frame, ...]:
        """The user's frames, the outermost first."""
        return tuple(self._frame(code, at) for code, at in reversed(stack) if stacks.is_users(code.co_filename))

    def definition(self, code: CodeType) -> Frame:
        """The `def` line of a function, past its decorators."""
        file, first = self._file(code.co_filename), code.co_firstlineno
        body = sorted({line for _, _, line in code.co_lines() if line and line > first}) or [first]
        text = next(filter(None, (text_of(code, line) for line in body)), None)
        if text is None:
            return Frame(file, first, code.co_name, "")
        start = re.compile(rf"\s*(async )?def {re.escape(code.co_name)}\b")
        line = next((line for line in range(first, first + 30) if start.match(text.line(line))), first)
        is_as_it_ran = code.co_name.startswith("<") or _has_parameters(text.statement(line), code)
        return Frame(file, line, code.co_name, text.line(line).strip()[:MAX_LINE] if is_as_it_ran else "")

    def notes(self) -> list[str]:
        """What to say of the files, among those quoted so far, that no longer hold the code that ran."""
        notes = []
        for filename, has_lost_lines in self._edited.items():
            what = "has changed since it was loaded" if os.path.exists(filename) else "is no longer there"
            left_out = ", and lines that can't be shown as they ran are left out" if has_lost_lines else ""
            notes.append(f"{self._file(filename)} {what}. Line numbers are those of the code that ran{left_out}.")
        return notes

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

    def _line(self, code: CodeType, line: int) -> str:
        text = text_of(code, line)
        if (text is None or text.shift or not text.is_current) and not is_untouched(code.co_filename):
            self._edited[code.co_filename] = text is None or self._edited.get(code.co_filename, False)
        return "" if text is None else text.line(line).rstrip()

    def _frame(self, code: CodeType, offset: int) -> Frame:
        key = (id(code), offset)
        if key not in self._frames:
            line, end_line, start, end = position(code, offset)
            raw = self._line(code, line)
            span = span_in(raw, start, end, is_on_one_line=end_line == line)
            last = end_line if end_line and end_line > line else 0
            file, text = self._file(code.co_filename), raw.lstrip()[:MAX_LINE]
            self._frames[key] = Frame(file, line, code.co_name, text, span, last)
        return self._frames[key]


def span_in(raw: str, start: int | None, end: int | None, *, is_on_one_line: bool = True) -> tuple[int, ...]:
    """Where the carets go in a line without its indent, if anywhere. `start` and `end` count bytes."""
    if start is None or end is None or not raw:
        return ()
    indent, encoded = len(raw) - len(raw.lstrip()), raw.encode(errors="replace")

    def column(offset: int) -> int:
        return min(len(encoded[:offset].decode(errors="replace")) - indent, MAX_LINE)

    first, last = column(start), column(end if is_on_one_line else len(encoded))
    return (first, last) if 0 <= first < last else ()


def position(code: CodeType, offset: int) -> tuple[int, int | None, int | None, int | None]:
    """An instruction's first and last line, and its first and last column."""
    positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
    line, end_line, start, end = next(positions, (None, None, None, None))
    return line or code.co_firstlineno, end_line, start, end


def expression(code: CodeType, offset: int) -> ast.AST | None:
    """The expression that an instruction runs, where the source shows it for certain."""
    line = position(code, offset)[0]
    text = text_of(code, line)
    return None if text is None else text.expression(code, offset, line)


def statement(code: CodeType, offset: int) -> ast.stmt | None:
    """The statement that an instruction is a part of."""
    line = position(code, offset)[0]
    text = text_of(code, line)
    return None if text is None else text.statement(line)


def parse_stack_trace(text: str) -> tuple[Frame, ...]:
    """The user's frames in the `stack_trace` of an fx node."""
    return tuple(
        Frame(shareable_path(file), int(line), function.strip(), code.strip()[:MAX_LINE])
        for file, line, function, code in _TRACE_LINE.findall(text + "\n")
        if stacks.is_users(file)
    )


def _has_parameters(definition: ast.stmt | None, code: CodeType) -> bool:
    """Whether it defines a function with the parameters that the code has."""
    while definition is not None and getattr(definition, "name", "") != code.co_name:  # the body may share its line
        definition = getattr(definition, "parent", None)
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    names = [item.arg for item in (*definition.args.posonlyargs, *definition.args.args, *definition.args.kwonlyargs)]
    running = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return len(names) == len(running) and all(map(str.endswith, running, names))  # a private name is mangled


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
            target = targets[parent.elts.index(node)]  # type: ignore[arg-type]
    if isinstance(target, ast.Tuple | ast.List):
        return () if _has_star(target.elts) else ("", *map(_name, target.elts))
    return (_name(target),) if _name(target) else ()


def _has_star(nodes: list[Any]) -> bool:
    return any(isinstance(node, ast.Starred) for node in nodes)


def _name(target: ast.AST | None) -> str:
    return target.id if isinstance(target, ast.Name) and target.id != "_" else ""

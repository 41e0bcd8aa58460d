"""Whether a statement's text is what some running code was compiled from.

The bytecode needn't be the same, since pytest, jaxtyping and their like rewrite code on import. But they only add
to it, and give what they add the place of something that is there. An edit loses a name, or a place.
"""

import ast
import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_NAMING = frozenset({*dis.hasname, *dis.haslocal, *dis.hasfree})
_OPERATORS = ("BINARY_OP", "COMPARE_OP")
_SHAPING = ("UNARY_", "BINARY_", "BUILD_", "IS_OP", "CONTAINS_OP")

Place = tuple[int | None, ...]  # the first and last line, and the first and last column


class _Word(NamedTuple):
    """What one instruction shows of the text."""

    place: Place
    kind: str  # empty if it shows nothing but its place
    text: Any


def is_compiled_from(running: CodeType, fresh: CodeType, statement: ast.stmt) -> bool:
    """Whether the statement is as it ran. `fresh` is the function compiled from the text, on the same line numbers."""
    nodes: list[Any] = [statement, *_header(statement)]
    last = max((node.end_lineno for node in nodes[1:]), default=statement.lineno)
    lines = range(min(node.lineno for node in nodes), last + 1)
    ran, written = ({word for word in _words(code) if word.place[0] in lines} for code in (running, fresh))
    places = {word.place for word in written} | set(map(_place, nodes))
    # Python moves the start of a method's call to the line on which it ends, and may then drop its columns.
    ends = {place[1::2] for place in places if place[0] != place[1]}
    lost = [word for word in ran if word.place not in places and word.place[1::2] not in ends]
    if not ran or any(word.place[-1] is not None for word in lost):
        return False
    written = {word for word in written if word.kind}
    if not isinstance(statement, ast.Assert):
        return written <= ran
    # pytest takes an assert apart, which moves its words and keeps its constants from being folded.
    literals = {_place(node) for node in nodes if isinstance(node, ast.Constant)}
    plain = (w for w in written if w.kind in ("name", "operator") or (w.kind == "constant" and w.place in literals))
    return {word[1:] for word in plain} <= {word[1:] for word in ran}


def _header(holder: ast.AST) -> Iterator[Any]:
    """All that has a place in a statement, short of the block that it governs."""
    for child in ast.iter_child_nodes(holder):
        if not isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            if hasattr(child, "lineno"):
                yield child
            yield from _header(child)


def _place(node: Any) -> Place:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _words(code: CodeType) -> Iterator[_Word]:
    for instruction in dis.get_instructions(code):
        place = tuple(instruction.positions or dis.Positions())
        name, item = instruction.opname, instruction.argval
        if instruction.opcode in dis.hasconst:
            item = code.co_consts[instruction.arg or 0]
        if isinstance(item, CodeType):
            if item.co_name.startswith("<"):  # a lambda is a part of its line
                yield from _words(item)
        elif name == "LOAD_SMALL_INT" or (instruction.opcode in dis.hasconst and item is not None):
            yield _Word(place, "constant", item)
        elif instruction.opcode in _NAMING:
            names = item if isinstance(item, tuple) else (item,)
            yield from (_Word(place, "name", each) for each in names)
        elif name in _OPERATORS:
            yield _Word(place, "operator", (name, item))
        else:
            yield _Word(place, "shape" if name.startswith(_SHAPING) else "", name)

"""The values that a traced model takes out to Python, and how much of each a later call must repeat."""

import ast
import copy
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from fxdebug.blame.exception import look_up
from fxdebug.capture import source, stacks
from fxdebug.capture.tape import Op, RawStack
from fxdebug.schema import ops

_SHOWING = frozenset({"print", "debug", "info", "warning", "warn", "log", "write"})
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip


@dataclass
class PythonRead:
    """What the model learnt from a value that it took out to Python."""

    outcome: Any
    # If all it did was compare the value with a number: the operator, the number, and whether that came first.
    comparison: tuple[Callable[[Any, Any], Any], float, bool] | None = None


class PythonReads:
    def __init__(self) -> None:
        self.of: dict[Op, PythonRead] = {}
        self._passed_on: tuple[Op, ast.AST] | None = None  # a float just read, and the expression that takes it

    def note(self, op: Op, result: Any) -> None:
        """Keep what the op read, unless the model only prints or logs it."""
        place = _user_place(op.stack)
        node = source.expression(*place) if place else None
        if op.spec.name == "format" and node is None and place:  # an f-string's parts have no place of their own
            node = getattr(source.statement(*place), "value", None)
        parent = _parent(node) if _is_the_read_itself(node) else None
        if _is_only_shown(node if op.spec.name == "format" else parent):
            return
        read = self.of[op] = PythonRead(result if type(result) is float else copy.deepcopy(result))
        if place and isinstance(parent, ast.Compare) and len(parent.ops) == 1 and type(parent.ops[0]) in _COMPARISONS:
            is_second = parent.left is not node
            number = _number(parent.left if is_second else parent.comparators[0], place[0])
            if number is not None:
                compare = _COMPARISONS[type(parent.ops[0])]
                read.comparison = (compare, number, is_second)
                read.outcome = compare(number, result) if is_second else compare(result, number)
        elif isinstance(parent, ast.BinOp | ast.Call | ast.keyword) and type(result) is float:
            self._passed_on = (op, _parent(parent) if isinstance(parent, ast.keyword) else parent)

    def connect_float(self, op: Op) -> None:
        """Make a float that was just read an operand of this op. In `x / y.item()` it then needs no guard."""
        if self._passed_on is None:
            return
        read, expression = self._passed_on
        self._passed_on = None
        place = _user_place(op.stack)
        if place is None or source.expression(*place) is not expression:
            return
        number = self.of[read].outcome
        if any(item is number for item in (*op.args, *(op.kwargs or {}).values())):
            op.args = [read if item is number else item for item in op.args]
            op.kwargs = {key: read if item is number else item for key, item in (op.kwargs or {}).items()}
            del self.of[read]
            if op.spec.name in ops.SIZED_BY_VALUES or op.spec.name == "interpolate":
                self.of[read] = PythonRead(number)


def _user_place(stack: RawStack) -> tuple[CodeType, int] | None:
    """The user's instruction, if it made the call itself."""
    inner = stacks.from_the_caller(stack)
    return inner[0] if inner and stacks.is_users(inner[0][0].co_filename) else None


def _parent(node: ast.AST | None) -> Any:
    return getattr(node, "parent", None)


def _is_the_read_itself(node: ast.AST | None) -> bool:
    callee = getattr(node, "func", None)
    return getattr(callee, "attr", None) == "item" or getattr(callee, "id", None) in ("float", "int")


def _is_only_shown(node: Any) -> bool:
    """Whether the expression is, or is formatted into, a statement that prints or logs."""
    while isinstance(node, ast.FormattedValue | ast.JoinedStr):
        node = _parent(node)
    if not isinstance(node, ast.Call):
        return False
    name = node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", None)
    return name == "print" or (name in _SHOWING and isinstance(_parent(node), ast.Expr))


def _number(node: ast.expr, code: CodeType) -> float | None:
    """The number that a literal or a variable of the running code stands for."""
    frame = next((frame for frame in stacks.frames_above(sys._getframe()) if frame.f_code is code), None)
    try:
        found = ast.literal_eval(node)
    except ValueError:
        found = look_up(node, frame.f_globals | dict(frame.f_locals)) if frame else None
    return found if type(found) in (int, float) else None

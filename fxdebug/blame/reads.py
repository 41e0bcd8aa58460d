"""Which of the values that the code took out to Python led to an exception, going by its source."""

import ast
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, TracebackType

from torch import Tensor

from fxdebug.capture import source, stacks
from fxdebug.capture.tape import Op, Tape
from fxdebug.safety import tracebacks

_MAX_READS = 16
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.For)
_OF_NUMBERS = (ast.Name, ast.Load, ast.Constant, ast.Compare, ast.cmpop, ast.UnaryOp, ast.Not, ast.USub)
_Name = tuple[object, ...]  # a variable, and the text of a key in it if there is one
_Point = tuple[int, int]  # a line and a column


@dataclass
class Reads:
    ops: list[Op] = field(default_factory=list)  # the latest first
    is_a_check: bool = False  # the exception is that of an `assert`, or of a `raise` under an `if`
    truth: bool | None = None  # with which the check's condition fails, where that is plain
    is_of_zero = True  # that condition compares with nothing but 0, as in `assert n == 0`
    is_plainly_decided = False  # by the latest of the reads


def reads_behind(tape: Tape, error: BaseException) -> Reads:
    """The latest read at each place that feeds a statement of the traceback."""
    entries = [e for e in tracebacks.entries(error.__traceback__) if not tracebacks.is_own(e.tb_frame.f_code)]
    latest = {place: op for op in tape.ops if _reads_values(op) for place in op.stack}
    readers, found = {code for code, _ in latest}, set[Op]()
    for entry in entries:
        code = entry.tb_frame.f_code
        if code in readers and (entry is entries[-1] or stacks.is_users(code.co_filename)):
            parts = _feeding(entry)
            found.update(op for (other, at), op in latest.items() if other is code and _lies_in(code, at, parts))
    reads = Reads([op for op in reversed(tape.ops) if op in found][:_MAX_READS])
    if entries and (statement := _statement(entries[-1])) is not None and (guards := _conditions(statement)):
        reads.is_a_check, reads.truth = True, _failing_truth(statement, guards[0])
        test = _deciding(statement, guards[0], stacks.variables_of(entries[-1].tb_frame))
        pairs = [
            [node.left, *node.comparators] for part in test for node in ast.walk(part) if isinstance(node, ast.Compare)
        ]
        reads.is_of_zero = all(any(getattr(side, "value", None) == 0 for side in pair) for pair in pairs)
        code = entries[-1].tb_frame.f_code
        places = reads.ops[0].stack if reads.ops else []
        reads.is_plainly_decided = len(reads.ops) == 1 or any(c is code and _lies_in(c, at, test) for c, at in places)
    return reads


def _reads_values(op: Op) -> bool:
    return op.spec.role == "read" and op.spec.name not in ("format", "repr", "backward")


def _statement(entry: TracebackType) -> ast.stmt | None:
    return source.statement(entry.tb_frame.f_code, entry.tb_lasti)


def _around(node: ast.AST) -> Iterator[ast.AST]:
    """The statements that hold it, up to its function."""
    while (node := getattr(node, "parent", None)) is not None:  # type: ignore[assignment]
        yield node
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return


def _conditions(statement: ast.stmt) -> list[ast.Assert | ast.If]:
    """The check whose failure this statement is."""
    if isinstance(statement, ast.Assert):
        return [statement]
    parent = getattr(statement, "parent", None)
    return [parent] if isinstance(statement, ast.Raise) and isinstance(parent, ast.If) else []


def _failing_truth(statement: ast.stmt, check: ast.Assert | ast.If) -> bool | None:
    truth, test = isinstance(check, ast.If) and statement in check.body, check.test
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        truth, test = not truth, test.operand
    is_indirect = any(isinstance(node, ast.Not | ast.Is) for node in ast.walk(test)) or isinstance(test, ast.Compare)
    return None if is_indirect else truth


def _deciding(statement: ast.stmt, check: ast.Assert | ast.If, variables: dict[str, object]) -> list[ast.AST]:
    """The check's condition, without those sides of an `and` or `or` that plain numbers show to have had no say."""
    test, truth = check.test, isinstance(check, ast.If) and statement in check.body
    if not isinstance(test, ast.BoolOp) or isinstance(test.op, ast.Or) != truth:
        return [test]
    numbers = {name: item for name, item in variables.items() if type(item) in (bool, int, float)}
    sides: list[ast.AST] = []
    for side in test.values:
        if not all(
            isinstance(node, _OF_NUMBERS) and getattr(node, "id", "") in ("", *numbers) for node in ast.walk(side)
        ):
            sides.append(side)
        elif bool(eval(ast.unparse(side), {}, numbers)) == truth:
            return [*sides, side]
    return sides


def _feeding(entry: TracebackType) -> list[ast.AST]:
    """The expressions that the running statement depends on, through variables that hold no tensor."""
    statement = _statement(entry)
    if statement is None:
        return []
    earlier = _earlier(statement)
    variables = stacks.variables_of(entry.tb_frame)
    if checks := _conditions(statement):
        found = _deciding(statement, checks[0], variables)
    else:
        found = _exits(earlier) if isinstance(statement, ast.Raise) else header(statement)
    wanted = _plain_names(found, variables)
    for other in earlier:
        if isinstance(other, _SIMPLE) and (parts := _giving(other, wanted)):
            parts += [outer.test for outer in _around(other) if isinstance(outer, ast.If | ast.While)]
            found += parts
            wanted |= _plain_names(parts, variables)
    return found


def _giving(statement: ast.stmt, wanted: set[_Name]) -> list[ast.AST]:
    """Its expressions that go into the wanted variables. In `a, b = x, y` each has its own."""

    def is_wanted(changed: set[_Name]) -> bool:
        return any(mine[: len(other)] == other[: len(mine)] for mine in changed for other in wanted)

    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)) if len(targets) == len(values):
            return [value for target, value in zip(targets, values, strict=True) if is_wanted({_name_of(target)})]
    return header(statement) if is_wanted(_changed_by(statement)) else []


def _earlier(statement: ast.stmt) -> list[ast.stmt]:
    """Those before it in its function, the nearest first."""
    *_, function = statement, *_around(statement)
    found = (node for node in ast.walk(function) if isinstance(node, ast.stmt) and node.lineno < statement.lineno)
    return sorted((node for node in found if list(_around(node))[-1:] == [function]), key=lambda node: -node.lineno)


def _exits(earlier: list[ast.stmt]) -> list[ast.AST]:
    """The conditions that could have led past a bare `raise`, as in a loop that waits to converge."""
    leaving = (node for node in earlier if isinstance(node, ast.If))
    return [node.test for node in leaving if isinstance(node.body[-1], ast.Return | ast.Break)]


def header(statement: ast.stmt) -> list[ast.AST]:
    """A statement's own expressions, without the block that it governs."""
    return [child for child in ast.iter_child_nodes(statement) if not isinstance(child, ast.stmt)]


def _plain_names(parts: list[ast.AST], variables: dict[str, object]) -> set[_Name]:
    nodes = (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name))
    return {_name_of(node) for node in nodes if isinstance(node.ctx, ast.Load) and _is_plain(node.id, variables)}


def _name_of(node: ast.AST) -> _Name:
    """The variable at the root of `stats["loss"].mean`, with that key."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    holder = getattr(node, "parent", None)
    key = holder.slice if isinstance(holder, ast.Subscript) else None
    keys = [key.value] if isinstance(key, ast.Constant) and isinstance(key.value, str) else []
    return getattr(node, "id", ""), *keys


def _is_plain(name: str, variables: dict[str, object]) -> bool:
    """The tape knows better what a tensor depends on, and an object such as a model is handed all sorts."""
    item = variables.get(name)
    return name != "self" and not (callable(item) or isinstance(item, Tensor | types.ModuleType))


def _changed_by(statement: ast.stmt) -> set[_Name]:
    """The variables that it assigns, assigns into, or calls a method of."""
    nodes = [node for part in header(statement) for node in ast.walk(part)]
    targets: list[ast.AST] = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        targets.append(statement.value.func)
    return set(map(_name_of, targets))


def _lies_in(code: CodeType, offset: int, parts: list[ast.AST]) -> bool:
    """The jump that reads a condition may bear the position of the whole statement."""
    line, _, column, _ = source.position(code, offset)
    point = (line, column or 0)
    for part in parts:
        holder = getattr(part, "parent", None)
        holder = getattr(holder, "parent", None) if isinstance(holder, ast.BoolOp) else holder
        if isinstance(holder, ast.If | ast.While | ast.Assert) and point == _ends(holder)[0]:
            return True
        if _ends(part)[0] <= point < _ends(part)[1]:
            return True
    return False


def _ends(node: ast.AST) -> tuple[_Point, _Point]:
    held = vars(node)  # an operator has no position
    start = held.get("lineno", 0), held.get("col_offset", 0)
    return start, (held.get("end_lineno", 0), held.get("end_col_offset", 0))

"""Which of the values that the code took out to Python led to an exception, going by its source."""

import ast
import types
from collections.abc import Collection, Iterator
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
    readers = {code for code, _ in latest}
    found: set[Op] = set()
    for entry in entries:
        code = entry.tb_frame.f_code
        if code in readers and (entry is entries[-1] or stacks.is_users(code.co_filename)):
            parts = _feeding(entry)
            found.update(op for (other, at), op in latest.items() if other is code and _lies_in(code, at, parts))
    reads = Reads([op for op in reversed(tape.ops) if op in found][:_MAX_READS])
    if entries:
        _describe_check(reads, entries[-1])
    return reads


def _describe_check(reads: Reads, entry: TracebackType) -> None:
    """Fill in what the reads say of a check, if the statement that raised is the failure of one."""
    statement = _statement(entry)
    check = None if statement is None else _check_of(statement)
    if statement is None or check is None:
        return
    reads.is_a_check, reads.truth = True, _failing_truth(statement, check)
    test = _deciding(statement, check, stacks.variables_of(entry.tb_frame))
    comparisons = [node for part in test for node in ast.walk(part) if isinstance(node, ast.Compare)]
    reads.is_of_zero = all(map(_compares_with_zero, comparisons))
    code = entry.tb_frame.f_code
    places = reads.ops[0].stack if reads.ops else []
    reads.is_plainly_decided = len(reads.ops) == 1 or any(c is code and _lies_in(c, at, test) for c, at in places)


def _compares_with_zero(comparison: ast.Compare) -> bool:
    return any(getattr(side, "value", None) == 0 for side in (comparison.left, *comparison.comparators))


def _reads_values(op: Op) -> bool:
    return op.spec.role == "read" and op.spec.name not in ("format", "repr", "backward")


def _statement(entry: TracebackType) -> ast.stmt | None:
    return source.statement(entry.tb_frame.f_code, entry.tb_lasti)


def around(node: ast.AST) -> Iterator[ast.AST]:
    """The statements that hold it, up to its function."""
    while (node := getattr(node, "parent", None)) is not None:  # type: ignore[assignment]
        yield node
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return


def _check_of(statement: ast.stmt) -> ast.Assert | ast.If | None:
    """The check whose failure this statement is."""
    if isinstance(statement, ast.Assert):
        return statement
    parent = getattr(statement, "parent", None)
    return parent if isinstance(statement, ast.Raise) and isinstance(parent, ast.If) else None


def _failing_truth(statement: ast.stmt, check: ast.Assert | ast.If) -> bool | None:
    """The truth value, of the condition without its leading `not`s, with which the check fails, if that is plain."""
    test = check.test
    truth = isinstance(check, ast.If) and statement in check.body
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        truth, test = not truth, test.operand
    is_indirect = any(isinstance(node, ast.Not | ast.Is) for node in ast.walk(test)) or isinstance(test, ast.Compare)
    return None if is_indirect else truth


def _deciding(statement: ast.stmt, check: ast.Assert | ast.If, variables: dict[str, object]) -> list[ast.AST]:
    """The check's condition, without those sides of an `and` or `or` that plain numbers show to have had no say."""
    test = check.test
    truth = isinstance(check, ast.If) and statement in check.body
    if not isinstance(test, ast.BoolOp) or isinstance(test.op, ast.Or) != truth:
        return [test]
    numbers = {name: item for name, item in variables.items() if type(item) in (bool, int, float)}
    sides: list[ast.AST] = []
    for side in test.values:
        if not _is_of_numbers(side, numbers):
            sides.append(side)
        elif bool(eval(ast.unparse(side), {}, numbers)) == truth:
            return [*sides, side]
    return sides


def _is_of_numbers(expression: ast.AST, numbers: Collection[str]) -> bool:
    """Whether it only compares constants and these variables, so that evaluating it runs none of the user's code."""
    nodes = list(ast.walk(expression))
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    return all(isinstance(node, _OF_NUMBERS) for node in nodes) and all(name in numbers for name in names)


def _feeding(entry: TracebackType) -> list[ast.AST]:
    """The expressions that the running statement depends on, through variables that hold no tensor."""
    statement = _statement(entry)
    if statement is None:
        return []
    earlier = earlier_statements(statement)
    variables = stacks.variables_of(entry.tb_frame)
    if (check := _check_of(statement)) is not None:
        found = _deciding(statement, check, variables)
    elif isinstance(statement, ast.Raise):
        found = _exits(earlier)
    else:
        found = header(statement)
    wanted = _plain_names(found, variables)
    for other in earlier:
        if isinstance(other, _SIMPLE) and (parts := _giving(other, wanted)):
            parts += [outer.test for outer in around(other) if isinstance(outer, ast.If | ast.While)]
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


def earlier_statements(statement: ast.stmt) -> list[ast.stmt]:
    """The statements before it in its function, the nearest first."""
    function = _function_of(statement)
    found = (node for node in ast.walk(function) if isinstance(node, ast.stmt) and node.lineno < statement.lineno)
    own = (node for node in found if node is not function and _function_of(node) is function)
    return sorted(own, key=lambda node: -node.lineno)


def _function_of(node: ast.AST) -> ast.AST:
    """The function or the module that holds it."""
    return [node, *around(node)][-1]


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
    """Whether to follow a variable. The tape knows what a tensor depends on, and a model is handed all sorts."""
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
    """Whether the instruction is in one of the parts. A condition's jump may bear the whole statement's position."""
    line, _, column, _ = source.position(code, offset)
    point = (line, column or 0)
    for part in parts:
        holder = getattr(part, "parent", None)
        if isinstance(holder, ast.BoolOp):
            holder = getattr(holder, "parent", None)
        if isinstance(holder, ast.If | ast.While | ast.Assert) and point == _ends(holder)[0]:
            return True
        start, end = _ends(part)
        if start <= point < end:
            return True
    return False


def _ends(node: ast.AST) -> tuple[_Point, _Point]:
    held = vars(node)  # an operator has no position
    start = held.get("lineno", 0), held.get("col_offset", 0)
    return start, (held.get("end_lineno", 0), held.get("end_col_offset", 0))

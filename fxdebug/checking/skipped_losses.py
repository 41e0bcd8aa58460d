"""Finding a non-finite loss that the code tested and then passed over, as with `if not loss.isfinite(): continue`.

No backward pass starts from it, so it is told from a metric by three things: it has a gradient, a condition
depends on it, and no backward pass goes through the ops that it was computed from.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

from fxdebug.blame.output import bad_results, is_failure
from fxdebug.blame.python_reads import header
from fxdebug.capture import source, stacks
from fxdebug.capture.nonfinite.taint import Tracker
from fxdebug.capture.tape import OUTSIDE, Op, Pending, Tape, Value

_MAX_CHAIN = 64  # values between a read and the loss
_FINITENESS_TESTS = frozenset({"isfinite", "isinf", "isnan"})
_CONDITIONS = (ast.If, ast.While, ast.Assert)


def tested_losses(tracker: Tracker, reads: Iterable[Op]) -> list[Value]:
    """The non-finite values with a gradient that these reads handed to a condition, and that nothing masked."""
    tape, found = tracker.tape, []
    for read in reads:
        bad = [value for value in _differentiable_behind(tracker, read) if _is_bad(tape, value)]
        if bad and _is_tested(read):
            later = tape.ops[tape.ops.index(read) :] if read in tape.ops else []
            found += [value for value in bad if not any(_masks(tape, op, value) for op in later)]
    return list(dict.fromkeys(found))


def left_out(tape: Tape, losses: Sequence[Value], roots: Sequence[Value]) -> list[Value]:
    """One loss for each forward pass that backward passes from these roots don't go through."""
    taken, found = _graph_of(tape, roots), []
    for loss in losses:
        graph = _graph_of(tape, [loss])
        is_from_an_earlier_step = any(value.op == OUTSIDE for value in graph)
        if taken.isdisjoint(graph) and not is_from_an_earlier_step:
            found.append(loss)
            taken |= graph
    return found


def _differentiable_behind(tracker: Tracker, read: Op) -> Iterator[Value]:
    """The nearest values with a gradient, behind comparisons, flags and detached copies of what isn't finite."""
    tape, waiting = tracker.tape, list(read.inputs)
    for value in waiting:
        if isinstance(value.taint, Pending):  # the read has waited for the device already
            tracker.settle()
        if value.requires_grad:
            yield value
        elif value.op != OUTSIDE and len(waiting) < _MAX_CHAIN:
            is_finite = value.is_floating and not is_failure(tape, value)
            waiting += [operand for operand in tape.ops[value.op].inputs if not (is_finite and operand.is_floating)]


def _is_bad(tape: Tape, value: Value) -> bool:
    return value.op != OUTSIDE and is_failure(tape, value) and (not value.shape or bool(bad_results(tape, [value])))


def _masks(tape: Tape, op: Op, value: Value) -> bool:
    results = [result for result in op.outputs if result.requires_grad]
    is_used = value in op.inputs and not op.spec.name.endswith("_like")
    return is_used and bool(results) and not any(is_failure(tape, result) for result in results)


def _graph_of(tape: Tape, roots: Sequence[Value]) -> set[Value]:
    """The values that a backward pass from these would go through, without the leaves."""
    found, waiting = set[Value](), list(roots)
    while waiting:
        value = waiting.pop()
        is_a_leaf = value.op == OUTSIDE and not value.gradient_slot
        if value.requires_grad and not is_a_leaf and value not in found:
            found.add(value)
            if value.op != OUTSIDE:
                waiting += tape.ops[value.op].inputs
    return found


def _is_tested(read: Op) -> bool:
    """Whether a condition depends on what was read."""
    if read.spec.name in ("bool", "is_nonzero"):
        return True
    for code, offset in (place for place in read.stack if stacks.is_users(place[0].co_filename)):
        statements = _statements_from(code, offset)
        if not statements:  # there is no source, as under `python -c`
            return not _FINITENESS_TESTS.isdisjoint(code.co_names)
        users = _dependent(statements)
        if any(isinstance(statement, _CONDITIONS) for statement in users):
            return True
        is_returned = code.co_name == "<lambda>" or any(isinstance(statement, ast.Return) for statement in users)
        if not is_returned:
            break
    return False


def _statements_from(code: CodeType, offset: int) -> list[ast.stmt]:
    """The statement that an instruction belongs to, and then the later ones of its function."""
    last_on_line = source.statement(code, offset)
    if last_on_line is None:
        return []
    function: Any = last_on_line
    while not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef | ast.Module):
        function = function.parent
    statements = [node for node in ast.walk(function) if isinstance(node, ast.stmt)]
    statements.sort(key=lambda node: (node.lineno, node.col_offset))
    column = source.position(code, offset)[2] or 0
    begun = [node for node in statements if node.lineno == last_on_line.lineno and node.col_offset <= column]
    return statements[statements.index(begun[-1] if begun else last_on_line) :]


def _dependent(statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The first statement, and those that use a variable which depends on it."""
    first, *later = statements
    found, names = [first], _names(first, ast.Store)
    for statement in later:
        if names.isdisjoint(_names(statement, ast.Load)):
            names -= _names(statement, ast.Store)
        else:
            found.append(statement)
            names |= _names(statement, ast.Store)
    return found


def _names(statement: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    """The variables, attributes and items that it loads, or that it stores."""
    nodes = (node for part in header(statement) for node in ast.walk(part))
    return {ast.unparse(node) for node in nodes if isinstance(getattr(node, "ctx", None), use)}

"""The user's names for a tape's values, read from the source."""

import ast
from types import CodeType

from fxdebug import compat
from fxdebug.capture import source, stacks
from fxdebug.capture.source import Sources
from fxdebug.capture.tape import Op, RawStack, Tape, Value
from fxdebug.safety import tracebacks
from fxdebug.schema import ops

_CONVERSIONS = ops.FROM_PYTHON_DATA | ops.words("from_numpy Tensor FloatTensor DoubleTensor HalfTensor")
_MAX_NAME = 40


def variable_names(tape: Tape, sources: Sources) -> dict[Value, str]:
    """The variable that each value was first assigned to, where the source leaves no doubt."""
    names: dict[Value, str] = {}

    def assign(stack: RawStack, callee: str, one: Value | None, several: tuple[Value | None, ...]) -> None:
        place = _direct_caller(stack, callee)
        targets = sources.assigned_names(*place) if place else ()
        if len(targets) == 1 and one is not None:
            names.setdefault(one, targets[0])
        elif len(targets) == 1 and len(several) > 1 and callee:
            names.update({v: f"{targets[0]}[{i}]" for i, v in enumerate(several) if v and v not in names})
        elif len(targets) == len(several) + 1:
            names.update({v: t for v, t in zip(several, targets[1:], strict=True) if v and t and v not in names})

    for op in tape.ops:
        if not op.outputs or op.spec.kind != "op" or op.graph_stack is not None or op.spec.is_glue:
            continue
        if op.several:
            assign(op.stack, _spelling(op), None, op.outputs)
        else:
            assign(op.stack, _spelling(op), op.outputs[0], ())
    for scope in tape.scopes:
        assign(scope.stack, "", scope.result, scope.results)
    return names


def converted_from(tape: Tape, value: Value) -> str:
    """The array or list that a tensor was made of, as the source calls it: `returns` for `torch.tensor(returns)`."""
    op = tape.op_of(value)
    if op is not None:
        node = _expression(op.stack, _spelling(op)) if op.spec.name in ops.FROM_PYTHON_DATA else None
    else:
        node = _as_passed(tape, value)
    node = _before_casts_and_views(node)
    if not (isinstance(node, ast.Call) and node.args and ast.unparse(node.func).rpartition(".")[2] in _CONVERSIONS):
        return ""
    data = node.args[0]
    if isinstance(data, ast.Call) and data.args and ast.unparse(data.func).endswith((".array", ".asarray", ".stack")):
        data = data.args[0]
    return _as_name(data)


def _before_casts_and_views(node: ast.AST | None) -> ast.AST | None:
    """`x` for `x.float()[:4]`."""
    if isinstance(node, ast.Subscript):
        return _before_casts_and_views(node.value)
    is_a_method = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ops.CASTS | ops.RESHAPES
    return _before_casts_and_views(node.func.value) if is_a_method else node  # type: ignore[union-attr]


def passed_as(tape: Tape, value: Value) -> str:
    """The variable or attribute through which an outside tensor came in, if the source shows it."""
    return _as_name(_as_passed(tape, value))


def _as_name(node: ast.AST | None) -> str:
    text = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) else ""
    return text if len(text) <= _MAX_NAME else ""


def _as_passed(tape: Tape, value: Value) -> ast.AST | None:
    """The expression that handed an outside tensor to the checked call, or else to the first op that used it."""
    if value.path is not None:
        is_direct = not tape.is_block and type(value.path[0]) in (int, str)
        return _argument(_expression(tape.caller, ""), value.path[0]) if is_direct else None
    op = next((op for op in tape.ops if value in op.inputs), None)
    if op is None:
        return None
    if not op.scope.is_stock and (node := _expression(op.stack, _spelling(op))) is not None:
        return _operand(node, op, value)
    call = _expression(op.scope.stack, "")
    if op.spec.is_folded and call is not None:
        return _operand(call, op, value)
    if op.spec.name in ops.RECURRENT | ops.CELLS and value is not op.inputs[0]:
        return _argument(call, 1) or _argument(call, "hx")
    return _argument(call, 0) if op.scope.is_stock and value is op.inputs[0] and _is_first_in_scope(tape, op) else None


def _is_first_in_scope(tape: Tape, op: Op) -> bool:
    return next(other for other in tape.ops if other.scope is op.scope) is op


def _operand(node: ast.AST, op: Op, value: Value) -> ast.AST | None:
    """The part of an op's expression that stands for one of its positional arguments."""
    if isinstance(node, ast.BinOp) and len(op.inputs) == 1:
        parts = [side for side in (node.left, node.right) if not isinstance(side, ast.Constant)]
        return parts[0] if len(parts) == 1 else None
    if isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    elif isinstance(node, ast.AugAssign):
        parts = [node.target, node.value]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and op.spec.opcode == "call_method":
        parts = [node.func.value, *node.args]
    else:
        parts = node.args if isinstance(node, ast.Call) else []
    if any(isinstance(part, ast.Starred) for part in parts):
        return None
    return next((part for part, given in zip(parts, op.args, strict=False) if given is value), None)


def _argument(call: ast.AST | None, key: int | str) -> ast.AST | None:
    if not isinstance(call, ast.Call) or any(isinstance(part, ast.Starred) for part in call.args):
        return None
    if isinstance(key, int):
        return call.args[key] if key < len(call.args) else None
    return next((keyword.value for keyword in call.keywords if keyword.arg == key), None)


def _expression(stack: RawStack, callee: str) -> ast.AST | None:
    place = _direct_caller(stack, callee)
    return None if place is None else source.expression(*place)


def is_written_out(op: Op) -> bool:
    """Whether the user's code names this op or its layer, and it is no inner step of one of torch's functions."""
    return not op.stack or _direct_caller(op.stack, _spelling(op)) is not None


def _spelling(op: Op) -> str:
    return op.spec.target.rpartition(".")[2]


def _direct_caller(stack: RawStack, callee: str) -> tuple[CodeType, int] | None:
    """The user's instruction, unless a torch function between it and the op may have run other ops too."""
    for code, offset in stack:
        if stacks.is_users(code.co_filename):
            return code, offset
        is_passage = code.co_name in compat.PASSAGES or code.co_name.lstrip("_") == callee.lstrip("_")
        if not (is_passage or tracebacks.is_own(code)):
            return None
    return None

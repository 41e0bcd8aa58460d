"""The variables that a tape's results were assigned to, read from the user's source."""

from types import CodeType

from fxdebug import compat
from fxdebug.capture import stacks
from fxdebug.capture.source import Sources
from fxdebug.capture.tape import Op, RawStack, Tape, Value
from fxdebug.safety import tracebacks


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

"""The checkpoint that an op ran in, and what a recomputation of it may have done otherwise."""

from torch.utils import checkpoint

from fxdebug.blame.blame import Blame
from fxdebug.capture import specs, stacks
from fxdebug.capture.tape import Op, RawStack, Scope, Tape, Value
from fxdebug.safety import tracebacks
from fxdebug.schema import ops

_CALL = specs.Spec("checkpoint", "torch.utils.checkpoint.checkpoint", role="opaque")


def is_reentrant(op: Op) -> bool:
    """Whether the op ran inside a reentrant checkpoint."""
    stack = [*op.stack, *(place for scope in op.scope.outwards() for place in scope.stack)]
    return any(code is checkpoint.CheckpointFunction.forward.__code__ for code, _ in stack)


def node_around(inside: Op) -> Op:
    """A node for a checkpoint's call, at its own line, since the tape has only the ops inside it."""
    scope, stack = _call_around(inside) or (inside.scope, inside.stack)
    node = Op(_CALL, scope, stack)
    node.inputs = list(inside.outputs[:1])
    return node


def explain_recomputation(blame: Blame, error: BaseException) -> None:
    """Add the facts about an exception in a backward pass, if it came from running a checkpoint's code again."""
    if isinstance(error, checkpoint.CheckpointError) or _is_in_a_rerun(error):
        blame.facts["recomputed"] = True
        if isinstance(blame.red, Op) and (call := _call_around(blame.red)) is not None:
            blame.facts["appends"] = _appends(blame.tape, blame.red, call)[-2:]


def _is_in_a_rerun(error: BaseException) -> bool:
    """Whether it was raised in a checkpoint's recomputation, and not in a reentrant one's own backward pass."""
    codes = [entry.tb_frame.f_code for entry in tracebacks.entries(error.__traceback__)]
    starts = [at for at, code in enumerate(codes) if code.co_filename == checkpoint.__file__]
    after = codes[starts[-1] + 1 :] if starts else []
    return bool(after) and not any(c.co_name == "backward" and not stacks.is_users(c.co_filename) for c in after)


def _call_around(op: Op) -> tuple[Scope, RawStack] | None:
    """The scope in which the innermost checkpoint around the op was called, and the stack from that call on."""
    stack = op.stack
    for scope in op.scope.outwards():
        inside = [at for at, (code, _) in enumerate(stack) if code.co_filename == checkpoint.__file__]
        if inside:
            return scope, stack[inside[-1] + 1 :]
        stack = scope.stack
    return None


def _appends(tape: Tape, red: Op, call: tuple[Scope, RawStack]) -> list[Op]:
    """The checkpoint's ops that join a tensor of its own to an older one, as a cache does when it grows."""
    inside = [op for op in tape.ops[: tape.ops.index(red) + 1] if _call_around(op) == call]

    def is_older(value: Value) -> bool:
        if value.is_parameter or value.requires_grad:
            return False
        return tape.op_of(value) not in inside or 0 in value.shape

    return [op for op in inside if op.spec.name in ops.words("cat stack") and any(map(is_older, op.inputs))]

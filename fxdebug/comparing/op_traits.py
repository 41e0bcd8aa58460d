"""What two sides' ops are matched by: their operands, their layers and their settings."""

import torch

from fxdebug.capture.tape import Op, Value
from fxdebug.schema import ops

_CASTS = ops.CASTS | {"to_copy"}
# The places of the Python function's tensors among the arguments of the ATen op.
_REORDERED = {"embedding": (1, 0), "batch_norm": (0, 3, 4, 1, 2), "instance_norm": (0, 3, 4, 1, 2)}


def only_passes_on(op: Op, result: Value) -> bool:
    """Whether the op is a copy or a floating cast, which one side may have where the other has none."""
    if not op.inputs:
        return False
    is_a_cast = op.spec.name in _CASTS and result.is_floating and op.inputs[0].is_floating
    return is_a_cast or (op.spec.name in ops.COPIES and op.spec.kind != "rewritten")


def operands_of(op: Op) -> list[Value]:
    """The op's inputs, without those that lend only a size or a dtype. Their order is that of the Python function."""
    if op.spec.name in _REORDERED and op.spec.target.startswith(("aten.", f"torch.{op.spec.name}")):
        given = (op.args[at] for at in _REORDERED[op.spec.name] if at < len(op.args))
        if len(operands := [item for item in given if isinstance(item, Value)]) == len(op.inputs):
            return operands
    return op.inputs[: ops.count_operands(op.spec.name)]


def path_of(op: Op) -> str:
    return op.scope.site.path if op.scope.site else ""


def have_one_setting(op: Op, other: Op) -> bool:
    """Whether two calls have the same arguments, but for tensors, dtypes and devices."""

    def plain(item: object) -> object:
        if isinstance(item, list | tuple):
            return list(map(plain, item))
        return None if isinstance(item, Value | torch.dtype | torch.device) else item

    mine, theirs = (plain([call.args, sorted((call.kwargs or {}).items())]) for call in (op, other))
    return mine == theirs

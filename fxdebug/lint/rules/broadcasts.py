"""A broadcast in the loss, read from a tape, which unlike autograd's graph has both operands and what made them."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from fxdebug import compat
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.lint import symptoms
from fxdebug.lint.findings import Finding, found_at
from fxdebug.schema import ops

_COPIES = ops.COPIES | ops.words("to float double half bfloat16 long type type_as cpu cuda")
_ELEMENTWISE = ops.BROADCASTING | ops.ACTIVATIONS | _COPIES | ops.words("log1p log_sigmoid clamp_min clamp_max")
_PAIRING = ops.BROADCASTING | ops.PAIR_LOSSES
_SUMMING_UP = (
    _ELEMENTWISE | ops.PAIR_LOSSES | ops.RESHAPES | ops.words("sum mean nanmean nansum norm vector_norm stack")
)


def recorded_broadcasts(tape: Tape, losses: Sequence[Tensor]) -> Iterator[Finding]:
    """The broadcasts to a square that is then summed into the loss. One that feeds a layer is a matrix of features."""
    ends = [value for op in tape.ops for value in op.outputs if any(value.ref() is loss for loss in losses)]
    wanted = {value for value in (*ends, *(tape.output.inputs if tape.output else ())) if math.prod(value.shape) == 1}
    for op in reversed(tape.ops):
        if wanted.isdisjoint(op.outputs) or op.spec.name not in _SUMMING_UP:
            continue
        wanted.update(op.inputs)
        if op.spec.name not in _PAIRING:
            continue
        for column in op.inputs:
            n = column.shape[0] if len(column.shape) == 2 and column.shape[1] == 1 else 0
            row = next((value for value in op.inputs if n > 1 and value.shape == (n,)), None)
            if row is not None and (op.spec.name in ops.PAIR_LOSSES or not _is_meant(tape, op, column, row)):
                finding = found_at(tape, op, "broadcast", n=n)
                if column.requires_grad and row.requires_grad and op.spec.name not in ops.PAIR_LOSSES:
                    finding.symptom = symptoms.is_stuck  # it may be a ranking of all pairs
                yield finding


def _is_meant(tape: Tape, op: Op, column: Value, row: Value) -> bool:
    columns, rows = _forms(tape, column, _ELEMENTWISE), _forms(tape, row, _ELEMENTWISE)
    if all(_is_of_no_sample(tape, value) for value in rows):
        return True
    same = _COPIES | ops.RESHAPES
    if set(_forms(tape, column, same, any_shape=True)) & set(_forms(tape, row, same, any_shape=True)):
        return True  # one tensor against itself
    return all(_was_made_a_column(tape, op, value) for value in columns)


def _forms(tape: Tape, value: Value, through: frozenset[str], *, any_shape: bool = False) -> list[Value]:
    """The values from which only such ops lead to this one."""
    met, origins = [value], []
    for one in met:
        maker = tape.ops[one.op] if one.op != OUTSIDE else None
        inputs = maker.inputs if maker is not None and maker.spec.name in through else []
        inputs = [other for other in inputs if any_shape or other.shape == one.shape]
        met += [other for other in inputs if other not in met]
        if not inputs:
            origins.append(one)
    return origins


def _is_of_no_sample(tape: Tape, value: Value) -> bool:
    """Whether it is a weight or a grid, whose length is the batch's by chance."""
    if value.op == OUTSIDE:
        return value.is_parameter or value.owner is not None
    return tape.ops[value.op].spec.name in ("arange", "linspace", "logspace")


def _was_made_a_column(tape: Tape, user: Op, value: Value) -> bool:
    """Whether the user made it one with `None`, `unsqueeze`, `view` or `keepdim`, outside the model."""
    if value.op == OUTSIDE:
        tensor = value.tensor()
        base = None if tensor is None else compat.base_of(tensor)
        return base is not None and base.shape == value.shape[:1]
    maker = tape.ops[value.op]
    is_of_a_model = maker.scope not in user.scope.outwards() and maker.scope.site and maker.scope.site.tree.has_weights
    is_reshaped = maker.spec.name in ops.RESHAPES | ops.TRANSPOSES | ops.REDUCTIONS
    has_a_new_axis = maker.spec.name == "getitem" and isinstance(index := maker.args[1], tuple | list) and None in index
    return (is_reshaped or has_a_new_axis) and not is_of_a_model

"""Telling a call's metrics from its other results. A NaN in a metric is no failure.

A metric carries no gradient, and stands beside a result that does. In evaluation nothing carries one. There a result
is a metric if it was one when the model last trained, or if the tape shows it to be one.
"""

from collections.abc import Sequence

from torch import Tensor

from fxdebug import compat
from fxdebug.blame.intended_nonfinite import RANDOM, carriers_of, holds_counts, is_a_ratio, only_moves, operands_of
from fxdebug.capture.tape import OUTSIDE, Tape, Value, ancestors_of
from fxdebug.safety.weak import WeakTable
from fxdebug.schema import ops

_DETACHING = ops.words("detach data")

Layout = tuple[tuple[int, bool], ...]  # of a call's results: each one's rank, and whether it is floating
_metrics_in_training: WeakTable[object, dict[Layout, set[int]]] = WeakTable()  # by model


def metric_slots(tensors: Sequence[Tensor], model: object = None) -> set[int]:
    """The positions of the metrics among a call's results. With a `model`, they are remembered for its evaluation."""
    if len(tensors) < 2:
        return set()
    with compat.no_torch_function():
        layout = tuple((tensor.ndim, tensor.is_floating_point()) for tensor in tensors)
        remembered = {} if model is None else _metrics_in_training.setdefault(model, {})
        if any(map(compat.gradient_slot, tensors)):
            remembered[layout] = {slot for slot, tensor in enumerate(tensors) if not tensor.requires_grad}
    return remembered.get(layout, set())


def metrics_on_tape(tape: Tape, results: Sequence[Value]) -> list[Value]:
    """The faulty metrics among a recorded call's results. A loss that it ran backward from counts as a result."""
    faulty = [value for value in results if value.faults and not value.requires_grad]
    if not faulty or any(map(_carries_a_gradient, results)):
        return faulty
    losses = [value for value in (*results, *tape.losses) if _could_be_a_loss(tape, _before_detach(tape, value))]
    if not losses:
        return []
    has_a_finite_loss = any(not loss.faults for loss in losses)
    return [
        value
        for value in faulty
        if not _would_carry_a_gradient(tape, _before_detach(tape, value))
        or (has_a_finite_loss and _is_a_mean_of_nothing(tape, value))
    ]


def _carries_a_gradient(value: Value) -> bool:
    """Whether it has a `grad_fn`. A parameter or a view of one requires a gradient even under `no_grad`."""
    tensor = value.tensor()
    with compat.no_torch_function():
        return value.requires_grad and (tensor is None or compat.gradient_slot(tensor) is not None)


def _before_detach(tape: Tape, value: Value) -> Value:
    """The value that was detached to give this one, or else itself. A loss that is detached is a loss all the same."""
    value = value.same_as or value
    return operands_of(tape, value)[0] if tape.function_of(value) in _DETACHING else value


def _could_be_a_loss(tape: Tape, value: Value) -> bool:
    """Whether it is a scalar that has a gradient, or lacks one only because grad mode is off."""
    if value.shape or value.op == OUTSIDE:
        return False
    return value.requires_grad or (not tape.ops[value.op].had_grad_mode and _would_carry_a_gradient(tape, value))


def _would_carry_a_gradient(tape: Tape, value: Value) -> bool:
    """Whether weights or data reach it with no `detach`, comparison or whole number on the way."""

    def parents(child: Value) -> list[Value]:
        is_cut = not child.is_inexact or tape.function_of(child) in _DETACHING
        return [] if is_cut else operands_of(tape, child)

    def is_a_source(ancestor: Value) -> bool:
        op = tape.op_of(ancestor)
        if op is None:
            return not holds_counts(ancestor)
        return op.spec.role == "opaque" or op.spec.name in RANDOM

    return any(ancestor.is_inexact and is_a_source(ancestor) for ancestor in ancestors_of([value], parents))


def _is_a_mean_of_nothing(tape: Tape, value: Value) -> bool:
    """Whether it is a 0/0, overall or by class, into which nothing else of the model's was mixed afterwards.

    A metric that the model computes in a `no_grad` block of its own looks so in evaluation, where that block is unseen.
    """
    if len(value.shape) > 1:
        return False
    for fault in value.faults:
        if fault.op == OUTSIDE or not is_a_ratio(tape.ops[fault.op]):
            return False
        later = [v for v in carriers_of(tape, value, fault) if v is not fault and not only_moves(tape, v)]
        mixed_in = [operand for carrier in later for operand in operands_of(tape, carrier) if not operand.faults]
        if any(_would_carry_a_gradient(tape, operand) for operand in mixed_in):
            return False
    return True

"""Telling a mask from a fault: whether the infinities that an op made are harmless so far."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.tape import OUTSIDE, Op, Taint, Value, masks_of, taints_of
from fxdebug.schema import ops
from fxdebug.tensors import reading
from fxdebug.tensors.screen import Bounds

MAX_MASKS = 3  # that a value inherits
_MASK_CONSTANT = -1e9  # the customary "minus infinity", which half precision can't hold


def sources(op: Op, value: Value, made: Bounds, operands: Sequence[Value]) -> tuple[Value, ...]:
    """Where the infinities in `value` were written, or nothing if `op` computed them."""
    if made.flag == "nan":
        return ()
    taints = taints_of(operands)
    inherited = masks_of(operands)[:MAX_MASKS]
    numbers = numbers_given(op)
    if any(map(math.isinf, numbers)) or op.spec.name in ops.FROM_PYTHON_DATA:
        return (value, *inherited[:2])
    if made.flag == "inf":
        had_positive = any(taint.masks and taint.bounds.high == math.inf for taint in taints)
        flipped = op.spec.name in ops.CHANGE_SIGNS and made.low > -math.inf
        return inherited if had_positive or flipped else ()
    if inherited:
        return inherited
    if op.spec.is_folded:  # until its replay shows otherwise
        return (value,)
    lows = [(v.bounds.low, v.dtype) for v in operands if v.bounds] + [(n, value.dtype) for n in numbers]
    if op.spec.name in ops.LOGARITHMS or any(_is_mask_constant(low, dtype, value.dtype) for low, dtype in lows):
        return (value,)
    return ()


def takes_number_like(op: Op, read: Value) -> bool:
    """Whether one of the op's Python numbers is the single non-finite element of a value that was read out."""
    if not isinstance(read.taint, Taint) or math.prod(read.shape) != 1 or op.spec.name in ops.WRITE_A_NUMBER:
        return False
    return repr(read.taint.bounds.low) in map(repr, numbers_given(op))


def is_stored_mask(value: Value, tensor: Tensor | None) -> bool:
    """Whether a buffer or a constant holds zeros and infinities, as a mask that is added does."""
    is_statistic = value.owner is not None and value.owner[1].startswith("running_")
    if value.op != OUTSIDE or value.is_parameter or value.path is not None or value.earlier or is_statistic:
        return False
    with compat.unobserved():
        data = reading.real(tensor)
        return data is not None and bool((data == 0).any() & ((data == 0) | data.isinf()).all())


def numbers_given(op: Op) -> list[float]:
    """The Python floats among its arguments."""
    return list(_numbers([op.args, list((op.kwargs or {}).values())]))


def _is_mask_constant(low: float, dtype: torch.dtype, result: torch.dtype) -> bool:
    if not (dtype.is_floating_point and result.is_floating_point):
        return False
    return low <= 0.99 * torch.finfo(dtype).min or (result is torch.float16 and low <= _MASK_CONSTANT)


def _numbers(items: Sequence[Any]) -> Iterator[float]:
    for item in items:
        if type(item) is float:
            yield item
        elif isinstance(item, list | tuple):
            yield from _numbers(item)

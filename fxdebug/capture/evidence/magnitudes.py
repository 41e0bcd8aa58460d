"""Following an op's largest operand back to where its size came from."""

import math

from torch import Tensor

from fxdebug.capture.evidence.recompute import Tensors
from fxdebug.capture.tape import Op, Taint, Tape, Value
from fxdebug.tensors import screen
from fxdebug.tensors.screen import Bounds

_LARGE = 32.0  # below this no number is worth following
_MAX_STEPS = 64
_MAX_OPS = 32  # to run again. It is few, since a healthy call does this for a harmless NaN.


def way_of_the_largest(tape: Tape, op: Op) -> list[Value]:
    """Finite values that each owe their size to the next, with their `peak` measured.

    A peak stays with its value, so a call while the tensors are alive spares a later one the need for them.
    """
    tensors, way, least = Tensors(tape, _MAX_OPS), list[Value](), _LARGE
    maker: Op | None = op
    while maker is not None and len(way) < _MAX_STEPS:
        operands = [value for value in maker.inputs if _peak(tensors, value) >= least]
        if not operands:
            break
        way.append(max(operands, key=lambda value: value.peak or 0))
        least = max(math.sqrt(way[-1].peak or 0) / 2, _LARGE)  # in a product, the larger factor has as much
        maker = tensors.maker(way[-1])
    return way


def _peak(tensors: Tensors, value: Value) -> float:
    """A value's greatest magnitude, or 0 where that is not known or not finite."""
    if not value.is_floating or isinstance(value.taint, Taint):
        return 0
    if value.bounds is None and tensors.tape.readable:
        value.bounds = _bounds(tensors.of(value))
        if value.bounds is not None and value.bounds.flag:  # an op in place has just overwritten it
            value.bounds = _bounds(tensors.again(value))
    return value.peak or 0


def _bounds(tensor: Tensor | None) -> Bounds | None:
    return None if tensor is None else screen.read(tensor)

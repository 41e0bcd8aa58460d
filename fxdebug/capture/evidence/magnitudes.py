"""Following an op's largest operand back to where its size came from."""

import math

from fxdebug.capture.evidence.recompute import Tensors
from fxdebug.capture.tape import Op, Taint, Tape, Value
from fxdebug.tensors import reading

_LARGE = 32.0  # below this no number is worth following
_MAX_STEPS = 64


def way_of_the_largest(tape: Tape, op: Op) -> list[Value]:
    """Finite values that each owe their size to the next, with their `peak` measured.

    A peak stays with its value, so a call while the tensors are alive spares a later one the need for them.
    """
    tensors, way, least = Tensors(tape), list[Value](), _LARGE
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
    """0 where it is not known, or not finite."""
    if not value.is_floating or isinstance(value.taint, Taint):
        return 0
    if value.peak is None and tensors.tape.readable:
        peak = _largest(tensors.of(value))
        if peak is not None and not math.isfinite(peak):  # an op in place has just overwritten it
            peak = _largest(tensors.again(value))
        value.peak = peak
    return value.peak if value.peak is not None and math.isfinite(value.peak) else 0


def _largest(item: object) -> float | None:
    ends = reading.bounds(item)
    return None if ends is None else max(abs(float(end)) for end in ends)

"""Following one element of a tensor back through the ops that only moved it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxdebug.capture.evidence.recompute import Tensors
from fxdebug.capture.tape import Op, Value
from fxdebug.schema import ops
from fxdebug.tensors.containers import as_sequence
from fxdebug.tensors.reading import Place

Spot = tuple[Value, Place]

_KEEP_PLACES = ops.CASTS | (ops.COPIES - {"rewritten"})
_MOVES = (
    ops.TRANSPOSES
    | ops.SPLITS
    | ops.JOINS
    | ops.SLICES
    | ops.words("stack expand expand_as repeat repeat_interleave pad roll flip")
)
_FIRST_NUMBER = 2**40  # which no padding is likely to equal
_MAX_NUMBERED = 1 << 24


@dataclass
class Element:
    value: Value
    place: Place
    number: Any


def elements_at(tensors: Tensors, values: Sequence[Value], place: Place) -> list[Element]:
    """The values' elements that broadcast to this place of a result. Nothing, unless all are known."""
    found = []
    for value in values:
        data = tensors.of(value)
        if data is None or data.ndim > len(place) or data.is_complex():
            return []
        own = place_within(value, place)
        found.append(Element(value, own, data[own].item()))
    return found


def place_within(value: Value, place: Place) -> Place:
    """The place in an operand that broadcasts to this place of a result."""
    return tuple(at % size for at, size in zip(place[len(place) - len(value.shape) :], value.shape, strict=True))


def moved_from(tensors: Tensors, value: Value, place: Place) -> Spot | None:
    """Where the element stood in an operand of its op, if that op is a view, a copy, a cast, a join or the like."""
    op = tensors.maker(value)
    if op is None or not op.inputs:
        return None
    operand = op.inputs[0]
    if op.spec.name in _KEEP_PLACES | ops.RESHAPES and math.prod(operand.shape) == math.prod(value.shape):
        return operand, _unflattened(int(np.ravel_multi_index(place, value.shape)) if place else 0, operand)
    return _by_numbering(tensors, op, value.same_as or value, place) if op.spec.name in _MOVES and op.args else None


def _by_numbering(tensors: Tensors, op: Op, value: Value, place: Place) -> Spot | None:
    """Run the op on operands whose elements are numbered, and read which number lands at the place."""
    moved = [item for item in as_sequence(op.args[0]) if isinstance(item, Value)]
    if sum(math.prod(operand.shape) for operand in moved) > _MAX_NUMBERED:
        return None
    numbers: dict[Value, range] = {}
    start = _FIRST_NUMBER
    for operand in dict.fromkeys(moved):
        numbers[operand] = range(start, start + math.prod(operand.shape))
        start = numbers[operand].stop

    def numbered(operand: Value) -> Tensor | None:
        if operand in numbers:
            own = numbers[operand]
            return torch.arange(own.start, own.stop, dtype=torch.float64, device="cpu").view(operand.shape)
        data = tensors.of(operand)
        return None if data is None else data.cpu()

    result = tensors.rerun(value, numbered)
    if result is None or not math.isfinite(found := result[place].item()):
        return None
    holders = (operand for operand, own in numbers.items() if int(found) in own)
    return next(((operand, _unflattened(int(found) - numbers[operand].start, operand)) for operand in holders), None)


def _unflattened(position: int, value: Value) -> Place:
    return tuple(map(int, np.unravel_index(position, value.shape)))

"""The element that made a check of a tensor fail, found by going back from the truth value that was read."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxdebug.capture.evidence.elements import Element, elements_at, moved_from
from fxdebug.capture.evidence.recompute import Tensors
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.schema import ops
from fxdebug.tensors import reading
from fxdebug.tensors.reading import Place

_OF_ALL = ops.words("all any is_all_true is_any_true")
_EXTREMES = ops.words("min max amin amax")
_COUNTING = ops.words("sum count_nonzero")
_JOINING = ops.words("and or logical_and logical_or bitwise_and bitwise_or")
_COMPARING = ops.COMPARISONS | ops.words("isclose isnan isinf isfinite isposinf isneginf")
_HANDING_ON = ops.CASTS | ops.COPIES | ops.words("invert logical_not bitwise_not abs")
COMPARING_READS = ops.words("equal allclose")


@dataclass
class Witness:
    elements: list[Element]  # the one that was checked, and the one that it was compared with
    count: tuple[int, int] | None = None  # how many are like it, and of how many


def witness_of(tape: Tape, read: Op, expected: bool | None, *, is_of_zero: bool) -> Witness | None:
    """The elements that decided a read.

    `expected` is the truth value with which the check fails, where the source shows it. What was counted offends
    only if the count is compared with 0, as `is_of_zero` says that the read's number is.
    """
    search = _Search(Tensors(tape), is_of_zero)
    if read.spec.name in COMPARING_READS:
        found = search.difference(read)
    else:
        found = search.single(read.inputs[0], expected) if read.inputs else []
    is_stuck = not found or (found[0].value.dtype is torch.bool and found[0].value.op != OUTSIDE)
    return None if is_stuck else Witness(found, search.count)


class _Search:
    count: tuple[int, int] | None = None

    def __init__(self, tensors: Tensors, is_of_zero: bool) -> None:
        self._tensors, self._is_of_zero = tensors, is_of_zero

    def single(self, value: Value, expected: bool | None) -> list[Element]:
        data = self._tensors.of(value)
        if data is None or data.numel() != 1:
            return []
        if data.dtype is torch.bool and expected is not None and bool(data) != expected:
            return []
        return self._behind(value, (0,) * data.ndim)

    def difference(self, read: Op) -> list[Element]:
        pair = [self._tensors.of(value) for value in read.inputs[:2]]
        if len(pair) < 2 or pair[0] is None or pair[1] is None:
            return []
        if read.spec.name == "equal" and pair[0].shape != pair[1].shape:
            return []
        options: Any = {key: item for key, item in (read.kwargs or {}).items() if not isinstance(item, Value)}
        if read.spec.name == "equal":
            options = {"rtol": 0, "atol": 0}
        close = torch.isclose(pair[0], pair[1].to(pair[0].dtype), *read.args[2:], **options)
        place = self._first(~close)
        return [] if place is None else self._elements(read.inputs[:2], place)

    def _behind(self, value: Value, place: Place) -> list[Element]:
        """The elements that decided this one."""
        op, own = self._tensors.maker(value), self._elements([value], place)
        if op is None or not own or not op.inputs:
            return own
        name, element = op.spec.name, own[0]
        if name in _COMPARING:
            self._is_of_zero = op.args[1:2] == [0]
            sides = self._elements(list(dict.fromkeys(op.inputs[:2])), place)
            return self._behind(sides[0].value, sides[0].place) + sides[1:] if sides else own
        if name in _JOINING:
            deciding = [side for side in self._elements(op.inputs, place) if side.number == element.number]
            return self._behind(deciding[0].value, deciding[0].place) if deciding else own
        operand = op.inputs[op.outputs.index(value) if name == "broadcast_tensors" else 0]
        found = self._place_in(operand, op, element)
        return own if found is None else self._behind(operand, found)

    def _place_in(self, operand: Value, op: Op, result: Element) -> Place | None:
        """The element of the op's operand that accounts for one of its result."""
        name, value = op.spec.name, result.value
        if name in _HANDING_ON:
            keeps_the_number = name not in ops.CASTS or torch.bool in (value.dtype, operand.dtype)
            return result.place if keeps_the_number and operand.shape == value.shape else None
        if name == "broadcast_tensors":
            return next((element.place for element in self._elements([operand], result.place)), None)
        if name in ops.RESHAPES and value.dtype is torch.bool:
            spot = moved_from(self._tensors, value, result.place)
            return None if spot is None else spot[1]
        data = self._tensors.of(operand) if name in _OF_ALL | _EXTREMES | _COUNTING else None
        if data is None:
            return None
        if name in _OF_ALL and value.shape:
            return _along_a_dim(op, data, result)
        if value.shape or len(op.inputs) > 1:
            return None
        if name in _OF_ALL:
            return self._first(data.bool() == bool(result.number))
        if name in _COUNTING:
            counts_offenders = data.dtype is torch.bool and result.number and self._is_of_zero
            return self._first(data) if counts_offenders else None
        return next(iter(reading.places((data == result.number) | data.isnan())), None)

    def _first(self, mask: Tensor) -> Place | None:
        self.count = int(mask.count_nonzero()), mask.numel()
        return next(iter(reading.places(mask)), None)

    def _elements(self, values: list[Value], place: Place) -> list[Element]:
        return elements_at(self._tensors, values, place)


def _along_a_dim(op: Op, data: Tensor, result: Element) -> Place | None:
    dim = op.argument(1, "dim")
    if type(dim) is not int or len(result.place) != data.ndim - 1:
        return None
    before, after = result.place[: dim % data.ndim], result.place[dim % data.ndim :]
    row = data.movedim(dim, -1)[result.place]
    return next(((*before, *at, *after) for at in reading.places(row.bool() == result.number)), None)

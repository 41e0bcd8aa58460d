"""Which of several masks wrote the infinities that did the harm. Where two wrote the same place, the first counts."""

from collections import Counter

import torch
from torch import Tensor

from fxdebug.capture.evidence.elements import place_within
from fxdebug.capture.evidence.recompute import Tensors
from fxdebug.capture.tape import Op, Taint, Value, masks_of
from fxdebug.schema import ops
from fxdebug.tensors import reading
from fxdebug.tensors.reading import Place

_KEEP_PLACES = (
    ops.BROADCASTING
    | ops.CASTS
    | (ops.COPIES - {"rewritten"})
    | ops.words("setitem index_put index_fill scatter neg triu tril softmax log_softmax")
)


def mask_shares(tensors: Tensors, op: Op, place: Place) -> dict[Value, int]:
    """For an op that went bad at this place: how many of the infinities behind that each mask wrote.

    The earliest mask comes first. It is empty where that can't be told.
    """
    masked = next((value for value in op.inputs if masks_of([value])), None)
    wanted = None if masked is None else _harmful_places(tensors, op, masked, place)
    if masked is None or wanted is None:
        return {}
    shares = _Search(tensors).shares(masked, wanted) or Counter()
    return dict(sorted(shares.items(), key=lambda share: share[0].op))


def _harmful_places(tensors: Tensors, op: Op, masked: Value, place: Place) -> Tensor | None:
    """The elements of the masked operand that went into the bad result."""
    wanted = torch.zeros(masked.shape, dtype=torch.bool, device=masked.device)
    dim = op.argument(1, "dim")
    if op.spec.name in ops.BINARY_MATH and len(place) >= wanted.ndim:
        wanted[place_within(masked, place)] = True
    elif "masked_rows" in (op.facts or {}) and type(dim) is int and len(place) == wanted.ndim > 0:
        dim %= wanted.ndim
        wanted.movedim(dim, -1)[place[:dim] + place[dim + 1 :]] = True
    elif op.spec.name in ops.CLASS_LOSSES and not op.keyword("label_smoothing") and wanted.ndim > 1:
        target = reading.whole(tensors.of(op.inputs[1]))
        if target is None:
            return None
        classes = torch.arange(wanted.shape[1], device=wanted.device).view(-1, *[1] * (wanted.ndim - 2))
        return target.unsqueeze(1) == classes
    else:
        return None
    return wanted


class _Search:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._stand_ins: dict[Value, Tensor | None] = {}

    def shares(self, value: Value, wanted: Tensor) -> Counter[Value] | None:
        """The masks that made the wanted elements of a value infinite."""
        op, masks = self._tensors.maker(value), masks_of([value])
        if op is not None and op.spec.name in ops.RESHAPES and wanted.shape == value.shape:
            return self.shares(op.inputs[0], wanted.reshape(op.inputs[0].shape))
        own = self._stand_in(value)
        if own is not None:
            wanted = wanted & own.isinf()
        if op is None or op.spec.name not in _KEEP_PLACES:
            return Counter({masks[0]: int(wanted.sum())}) if len(masks) == 1 else None
        found: Counter[Value] = Counter()
        for operand in (operand for operand in op.inputs if masks_of([operand])):
            before = self._stand_in(operand)
            if before is None or not reading.expands(before.shape, wanted.shape):
                return None
            if (earlier := self.shares(operand, wanted & before.isinf())) is None:
                return None
            found += earlier
            wanted = wanted & ~before.isinf()
        if wanted.any() and masks:
            found[masks[0]] += int(wanted.sum())
        return found

    def _stand_in(self, value: Value) -> Tensor | None:
        """A tensor that is infinite where the value is. The scores are often gone, and any finite ones will do."""
        if value not in self._stand_ins:
            found = self._tensors.of(value)
            if found is None and isinstance(value.taint, Taint):
                found = self._by_its_op(value)
            elif found is None and value.is_floating:
                found = torch.ones(value.shape, dtype=value.dtype, device=value.device)
            self._stand_ins[value] = found
        return self._stand_ins[value]

    def _by_its_op(self, value: Value) -> Tensor | None:
        """Only an op that writes a given infinity, or hands one on, doesn't depend on the finite numbers."""
        op = self._tensors.maker(value)
        is_computed = op is None or op.spec.name in ops.LOGARITHMS | ops.CASTS | ops.SCALING
        if op is None or (is_computed and not masks_of(op.inputs)):
            return None
        return self._tensors.rerun(value, self._stand_in)

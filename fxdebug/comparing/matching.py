"""Finding, for each of the candidate's tensors as it is made, the reference's that it should equal."""

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.comparing import distance
from fxdebug.comparing.distance import NEAR, Layout
from fxdebug.comparing.reference import Entry, Reference
from fxdebug.comparing.sides import Observer, only_passes_on, operands_of, path_of
from fxdebug.schema import ops

_PRODUCTS = ops.words("linear matmul mm addmm")

JUMP = 4  # times the error that an op was given


class Tie(enum.IntEnum):
    """Why two tensors are taken for the same."""

    GUESS = enum.auto()  # both are computed from the same tensor, and nothing more is known
    VALUE = enum.auto()  # they are nearly equal
    ROLE = enum.auto()  # they come from the same weight, or go into the same op
    SAME_OP = enum.auto()  # one op made both, from tensors that are tied


@dataclass
class Twin:
    entry: Entry
    error: float
    layout: Layout
    tie: Tie
    factor: float | None = None  # by which mine is a multiple of it
    gradient_error: float | None = None
    gradient_factor: float | None = None


class Matcher(Observer):
    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.twins: dict[Value, Twin] = {}
        self.outsiders: dict[Value, Tensor] = {}
        self._takers: dict[Entry, Twin] = {}
        self._position = 0  # of the latest sure match

    def met(self, value: Value, data: Tensor, user: Op) -> None:
        self.outsiders[value] = data if value.is_parameter else data.to("cpu", copy=True)
        entry = self.reference.inputs.get(value.path)
        if entry is not None and entry.data.shape == data.shape:
            self.twins[value] = _tied(data.cpu(), entry, Tie.SAME_OP)

    def made(self, value: Value, data: Tensor, op: Op) -> None:
        mine = data.cpu()
        if only_passes_on(op, value):
            if (before := self._twin_of(op.inputs[0])) is not None:
                self.twins[value] = _tied(mine, before.entry, before.tie, before.layout)
            return
        twin = self._by_structure(mine, op, value)
        if twin is None or (self._jumps(twin, op, value) and op.spec.role != "view"):
            twin = self._by_value(mine, op, twin)
        if twin is None:
            return
        self.twins[value] = twin
        self._tie_operands(op, twin, has_jumped=self._jumps(twin, op, value))
        if twin.tie is not Tie.SAME_OP or self._jumps(twin, op, value):
            twin.factor = self._factor(mine, twin)
        earlier = self._takers.get(twin.entry)
        if earlier is not None and earlier.tie is Tie.VALUE and twin.error < earlier.error / 2:
            earlier.tie = Tie.GUESS  # it was only a step on the way to that
        if twin.tie is not Tie.GUESS:
            self._takers[twin.entry] = twin
            twin.entry.is_taken, self._position = True, twin.entry.position

    def got(self, value: Value, gradient: Tensor) -> None:
        twin = self.twins.get(value)
        if twin is None:
            return
        if twin.entry.gradient is None:
            twin.gradient_error = float(gradient.any())
            return
        mine, theirs = gradient.cpu(), twin.layout(twin.entry.gradient)
        twin.gradient_error = distance.error(mine, theirs, self._least_gradient(twin.entry))
        if twin.gradient_error > JUMP * distance.precision_of(mine.dtype):
            twin.gradient_factor = distance.factor_between(mine, theirs, twin.gradient_error)

    def _twin_of(self, value: Value) -> Twin | None:
        """A weight has none until it is used, or is looked for here by its values."""
        if value not in self.twins and (data := self.outsiders.get(value)) is not None:
            own = data.cpu()
            if own.numel() > 1 and own.min() != own.max():
                found = _nearest(own, self.reference.like(own, self._position))
                rounding = max(map(distance.precision_of, (own.dtype, found.entry.data.dtype))) if found else 0
                if found is not None and found.error <= rounding:
                    self.twins[value] = found
        return self.twins.get(value)

    def _by_structure(self, mine: Tensor, op: Op, value: Value) -> Twin | None:
        """The result of the same op on the same operands. One in the same module goes before a somewhat nearer one."""
        operands, slot = operands_of(op), op.outputs.index(value)
        twins = [self.twins.get(operand) for operand in operands]
        options = self.reference.in_module(path_of(op), op.spec.name)
        for twin in filter(None, twins):
            options += self.reference.users_of(twin.entry, op.spec.name)
        best = None
        for entry in dict.fromkeys(options):
            is_alike = entry.data.shape == mine.shape and entry.op.outputs.index(entry.value) == slot
            if is_alike and len(entry.operands) == len(operands) and all(map(_fits, operands, twins, entry.operands)):
                found = _tied(mine, entry, Tie.SAME_OP)
                best = found if best is None or found.error < best.error / JUMP else best
                if not self._jumps(best, op, value):
                    break
        return best

    def _by_value(self, mine: Tensor, op: Op, known: Twin | None) -> Twin | None:
        """The nearest in any layout, or failing that what the reference makes next from the same operands."""
        reference, given = self.reference, [twin for twin in map(self._twin_of, operands_of(op)) if twin]
        alike = reference.like(mine, self._position, reference.stages_before(self._position, mine))
        if known is not None:  # an op that does too little is still that op, and nothing that came before it
            found = _nearest(mine, [entry for entry in alike if entry.position > known.entry.position])
            return found if found is not None and found.error < known.error / (JUMP * JUMP) else known
        sequels = self._sequels(mine, op, given)
        stages = [stage for twin in given for stage in reference.stages_after(twin.entry, mine)]
        found = _nearest(mine, [*sequels[:2], *alike, *stages])
        found = found if found is not None and found.error < NEAR else None
        if not sequels or (found is not None and self._is_plain(mine, op, found)):
            return found
        sequel = _tied(mine, sequels[0], Tie.ROLE if _shares_a_weight(op, sequels[0], given) else Tie.GUESS)
        return found if found is not None and op.spec.role != "view" and found.error < JUMP * sequel.error else sequel

    def _sequels(self, mine: Tensor, op: Op, given: Sequence[Twin]) -> list[Entry]:
        """The likeliest first."""
        if op.spec.role == "view":
            views = (view for twin in given[:1] for view in self.reference.views_of(twin.entry))
            return [view for view in views if view.data.shape == mine.shape]
        users = (
            user for twin in given for name in (op.spec.name, "") for user in self.reference.users_of(twin.entry, name)
        )
        fitting = [user for user in dict.fromkeys(users) if user.data.numel() == mine.numel()]
        return sorted(
            fitting, key=lambda user: (not _shares_a_weight(op, user, given), user.op.spec.name != op.spec.name)
        )

    def _is_plain(self, mine: Tensor, op: Op, found: Twin) -> bool:
        """Whether it is a match but for rounding. A wrong transpose is one too, in some other layout."""
        if op.spec.role == "view":
            return _tied(mine, found.entry, found.tie).error == found.error
        return found.error <= JUMP * max(self._given_error(op), _rounding(mine, found))

    def _tie_operands(self, op: Op, twin: Twin, *, has_jumped: bool) -> None:
        """The use of a weight shows which of the reference's it stands for, and that an operand was guessed rightly."""
        for value, other in self._operand_pairs(op, twin):
            before = self.twins.get(value)
            if other is not None and value in self.outsiders and value.path is None and (has_jumped or not before):
                is_turned = _is_transposed_in(op, value) != _is_transposed_in(twin.entry.op, other.value)
                if self._tie_weight(value, other, Tensor.t if is_turned else Tensor.detach):
                    twin.tie = max(twin.tie, Tie.ROLE)
            elif before is not None and twin.tie is Tie.SAME_OP:
                before.tie = max(before.tie, Tie.ROLE)

    def _operand_pairs(self, op: Op, twin: Twin) -> list[tuple[Value, Entry | None]]:
        """Of two ops that aren't the same, only weights can be paired, and only where each has one plain use."""
        operands, entry = operands_of(op), twin.entry
        if twin.tie is Tie.SAME_OP:
            return list(zip(operands, entry.operands, strict=True))
        if not _use_weights_alike(op, entry.op):
            return []
        weights = [value for value in operands if value.is_parameter and value in self.outsiders]
        theirs = [each for each in entry.operands if each and each.value.is_parameter]
        pairs = ((value, [each for each in theirs if each.data.numel() == math.prod(value.shape)]) for value in weights)
        return [(value, alike[0]) for value, alike in pairs if len(alike) == 1]

    def _tie_weight(self, value: Value, entry: Entry, layout: Layout) -> bool:
        mine = self.outsiders[value].cpu()
        if layout(entry.data).shape != mine.shape:
            return False
        twin = self.twins[value] = _tied(mine, entry, Tie.SAME_OP, layout)
        twin.factor = self._factor(mine, twin)
        return True

    def _given_error(self, op: Op) -> float:
        twins = filter(None, map(self.twins.get, operands_of(op)))
        return max((twin.error for twin in twins if twin.tie is not Tie.GUESS), default=0)

    def _jumps(self, twin: Twin, op: Op, value: Value) -> bool:
        rounding = max(distance.precision_of(value.dtype), distance.precision_of(twin.entry.data.dtype))
        return twin.error > JUMP * max(self._given_error(op), rounding)

    def _factor(self, mine: Tensor, twin: Twin) -> float | None:
        if twin.error <= _rounding(mine, twin):
            return None
        factor = distance.factor_between(mine, twin.layout(twin.entry.data.cpu()), twin.error)
        if factor is not None and twin.entry.stage:
            twin.tie = max(twin.tie, Tie.ROLE)
        return factor

    def _least_gradient(self, entry: Entry) -> float:
        """A bias before a norm or a softmax has none but for rounding, so it is measured against its weight's."""
        beside = map(self.reference.entries.get, entry.op.inputs if entry.value.is_parameter else ())
        gradients = (each.gradient for each in beside if each and each.value.is_parameter)
        return max((distance.root_mean_square(gradient) for gradient in gradients if gradient is not None), default=0)


def _fits(operand: Value, twin: Twin | None, theirs: Entry | None) -> bool:
    """Any weight fits another, as it may be the one that is wrong."""
    if operand.op == OUTSIDE and operand.path is None:
        return theirs is None or (theirs.is_outsider and theirs.value.path is None)
    return twin is not None and twin.entry is theirs and operand.shape == theirs.value.shape


def _use_weights_alike(op: Op, other: Op) -> bool:
    return op.spec.name == other.spec.name or {op.spec.name, other.spec.name} <= _PRODUCTS


def _is_transposed_in(op: Op, weight: Value) -> bool:
    """As against `x @ weight`."""
    is_on_the_left = op.spec.name in _PRODUCTS and op.inputs[-1] is not weight
    return len(weight.shape) == 2 and (op.spec.name == "linear" or is_on_the_left)


def _shares_a_weight(op: Op, entry: Entry, given: Iterable[Twin]) -> bool:
    weights = (twin.entry for twin in given if twin.entry.value.is_parameter)
    return _use_weights_alike(op, entry.op) and any(weight in entry.operands for weight in weights)


def _rounding(mine: Tensor, twin: Twin) -> float:
    return max(distance.precision_of(mine.dtype), distance.precision_of(twin.entry.data.dtype))


def _tied(mine: Tensor, entry: Entry, tie: Tie, layout: Layout | None = None) -> Twin:
    layout = layout or distance.as_shaped(mine.shape)
    return Twin(entry, distance.error(mine, layout(entry.data.cpu())), layout, tie)


def _nearest(mine: Tensor, entries: Iterable[Entry]) -> Twin | None:
    """Of those that are as near as the nearest but for rounding, the first."""
    best: Twin | None = None
    for entry in dict.fromkeys(entries):
        if (mine.dtype is torch.bool) != (entry.data.dtype is torch.bool):
            continue
        for layout in distance.layouts(mine.shape, entry.data.shape):
            found = _tied(mine, entry, Tie.VALUE, layout)
            best = found if best is None or found.error < 0.8 * best.error else best
            if found.error < NEAR:
                break
        if best is not None and best.error <= _rounding(mine, best):
            break
    return best

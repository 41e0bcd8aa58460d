"""Finding, for each of the candidate's tensors as it is made, the reference's that it should equal."""

import enum
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.comparing import distance
from fxdebug.comparing.distance import NEAR, Layout
from fxdebug.comparing.listening import Listener
from fxdebug.comparing.op_traits import have_one_setting, only_passes_on, operands_of, path_of
from fxdebug.comparing.reference import Entry, Reference
from fxdebug.schema import ops

_PRODUCTS = ops.words("linear matmul mm addmm")

_SAME_NUMBERS = 1e-4  # the distance of two fingerprints, up to which only the order of the elements differs

JUMP = 4  # times the error that an op was given

Key = tuple[object, ...]  # a tensor's place in one side's run, which is the same in its other runs


class Basis(enum.IntEnum):
    """Why two tensors are taken for the same, from the weakest reason to the strongest."""

    GUESS = enum.auto()  # both are computed from the same tensor, and nothing more is known
    VALUE = enum.auto()  # they are nearly equal
    ROLE = enum.auto()  # they come from the same weight, or go into the same op
    SAME_OP = enum.auto()  # one op made both, from tensors that match


@dataclass
class Match:
    """The reference's tensor that one of the candidate's should equal."""

    entry: Entry
    error: float
    layout: Layout
    basis: Basis
    factor: float | None = None  # by which mine is a multiple of it
    strays: distance.Strays | None = None  # if all other elements agree
    gradient_error: float | None = None
    gradient_factor: float | None = None

    @property
    def theirs(self) -> Tensor:
        return self.layout(self.entry.data.cpu())


class Matcher(Listener):
    def __init__(self, reference: Reference, finest: float = 0) -> None:
        """No dtype counts as more precise than `finest`."""
        self.reference, self.finest = reference, finest
        self.keys: dict[Value, Key] = {}
        self.matched_outsiders: set[Entry] = set()
        self._counts: Counter[Key] = Counter()
        self.matches: dict[Value, Match] = {}
        self.outsiders: dict[Value, Tensor] = {}
        self._latest_match: dict[Entry, Match] = {}
        self._position = 0  # of the latest sure match

    def on_outsider(self, value: Value, data: Tensor, user: Op) -> None:
        self._give_key(value, user, "operand")
        self.outsiders[value] = data if value.is_parameter else data.to("cpu", copy=True)
        entry = self.reference.inputs.get(value.path)
        if entry is not None and entry.data.shape == data.shape:
            self._match_outsider(value, _measure(data.cpu(), entry, Basis.SAME_OP))

    def on_result(self, value: Value, data: Tensor, op: Op) -> Tensor | None:
        self._give_key(value, op, "copy" if only_passes_on(op, value) else "result")
        self._match_result(value, data.cpu(), op)
        return None

    def on_gradient(self, value: Value, gradient: Tensor) -> None:
        match = self.matches.get(value)
        if match is None:
            return
        if match.entry.gradient is None:
            match.gradient_error = float(gradient.any())
            return
        mine, theirs = gradient.cpu(), match.layout(match.entry.gradient)
        match.gradient_error = distance.error(mine, theirs, self._least_gradient(match.entry))
        if match.gradient_error > JUMP * distance.precision_of(mine.dtype):
            match.gradient_factor = distance.factor_between(mine, theirs, match.gradient_error)

    def sure_errors(self) -> dict[Value, float]:
        """The error of each value whose match is no mere guess."""
        return {value: match.error for value, match in self.matches.items() if match.basis is not Basis.GUESS}

    def given_error(self, op: Op) -> float:
        """The largest among the op's operands."""
        matches = filter(None, map(self.matches.get, operands_of(op)))
        return max((match.error for match in matches if match.basis is not Basis.GUESS), default=0)

    def _give_key(self, value: Value, op: Op, role: str) -> None:
        kind = path_of(op), op.spec.name, role
        self._counts[kind] += 1
        self.keys[value] = (*kind, self._counts[kind])

    def _match_outsider(self, value: Value, match: Match) -> None:
        self.matches[value] = match
        self.matched_outsiders.add(match.entry)

    def _match_result(self, value: Value, mine: Tensor, op: Op) -> None:
        if only_passes_on(op, value):
            if (before := self._match_of(op.inputs[0])) is not None:
                self.matches[value] = _measure(mine, before.entry, before.basis, before.layout)
            return
        match = self._by_structure(mine, op, value)
        if match is None or (self._jumps(match, op, value) and op.spec.role != "view"):
            match = self._by_value(mine, op, match)
        if match is None:
            return
        self.matches[value] = match
        self._match_operands(op, match, has_jumped=self._jumps(match, op, value))
        if match.basis is not Basis.SAME_OP or self._jumps(match, op, value):
            match.factor = self._factor(mine, match)
        earlier = self._latest_match.get(match.entry)
        if earlier is not None and earlier.basis is Basis.VALUE and match.error < earlier.error / 2:
            earlier.basis = Basis.GUESS  # it was only a step on the way to that
        if match.basis is not Basis.GUESS:
            self._latest_match[match.entry] = match
            match.entry.is_taken = True
            self._position = match.entry.position

    def _match_of(self, value: Value) -> Match | None:
        """The value's match. A weight that has none yet is looked for by its values."""
        if value not in self.matches and value in self.outsiders:
            own = self.outsiders[value].cpu()
            if own.numel() > 1 and own.min() != own.max():
                found = _nearest(own, self.reference.like(own, self._position))
                if found is not None and found.error <= _rounding(own, found):
                    self._match_outsider(value, found)
        return self.matches.get(value)

    def _by_structure(self, mine: Tensor, op: Op, value: Value) -> Match | None:
        """The result of the same op on the same operands. One in the same module goes before a somewhat nearer one."""
        operands, slot = operands_of(op), op.outputs.index(value)
        matches = [self.matches.get(operand) for operand in operands]
        options = self.reference.in_module(path_of(op), op.spec.name)
        for match in filter(None, matches):
            options += self.reference.users_of(match.entry, op.spec.name)
        best = None
        for entry in dict.fromkeys(options):
            is_alike = entry.data.shape == mine.shape and entry.op.outputs.index(entry.value) == slot
            if is_alike and len(entry.operands) == len(operands) and all(map(_fits, operands, matches, entry.operands)):
                found = _measure(mine, entry, Basis.SAME_OP)
                if best is None or found.error < best.error / JUMP:
                    best = found
                if not self._jumps(best, op, value):
                    break
        return best

    def _by_value(self, mine: Tensor, op: Op, known: Match | None) -> Match | None:
        """The nearest in any layout, or failing that what the reference makes next from the same operands."""
        reference = self.reference
        given = [match for match in map(self._match_of, operands_of(op)) if match]
        alike = reference.like(mine, self._position, reference.stages_before(self._position, mine))
        if known is not None:  # an op that does too little is still that op, and nothing that came before it
            found = _nearest(mine, [entry for entry in alike if entry.position > known.entry.position])
            return found if found is not None and found.error < known.error / (JUMP * JUMP) else known
        successors = self._successors(mine, op, given)
        stages = [stage for match in given for stage in reference.stages_after(match.entry, mine)]
        stages = [stage for stage in stages if stage.op.spec.name != op.spec.name]  # a fused norm is no step of one
        found = _nearest(mine, [*successors[:2], *alike, *stages])
        if found is not None and found.error >= NEAR:
            found = None
        if found is not None and self._is_plain(mine, op, found):
            return found
        if (skipping := self._after_skipped_ops(mine, op)) is not None:
            return found if found is not None and found.error < skipping.error / JUMP else skipping
        if not successors:
            return found or _in_another_order(mine, op, alike)
        basis = Basis.ROLE if _shares_a_weight(op, successors[0], given) else Basis.GUESS
        successor = _measure(mine, successors[0], basis)
        if found is not None and op.spec.role != "view" and found.error < JUMP * successor.error:
            return found
        return successor

    def _after_skipped_ops(self, mine: Tensor, op: Op) -> Match | None:
        """The same call in the reference, one of whose operands has been through more ops there."""
        operands = operands_of(op)
        matches = [self.matches.get(operand) for operand in operands]
        for match in matches:
            if match is None or match.basis is Basis.GUESS or op.spec.role == "view":
                continue
            for entry in self.reference.beyond(match.entry, op.spec.name):
                if entry.data.shape != mine.shape or len(entry.operands) != len(operands):
                    continue
                others = list(map(_fits, operands, matches, entry.operands)).count(False)
                if others == 1 and path_of(entry.op) == path_of(op) and have_one_setting(op, entry.op):
                    return _measure(mine, entry, Basis.ROLE)
        return None

    def _successors(self, mine: Tensor, op: Op, given: Sequence[Match]) -> list[Entry]:
        """What the reference makes next from the same operands, the likeliest first."""
        if op.spec.role == "view":
            views = self.reference.views_of(given[0].entry) if given else []
            return [view for view in views if view.data.shape == mine.shape]
        users = []
        for match in given:
            users += self.reference.users_of(match.entry, op.spec.name) + self.reference.users_of(match.entry)
        fitting = [user for user in dict.fromkeys(users) if user.data.numel() == mine.numel()]
        return sorted(
            fitting, key=lambda user: (not _shares_a_weight(op, user, given), user.op.spec.name != op.spec.name)
        )

    def _is_plain(self, mine: Tensor, op: Op, found: Match) -> bool:
        """Whether it is a match but for rounding. A wrong transpose is one too, in some other layout."""
        if op.spec.role == "view":
            return _measure(mine, found.entry, found.basis).error == found.error
        return found.error <= JUMP * max(self.given_error(op), _rounding(mine, found), self.finest)

    def _match_operands(self, op: Op, match: Match, *, has_jumped: bool) -> None:
        """Learn from a matched op which weights of the reference's its own stand for, and which guesses were right."""
        for value, other in self._operand_pairs(op, match):
            before = self.matches.get(value)
            is_a_weight = value in self.outsiders and value.path is None
            if other is not None and is_a_weight and (has_jumped or not before):
                is_turned = _is_transposed_in(op, value) != _is_transposed_in(match.entry.op, other.value)
                if self._match_weight(value, other, Tensor.t if is_turned else Tensor.detach):
                    match.basis = max(match.basis, Basis.ROLE)
            elif before is not None and match.basis is Basis.SAME_OP:
                before.basis = max(before.basis, Basis.ROLE)

    def _operand_pairs(self, op: Op, match: Match) -> list[tuple[Value, Entry | None]]:
        """Each operand with the reference's. Of two different ops, only weights with one plain use are paired."""
        operands, entry = operands_of(op), match.entry
        if match.basis is Basis.SAME_OP:
            return list(zip(operands, entry.operands, strict=True))
        if not _use_weights_alike(op, entry.op):
            return []
        weights = [value for value in operands if value.is_parameter and value in self.outsiders]
        theirs = [each for each in entry.operands if each and each.value.is_parameter]
        pairs: list[tuple[Value, Entry | None]] = []
        for weight in weights:
            alike = [each for each in theirs if each.data.numel() == math.prod(weight.shape)]
            if len(alike) == 1:
                pairs.append((weight, alike[0]))
        return pairs

    def _match_weight(self, value: Value, entry: Entry, layout: Layout) -> bool:
        mine = self.outsiders[value].cpu()
        if layout(entry.data).shape != mine.shape:
            return False
        match = _measure(mine, entry, Basis.SAME_OP, layout)
        self._match_outsider(value, match)
        match.factor = self._factor(mine, match)
        return True

    def _jumps(self, match: Match, op: Op, value: Value) -> bool:
        rounding = max(distance.precision_of(value.dtype), distance.precision_of(match.entry.data.dtype))
        return match.error > JUMP * max(self.given_error(op), rounding, self.finest)

    def _factor(self, mine: Tensor, match: Match) -> float | None:
        if match.error <= max(_rounding(mine, match), self.finest):
            return None
        factor = distance.factor_between(mine, match.theirs, match.error)
        if factor is not None and match.entry.stage:
            match.basis = max(match.basis, Basis.ROLE)
        return factor

    def _least_gradient(self, entry: Entry) -> float:
        """The size to measure a gradient against. A bias before a norm has only rounding, so its weight's counts."""
        if not entry.value.is_parameter:
            return 0
        beside = map(self.reference.entries.get, entry.op.inputs)
        gradients = (each.gradient for each in beside if each and each.value.is_parameter)
        return max((distance.root_mean_square(gradient) for gradient in gradients if gradient is not None), default=0)


def _fits(operand: Value, match: Match | None, theirs: Entry | None) -> bool:
    """Whether the operand can stand for the reference's. Any weight fits another, as it may be the wrong one."""
    if operand.op == OUTSIDE and operand.path is None:
        return theirs is None or (theirs.is_outsider and theirs.value.path is None)
    return match is not None and match.entry is theirs and operand.shape == theirs.value.shape


def _in_another_order(mine: Tensor, op: Op, alike: Iterable[Entry]) -> Match | None:
    """For a view: the result of an op such as `pixel_shuffle`, which has moved the same numbers to other places."""
    for entry in alike if op.spec.role == "view" else ():
        given = entry.operands[0] if entry.operands else None
        if given is None or entry.is_taken or entry.op.spec.role == "view" or entry.data.shape != mine.shape:
            continue
        prints = given.fingerprint, distance.fingerprint(mine)
        if given.data.shape != mine.shape and all(
            entry.fingerprint.distance(other) < _SAME_NUMBERS for other in prints
        ):
            return _measure(mine, entry, Basis.ROLE)
    return None


def _use_weights_alike(op: Op, other: Op) -> bool:
    return op.spec.name == other.spec.name or {op.spec.name, other.spec.name} <= _PRODUCTS


def _is_transposed_in(op: Op, weight: Value) -> bool:
    """Whether the op uses the weight's transpose, where `x @ weight` would use the weight."""
    is_on_the_left = op.spec.name in _PRODUCTS and op.inputs[-1] is not weight
    return len(weight.shape) == 2 and (op.spec.name == "linear" or is_on_the_left)


def _shares_a_weight(op: Op, entry: Entry, given: Iterable[Match]) -> bool:
    weights = (match.entry for match in given if match.entry.value.is_parameter)
    return _use_weights_alike(op, entry.op) and any(weight in entry.operands for weight in weights)


def _rounding(mine: Tensor, match: Match) -> float:
    return distance.coarser_precision(mine, match.entry.data)


def _measure(mine: Tensor, entry: Entry, basis: Basis, layout: Layout | None = None) -> Match:
    layout = layout or distance.as_shaped(mine.shape)
    return Match(entry, distance.error(mine, layout(entry.data.cpu())), layout, basis)


def _nearest(mine: Tensor, entries: Iterable[Entry]) -> Match | None:
    """The nearest of the entries, in any layout. Of several that are about as near, the first."""
    best: Match | None = None
    for entry in dict.fromkeys(entries):
        if (mine.dtype is torch.bool) != (entry.data.dtype is torch.bool):
            continue
        for layout in distance.layouts(mine.shape, entry.data.shape):
            found = _measure(mine, entry, Basis.VALUE, layout)
            if best is None or found.error < 0.8 * best.error:
                best = found
            if found.error < NEAR:
                break
        if best is not None and best.error <= _rounding(mine, best):
            break
    return best

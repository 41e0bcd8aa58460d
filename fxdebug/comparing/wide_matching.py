"""Matching in float64, where all that is left of rounding is that of stored tensors, constants and foreign kernels."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.comparing import distance
from fxdebug.comparing.listening import operands_of
from fxdebug.comparing.matching import Basis, Key, Match
from fxdebug.comparing.own_errors import OwnErrors, Replacing, is_within
from fxdebug.comparing.reference import Entry, Reference
from fxdebug.comparing.widening import Widening
from fxdebug.schema import ops

EXACT = 1e-11  # an error that is float64's own

_FLOAT32 = distance.precision_of(torch.float32)
_DIGITS = 16  # roundings of float32 by which a constant may be cut short, as 0.797885 is
_ENOUGH = 16  # elements, for an error that doesn't depend on the luck of the draw
_FARTHEST = 256  # tensors that are searched for the source of a rounding
_STEEP = 1e4  # times, by which a norm shrinks an error that is a mere factor
_DELIBERATE = 0.01  # an error that a rewrite may mean


class WideReplacing(Replacing):
    """Measures own errors in float64. `precision` is the coarsest of the real runs."""

    def __init__(
        self, reference: Reference, precision: float, widening: Widening, explained: Mapping[Key, float]
    ) -> None:
        """`explained` is the most that each error can be, going by the real runs. More than that comes of widening."""
        super().__init__(reference, precision, finest=min(precision, _FLOAT32))
        self.least = max(_DIGITS * self.finest, EXACT)
        self.coarsest_rounding = 0.0  # that any result was put down to
        self.put_down_to_storage: dict[Key, float] = {}  # errors that may be the rounding of `stored_sources`
        self.stored_sources: set[Value] = set()
        self._widening, self._explained = widening, explained
        self._makers: dict[Value, Op] = {}
        self._settled_entries: set[Entry] = set()

    def on_result(self, value: Value, data: Tensor, op: Op) -> Tensor | None:
        self._makers[value] = op
        others = super().on_result(value, data, op)
        if self.is_settled(value):
            self._settled_entries.add(self.matches[value].entry)
        return others

    def is_settled(self, value: Value) -> bool:
        """Whether it now is the reference's."""
        match = self.matches.get(value)
        return match is not None and match.basis is not Basis.GUESS and match.error <= EXACT

    def is_rounding(self, mine: Tensor, value: Value, match: Match) -> bool:
        if match.error <= (self.least if value.is_inexact else 0) or self.comes_of_widening(value, match):
            return True
        return self._is_within_stored(mine, value, match, counts_other_weights=False)

    def comes_of_widening(self, value: Value, match: Match) -> bool:
        return value.is_inexact and match.error > self._explained.get(self.keys[value], 1e9)

    def is_other_weight(self, value: Value) -> bool:
        """Whether a stored tensor stands for one of the reference's, and is no rounding of that."""
        match = self.matches.get(value)
        if value.op != OUTSIDE or match is None or not match.error:
            return False
        return not distance.is_a_rounding_of(self.outsiders[value].cpu(), match.theirs)

    def _is_within_stored(self, mine: Tensor, value: Value, match: Match, *, counts_other_weights: bool) -> bool:
        """Whether the error may be the rounding of a kernel, or of a stored tensor that only one side has."""
        sources = {**dict(self._own_sources(value, counts_other_weights)), **dict(self._their_sources(match.entry))}
        precision = max(sources.values(), default=0)
        if not (precision and is_within(mine, match, precision)):
            return False
        self.coarsest_rounding = max(self.coarsest_rounding, precision)
        coarsest = [source for source, own in sources.items() if own == precision]
        can_be_shaken = precision > self.finest and all(isinstance(source, Value) for source in coarsest)
        if can_be_shaken and mine.numel() >= _ENOUGH and match.error > distance.tolerance_for(self.finest):
            self.put_down_to_storage[self.keys[value]] = match.error
            self.stored_sources.update(source for source in coarsest if isinstance(source, Value))
        return True

    def _own_sources(self, result: Value, counts_other_weights: bool) -> Iterator[tuple[Culprit, float]]:
        """The stored tensors and the ops since the last settled results, each with the rounding that it brings."""
        waiting, seen = [result], {result}
        for value in waiting:
            if value in self.outsiders and (counts_other_weights or not self.is_other_weight(value)):
                yield value, _stored_precision(self.outsiders[value])
            if value in self._makers and len(waiting) < _FARTHEST:
                yield self._makers[value], self._kernel_precision(self._makers[value])
                new = [each for each in operands_of(self._makers[value]) if not (each in seen or self.is_settled(each))]
                waiting += new
                seen.update(new)

    def _their_sources(self, result: Entry) -> Iterator[tuple[Culprit, float]]:
        waiting, seen = [result], {result}
        for entry in waiting:
            if entry.is_outsider and entry not in self.matched_outsiders:
                yield entry.value, _stored_precision(entry.data)
            if not entry.is_outsider and len(waiting) < _FARTHEST:
                yield entry.op, self._kernel_precision(entry.op)
                operands = self.reference.entries[entry.value].operands if entry.stage else entry.operands
                new = [each for each in operands if each and not (each in seen or each in self._settled_entries)]
                waiting += new
                seen.update(new)

    def _kernel_precision(self, op: Op) -> float:
        """A kernel may round as in the real run. A custom Function is widened, unless it launches one."""
        if not op.spec.hides_kernels:
            return 0
        is_widened = op.spec.target.endswith(".apply") and not self._widening.foreign_calls
        return self.finest if is_widened else self.precision


class Settling(WideReplacing):
    """Replaces only what rounding explains, or what has been made up for. What is left is carried to the outputs."""

    def __init__(self, first: OwnErrors, unexplained: Collection[Key], *args: Any) -> None:
        """`first` are from the run in which all was replaced. The `unexplained` errors are known to be no rounding."""
        super().__init__(*args)
        self._first, self._unexplained = first, unexplained

    def is_rounding(self, mine: Tensor, value: Value, match: Match) -> bool:
        own = self._first.get(self.keys[value])
        if self.keys[value] in self._unexplained:
            return False
        if own is None:
            return super().is_rounding(mine, value, match)
        if match.error <= EXACT or self.comes_of_widening(value, match):
            return True
        if not own.is_wrong and match.error <= 2 * own.error:
            return True
        if match.error < own.error / 2 or self._undoes_a_factor(value, match):
            is_fine = match.error <= distance.tolerance_for(self.finest)
            return is_fine or self._is_within_stored(mine, value, match, counts_other_weights=True)
        return False

    def replaces(self, value: Value, op: Op, match: Match, *, is_wrong: bool) -> bool:
        return not is_wrong

    def _undoes_a_factor(self, value: Value, match: Match) -> bool:
        """Whether a norm has taken out a scale or a shift, as it does but for its eps."""
        op = self._makers[value]
        given = self.given_error(op)
        return op.spec.name in ops.NORMS | {"normalize"} and given > max(_DELIBERATE, _STEEP * match.error)


class Repeating(WideReplacing):
    """Replaces what an earlier run has replaced."""

    def __init__(self, earlier: OwnErrors, *args: Any) -> None:
        super().__init__(*args)
        self._earlier = earlier

    def is_rounding(self, mine: Tensor, value: Value, match: Match) -> bool:
        return True

    def replaces(self, value: Value, op: Op, match: Match, *, is_wrong: bool) -> bool:
        return self.keys[value] in self._earlier and self._earlier[self.keys[value]].is_replaced


def _stored_precision(data: Tensor) -> float:
    """Ones and zeros, as in a new norm or a mask, have lost nothing."""
    is_exact = not data.is_floating_point() or bool(((data == 0) | (data == 1) | (data < -1e4)).all())
    return 0 if is_exact else distance.precision_of(data.dtype)

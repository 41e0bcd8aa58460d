"""Matching in float64, where all that is left of rounding is that of stored tensors, constants and foreign kernels."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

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
        """Whether the error is the rounding of a kernel, or of a stored tensor that only one side has."""
        sources = [*self._own_roundings(value, counts_other_weights), *self._their_roundings(match.entry)]
        precision = max(sources, default=0)
        is_explained = precision > 0 and is_within(mine, match, precision)
        if is_explained:
            self.coarsest_rounding = max(self.coarsest_rounding, precision)
        return is_explained

    def _own_roundings(self, result: Value, counts_other_weights: bool) -> Iterator[float]:
        waiting, seen = [result], {result}
        for value in waiting:
            if value in self.outsiders and (counts_other_weights or not self.is_other_weight(value)):
                yield _stored_precision(self.outsiders[value])
            if value in self._makers and len(waiting) < _FARTHEST:
                yield self._kernel_precision(self._makers[value])
                new = [each for each in operands_of(self._makers[value]) if not (each in seen or self.is_settled(each))]
                waiting += new
                seen.update(new)

    def _their_roundings(self, result: Entry) -> Iterator[float]:
        waiting, seen = [result], {result}
        for entry in waiting:
            if entry.is_outsider and entry not in self.matched_outsiders:
                yield _stored_precision(entry.data)
            if not entry.is_outsider and len(waiting) < _FARTHEST:
                yield self._kernel_precision(entry.op)
                new = [each for each in entry.operands if each and not (each in seen or each in self._settled_entries)]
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

    first: OwnErrors  # from the run in which everything was replaced

    def is_rounding(self, mine: Tensor, value: Value, match: Match) -> bool:
        own = self.first.get(self.keys[value])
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


def _stored_precision(data: Tensor) -> float:
    """Ones and zeros, as in a new norm or a mask, have lost nothing."""
    is_exact = not data.is_floating_point() or bool(((data == 0) | (data == 1) | (data < -1e4)).all())
    return 0 if is_exact else distance.precision_of(data.dtype)

"""Matching in float64, where all that is left of rounding is that of stored tensors, constants and foreign kernels."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import OUTSIDE, Op, Value
from fxdebug.comparing import distance
from fxdebug.comparing.matching import JUMP, Basis, Key, Match, Matcher
from fxdebug.comparing.op_traits import operands_of
from fxdebug.comparing.own_errors import OwnError, OwnErrors, Replacing, allowance_at, is_within
from fxdebug.comparing.reference import Entry, Reference
from fxdebug.comparing.widening import Widening
from fxdebug.schema import ops

Sources = dict[Culprit, float]  # of rounding, each with its precision

EXACT = 1e-11  # an error that is float64's own

_DIGITS = 16  # roundings of float32 by which a constant may be cut short, as 0.797885 is
_ENOUGH = 16  # elements, for an error that doesn't depend on the luck of the draw
_FARTHEST = 256  # tensors that are searched for the source of a rounding
_CARRIED = 1.5  # times, by which a difference can shrink without having been made up for
_NORMS = ops.NORMS | {"normalize"}
_STEEP = 1e4  # times, by which a norm shrinks an error that is a mere factor
_DELIBERATE = 0.01  # an error that a rewrite may mean


class WideReplacing(Replacing):
    """Measures own errors in float64. `precision` is the coarsest of the real runs."""

    def __init__(self, reference: Reference, real: Matcher, precision: float, widening: Widening) -> None:
        super().__init__(reference, real, precision, finest=min(precision, distance.FLOAT32))
        self.least = max(_DIGITS * self.finest, EXACT)
        self.coarsest_rounding = 0.0  # that any result was put down to
        self.put_down_to_storage: dict[Key, float] = {}  # errors that may be the rounding of `stored_sources`
        self.stored_sources: set[Value] = set()
        self._widening = widening
        self._are_roundings: dict[tuple[Value, Entry], bool] = {}
        self._stored_precision = functools.cache(_stored_precision)  # a tensor is its own key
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
        if match.error <= (self.least if value.is_inexact else 0):
            return True
        return self._put_down_to(self._sources(value, match, counts_other_weights=False), mine, value, match)

    def is_other_weight(self, value: Value) -> bool:
        """Whether a stored tensor stands for one of the reference's, and is no rounding of that."""
        match = self.matches.get(value)
        if value.op != OUTSIDE or match is None or not match.error:
            return False
        if (value, match.entry) not in self._are_roundings:
            is_rounding = distance.is_a_rounding_of(self.outsiders[value].cpu(), match.theirs)
            self._are_roundings[value, match.entry] = is_rounding
        return not self._are_roundings[value, match.entry]

    def _put_down_to(self, sources: Sources, mine: Tensor, value: Value, match: Match) -> bool:
        """Whether the error may be the sources' rounding. Unless it is slight, a run with them shaken is to confirm."""
        precision = max(sources.values(), default=0)
        if not (precision and is_within(mine, match, precision)):
            return False
        self.coarsest_rounding = max(self.coarsest_rounding, precision)
        if match.error > distance.tolerance_for(self.finest):
            self._note_for_shaking(sources, mine, value, match)
        return True

    def _note_for_shaking(self, sources: Sources, mine: Tensor, value: Value, match: Match) -> None:
        precision = max(sources.values(), default=0)
        are_stored = all(isinstance(source, Value) for source, own in sources.items() if own == precision)
        if precision and are_stored and mine.numel() >= _ENOUGH and match.error <= allowance_at(precision):
            self.put_down_to_storage[self.keys[value]] = match.error
            self.stored_sources.update(source for source, own in sources.items() if own and isinstance(source, Value))

    def _sources(self, result: Value, match: Match, *, counts_other_weights: bool) -> Sources:
        """The stored tensors and the ops since each side's last settled results, with the rounding that each brings."""
        sources = dict(self._their_sources(match.entry))
        for value in self._unsettled_before(result):
            if value in self._makers:
                sources[self._makers[value]] = self._kernel_precision(self._makers[value])
            elif value in self.outsiders and (counts_other_weights or not self.is_other_weight(value)):
                sources[value] = self._stored_precision(self.outsiders[value])
        return sources

    def _unsettled_before(self, result: Value) -> list[Value]:
        found, seen = [result], {result}
        for value in found:
            if value in self._makers and len(found) < _FARTHEST:
                new = [each for each in operands_of(self._makers[value]) if not (each in seen or self.is_settled(each))]
                found += new
                seen.update(new)
        return found

    def _their_sources(self, result: Entry) -> Iterator[tuple[Culprit, float]]:
        waiting, seen = [result], {result}
        for entry in waiting:
            if entry.is_outsider and entry not in self.matched_outsiders:
                yield entry.value, self._precision_of_theirs(entry.data)
            if not entry.is_outsider and len(waiting) < _FARTHEST:
                yield entry.op, self._kernel_precision(entry.op)
                operands = self.reference.entries[entry.value].operands if entry.stage else entry.operands
                new = [each for each in operands if each and not (each in seen or each in self._settled_entries)]
                waiting += new
                seen.update(new)

    def _precision_of_theirs(self, data: Tensor) -> float:
        """Ones that the candidate lacks may be folded into a weight, and the little they do lost in its rounding."""
        if self._stored_precision(data) or not data.is_floating_point() or data.ndim != 1:
            return self._stored_precision(data)
        alike = (own for own in self.outsiders.values() if own.shape == data.shape)
        is_shared = any(torch.equal(own.to(data), data) for own in alike)
        return 0 if is_shared else distance.precision_of(data.dtype)

    def _kernel_precision(self, op: Op) -> float:
        """A kernel may round as in the real run. A custom Function is widened, unless it launches one."""
        if not op.spec.hides_kernels:
            return 0
        is_widened = op.spec.target.endswith(".apply") and not self._widening.foreign_calls
        return self.finest if is_widened else self.precision


class Settling(WideReplacing):
    """Replaces only what rounding explains, or what has been made up for. What is left is carried to the outputs."""

    def __init__(
        self, first: OwnErrors, most: Mapping[Key, float], shown: Mapping[Key, bool] | None, *args: Any
    ) -> None:
        """`first` are from the run in which all was replaced. Going by the real runs, no error is above its `most`.

        `shown` says which errors are rounding, once a run with the weights shaken has shown that.
        """
        super().__init__(*args)
        self._first, self._most, self._shown = first, most, shown

    def is_rounding(self, mine: Tensor, value: Value, match: Match) -> bool:
        key = self.keys[value]
        own = self._first.get(key)
        if self._shown is not None and not self._shown.get(key, True):
            return False
        comes_of_widening = value.is_inexact and match.error > self._most.get(key, math.inf)
        if match.error <= EXACT or comes_of_widening:
            return True
        if own is None:
            return super().is_rounding(mine, value, match)
        if not own.is_wrong and match.error <= 2 * own.error:
            return True
        if not value.is_inexact or match.error > allowance_at(self.precision):
            return False
        return self._is_made_up_for(mine, value, match, own) or self._cancels(mine, value, match)

    def replaces(self, value: Value, op: Op, match: Match, *, is_wrong: bool) -> bool:
        return not is_wrong

    def _is_made_up_for(self, mine: Tensor, value: Value, match: Match, own: OwnError) -> bool:
        """Whether a difference ends here but for rounding, because this op differs in the opposite way."""
        given = self.given_error(self._makers[value])
        undoes_a_factor = self._makers[value].spec.name in _NORMS and given > max(_DELIBERATE, _STEEP * match.error)
        if not (match.error < own.error / 2 or undoes_a_factor) or self._carries_a_small_difference(value, match):
            return False
        if match.error <= distance.tolerance_for(self.finest):
            return True
        return self._put_down_to(self._sources(value, match, counts_other_weights=True), mine, value, match)

    def _cancels(self, mine: Tensor, value: Value, match: Match) -> bool:
        """Whether a difference ends in an op that is the reference's, as queries times 3 and keys over 3 do.

        The op may just as well drown it. So it counts only once shaking the weights has shown the rest to be rounding.
        """
        if self._shown is not None:
            is_shown = self.keys[value] in self._shown and not self._carries_a_small_difference(value, match)
            return is_shown and self._put_down_to(
                self._sources(value, match, counts_other_weights=True), mine, value, match
            )
        if match.error < self.given_error(self._makers[value]) / 2:
            sources = self._sources(value, match, counts_other_weights=True)
            weights = [source for source in sources if isinstance(source, Value) and self.is_other_weight(source)]
            # A weight that is off by hardly more than its rounding was not rewritten on purpose.
            if not weights or any(self.matches[weight].error > JUMP * sources[weight] for weight in weights):
                self._note_for_shaking(sources, mine, value, match)
        return False

    def _carries_a_small_difference(self, result: Value, match: Match) -> bool:
        """Whether an earlier difference arrives that is no larger than this error, and so was not made up for."""
        for value in self._unsettled_before(result)[1:]:
            before, own = self.own_errors.get(self.keys.get(value, ())), self._first.get(self.keys.get(value, ()))
            is_carried = before is not None and before.is_wrong and own is not None and not own.is_wrong
            if is_carried and self.matches[value].error <= _CARRIED * match.error:
                return True
        return False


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

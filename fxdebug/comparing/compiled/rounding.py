"""Whether two calls of the same function came out alike but for rounding."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from fxdebug.capture.tape import Tape
from fxdebug.comparing import distance, results
from fxdebug.comparing.compiled.outcomes import OtherRounding, Outcome
from fxdebug.comparing.gradients import KINKED
from fxdebug.comparing.results import Place, Result, Results
from fxdebug.schema.data import Phase

FEW = 64  # elements, among which a call's rounding may be small by luck
_MARGIN = 4  # times the difference that rounding has been seen to make
_TRIES = 8  # with other roundings


class Difference(NamedTuple):
    """Between two outcomes, at the result where it is worst for its tolerance."""

    kind: Literal["mismatch", "nonfinite", "exception"]
    phase: Phase
    place: Place | None = None
    error: float = math.inf
    tolerance: float = 0

    @property
    def is_fault(self) -> bool:
        return self.kind != "mismatch" or self.error > self.tolerance


@dataclass(frozen=True)
class Rounding:
    """What a compiler may change in a model's results."""

    precision: float  # of its coarsest result
    has_kinks: bool  # at which a rounding can change an element's whole gradient
    given: float | None = None  # the user's own tolerance

    @classmethod
    def of(cls, tape: Tape, given: float | None) -> "Rounding":
        values = [value for op in tape.ops for value in op.outputs]
        precision = max((distance.precision_of(value.dtype) for value in values), default=0)
        if torch.get_float32_matmul_precision() != "highest" and any(value.device.type != "cpu" for value in values):
            precision = max(precision, torch.finfo(torch.float16).eps)
        return cls(precision, any(op.spec.name in KINKED for op in tape.ops), given)

    @property
    def can_drown_a_fault(self) -> bool:
        return self.given is None and self.precision > distance.FLOAT32

    def in_float64(self) -> "Rounding":
        """For runs in float64, of graphs whose constants were rounded to float32."""
        return Rounding(distance.FLOAT32, has_kinks=self.has_kinks)

    def least_tolerance(self, elements: int) -> float:
        if self.precision > distance.FLOAT32 and elements >= FEW:
            return self.precision  # the eager call's own rounding says the rest
        return distance.tolerance_for(self.precision)


class Baseline:
    """Code that counts as right, for other code to be held against."""

    def __init__(self, run: Callable[..., Outcome], rounding: Rounding) -> None:
        """`run` takes the `is_wide` or the `mode` of `outcome_of`."""
        self._run, self._rounding = run, rounding
        self.outcome = run()

    def difference(self, mine: Outcome) -> Difference:
        """How far rounding can take each result is measured only if some result is far off."""
        if mine.error is not None:
            return Difference("exception", "backward" if mine.has_returned else "forward")
        found = self._differences(mine.results, {})
        is_tight = self._rounding.can_drown_a_fault and any(each.error for each in found)
        if self._rounding.given is None and (is_tight or any(each.is_fault for each in found)):
            found = self._differences(mine.results, self._own_rounding)
            if any(each.is_fault for each in found):
                found = self._differences(mine.results, self._other_roundings)
        return max(found, key=_severity, default=Difference("mismatch", "forward", error=0))

    @functools.cached_property
    def _own_rounding(self) -> dict[Place, float]:
        return self._spread([self._run(is_wide=True)])

    @functools.cached_property
    def _other_roundings(self) -> dict[Place, float]:
        """One run's rounding may be small by luck, where a norm or a near tie makes much of another's."""
        spread = self._spread(self._run(mode=OtherRounding(seed)) for seed in range(_TRIES))
        return spread | {place: max(error, spread.get(place, 0)) for place, error in self._own_rounding.items()}

    def _spread(self, outcomes: Iterable[Outcome]) -> dict[Place, float]:
        spread: dict[Place, float] = {}
        for outcome in outcomes:
            if outcome.error is None and outcome.draws_like(self.outcome):
                errors = results.errors_between(outcome.results, self.outcome.results).items()
                spread |= {place: max(error, spread.get(place, 0)) for place, error in errors if error < math.inf}
        return spread

    def _differences(self, mine: Results, spread: dict[Place, float]) -> list[Difference]:
        rounding, theirs = self._rounding, _with_zero_gradients(self.outcome.results, mine)
        mine = _with_zero_gradients(mine, theirs)
        errors = results.errors_between(mine, theirs)
        is_rounded = any(error for place, error in errors.items() if place.kind != "gradient")
        gradients = (result.data for place, result in theirs.items() if place.kind == "gradient")
        least = max(map(distance.root_mean_square, gradients), default=0) * math.sqrt(rounding.precision) / 100
        found = []
        for place, error in errors.items():
            phase: Phase = "backward" if place.kind == "gradient" else "forward"
            tolerance = rounding.least_tolerance(theirs[place].data.numel() if place in spread else 0)
            if phase == "backward":
                crossings = _MARGIN * math.sqrt(rounding.precision) if rounding.has_kinks and is_rounded else 0
                tolerance = max(2 * tolerance, crossings)
            if 0 < error < math.inf:
                if phase == "backward":  # one that is zero but for rounding has no size of its own
                    error = distance.error(mine[place].data, theirs[place].data, least)
                if _is_spoiled(mine[place], theirs[place]):
                    found.append(Difference("nonfinite", phase, place, error))
            tolerance = max(tolerance, _MARGIN * spread.get(place, 0)) if rounding.given is None else rounding.given
            found.append(Difference("mismatch", phase, place, error, tolerance))
        return found


def _severity(difference: Difference) -> tuple[float, ...]:
    """A fault in the forward pass goes first, as it spoils the gradients too. One that is all rounding goes last."""
    share = difference.error / (difference.tolerance or 1)
    if not difference.is_fault:
        return False, difference.tolerance < 1, share
    is_an_output = difference.place is not None and difference.place.kind == "output"
    return True, difference.phase == "forward", difference.kind == "nonfinite", is_an_output, share


def _is_spoiled(mine: Result, theirs: Result) -> bool:
    """Whether it alone holds NaN or inf. A mask is neither."""
    if not mine.data.is_floating_point():
        return False
    ours, others = distance.without_masks(mine.data, theirs.data)
    return bool((others.isfinite() & ~ours.isfinite()).any())


def _with_zero_gradients(found: Results, others: Results) -> Results:
    """AOTAutograd gives zeros where eager code gives no gradient."""
    lacking = (other for place, other in others.items() if place.kind == "gradient" and place not in found)
    return found | {other.place: dataclasses.replace(other, data=torch.zeros_like(other.data)) for other in lacking}

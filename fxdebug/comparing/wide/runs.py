"""The runs in float64: the reference's, and as many of the candidate's as its errors call for."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from fxdebug import compat
from fxdebug.capture.context import unrecorded
from fxdebug.capture.tape import OUTSIDE, Value
from fxdebug.comparing import distance, own_errors
from fxdebug.comparing.error_origin import Limits, Verdict
from fxdebug.comparing.gradients import judge_gradients
from fxdebug.comparing.matching import JUMP, Basis, Key
from fxdebug.comparing.paired_runs import PairedRuns, Runs
from fxdebug.comparing.pairs import pair_of
from fxdebug.comparing.reference import Reference
from fxdebug.comparing.results import Place
from fxdebug.comparing.sides import SideRun
from fxdebug.comparing.wide.common_dtypes import CommonDtypes
from fxdebug.comparing.wide.matching import EXACT, Repeating, Settling, WideReplacing
from fxdebug.comparing.wide.values import judge_wide_values
from fxdebug.comparing.widening import Widening

_GROWS = 1.5  # times, at least, for an error that is a rounding of the tensors that are shaken


class WideRuns(Runs):
    """The candidate runs with each result replaced by the reference's. If one is wrong, it runs again and keeps it."""

    matcher: WideReplacing
    obstacle = ""  # why they prove nothing

    def __init__(self, real: PairedRuns, limits: Limits) -> None:
        self._real, self._precision = real, limits.precision
        self._stored = CommonDtypes(real.theirs.tape, real.mine.tape)
        self._foreign_calls = 0
        self.own_errors: dict[Key, own_errors.OwnError] = {}
        self._reference = Reference()
        if _writes_shared_memory(real.theirs) or _writes_shared_memory(real.mine):
            self.obstacle = "Stored tensors that share memory and are written can't run in float64"
            return
        self.theirs = self._run_reference(self._reference, real.their_places)
        if not self._is_whole(self.theirs, "reference"):
            return
        self.matcher, self.mine = self._run_candidate(WideReplacing, self._reference)
        self.own_errors = dict(self.matcher.own_errors)
        for key, is_rounding in self._shake().items():
            self.own_errors[key] = dataclasses.replace(self.own_errors[key], is_wrong=not is_rounding)
        if not self.mine.is_whole or any(own.is_wrong for own in self.own_errors.values()):
            self._settle(None)
            shown = self._shake()
            if any(self.matcher.own_errors[key].is_wrong == is_rounding for key, is_rounding in shown.items()):
                self._settle(shown)
        if self._is_whole(self.mine, "candidate"):
            with unrecorded():
                self._judge()

    def is_the_references_rounding(self, verdict: Verdict) -> bool:
        """Whether a real run's errors are no more than the reference has itself, against its run in float64.

        That run shows its rounding only if it had the same weights, and drew no other random numbers.
        """
        real = self._real
        if self.obstacle or self._stored.rounds_any or real.theirs.has_drawn or not verdict.is_of_numbers:
            return False
        if verdict is real.gradients:
            off = [(value, error) for value, error in verdict.errors.items() if error > verdict.limits.tolerance]
            return all(self._is_gradient_as_far(value, error) for value, error in off if value.op == OUTSIDE)
        truth = {place: result.data for place, result in self.theirs.results.items()}
        pairs = [pair for pair in real.pairs if pair.error > verdict.limits.tolerance and pair.is_made_by_both]
        return all(
            pair.has_one_shape and _is_as_far(pair.error, pair.theirs.data, truth.get(pair.theirs.place))
            for pair in pairs
        )

    def _is_gradient_as_far(self, leaf: Value, error: float) -> bool:
        real = self._real.matcher.matches[leaf].entry
        same = (entry for value, entry in self._reference.entries.items() if value.tensor() is real.value.tensor())
        wide = self._reference.inputs.get(real.value.path) or next(same, None)
        return wide is not None and _is_as_far(error, real.gradient, wide.gradient)

    def _settle(self, shown: dict[Key, bool] | None) -> None:
        settling = functools.partial(Settling, self.own_errors, _most_errors(self._real), shown)
        self.matcher, self.mine = self._run_candidate(settling, self._reference)

    def _shake(self) -> dict[Key, bool]:
        """For each error that was put down to stored tensors, whether it grows when those are shaken.

        Only a run can tell how much of a tensor's rounding reaches a result. A softmax of small scores lets next to
        nothing through, of a rounding or of a wrong rope.
        """
        errors, sources = self.matcher.put_down_to_storage, self.matcher.stored_sources
        if not errors:
            return {}
        shaken = {id(value.tensor()) for value in sources}
        reference = self._reference
        if not sources.isdisjoint(reference.entries):
            self._run_reference(reference := Reference(), (), shaken)
        again, _ = self._run_candidate(functools.partial(Repeating, self.matcher.own_errors), reference, shaken)
        grown = {key: own.error for key, own in again.own_errors.items()}
        return {key: grown.get(key, math.inf) >= _GROWS * error for key, error in errors.items()}

    def _run_reference(self, kept: Reference, places: Sequence[Place], shaken: Collection[int] = ()) -> SideRun:
        widening = self._widening(self._real.theirs, shaken)
        widening.seed = 1
        ran = self._real.reference.run(kept, places, widening)
        self._foreign_calls = widening.foreign_calls
        return ran

    def _run_candidate(
        self, kind: Callable[..., WideReplacing], reference: Reference, shaken: Collection[int] = ()
    ) -> tuple[WideReplacing, SideRun]:
        widening = self._widening(self._real.mine, shaken)
        matcher = kind(reference, self._real.matcher, self._precision, widening)
        ran = self._real.candidate.run(matcher, () if shaken else self._real.own_places, widening)
        self._foreign_calls = widening.foreign_calls
        return matcher, ran

    def _widening(self, ran: SideRun, shaken: Collection[int]) -> Widening:
        widening = Widening(self._stored.dtype_of, ran.reach.written, saves_tensors=ran.needs_saved_tensors)
        widening.foreign_calls, widening.shaken = self._foreign_calls, shaken
        given = {value.dtype for op in ran.tape.ops if op.spec.is_foreign for value in op.inputs if value.is_floating}
        widening.narrowest = max(given, key=distance.precision_of, default=torch.float32)
        return widening

    def _is_whole(self, ran: SideRun, side: str) -> bool:
        if not ran.is_whole:
            why = f"{ran.blame.error_type}: {ran.blame.sentence()}" if ran.blame else "it could not be recorded"
            self.obstacle = f"The {side} doesn't run in float64 ({why.splitlines()[0][:200]})"
        return ran.is_whole

    def _judge(self) -> None:
        mine, theirs = self.mine.results, self.theirs.results
        pairs = {
            pair_of(mine[real.mine.place], theirs[real.theirs.place], theirs): real
            for real in self._real.pairs
            if real.is_made_by_both and real.mine.place in mine and real.theirs.place in theirs
        }
        self.values = judge_wide_values(self.mine, self.matcher, self.own_errors, pairs)
        if self.values.red is None and self._real.gradients is not None:
            self.gradients = self._judge_gradients(self.values.errors)

    def _judge_gradients(self, errors: dict[Value, float]) -> Verdict:
        """A leaf's gradient is still rounded to the leaf's dtype."""
        matcher = self.matcher
        precision = max(matcher.finest, self._precision if self._foreign_calls else matcher.coarsest_rounding)
        tolerance = max(distance.tolerance_for(precision), self._stored.precision)
        rounding = max((own.error for own in self.own_errors.values() if not own.is_wrong), default=0)
        forward = Verdict(Limits(precision, tolerance, is_given=False), errors, rounding if rounding > EXACT else 0)
        return judge_gradients(self.mine.tape, matcher, self.ends(self._real.own_places), forward)


def _writes_shared_memory(ran: SideRun) -> bool:
    """Each stored tensor gets a stand-in of its own, so a write to one wouldn't reach the others."""
    values = (*ran.tape.inputs, *ran.tape.outsiders)
    stored = {id(tensor): tensor for value in values if (tensor := value.tensor()) is not None and value.is_inexact}
    return any(
        other is not written and compat.shares_memory(other, written)
        for written in ran.reach.written
        for other in stored.values()
    )


def _is_as_far(error: float, real: Tensor | None, wide: Tensor | None) -> bool:
    if real is None or wide is None or real.shape != wide.shape:
        return False
    return error <= min(JUMP * distance.error(real, wide), distance.NEAR)


def _most_errors(real: PairedRuns) -> dict[Key, float]:
    """The most that each result can differ in function. Anything more in float64 comes of the widening itself."""
    most = {}
    for value, match in real.matcher.matches.items():
        if match.basis is not Basis.GUESS and value.op != OUTSIDE:
            precision = max(distance.precision_of(value.dtype), distance.precision_of(match.entry.value.dtype))
            most[real.matcher.keys[value]] = 2 * match.error + precision
    return most

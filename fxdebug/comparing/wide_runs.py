"""Both sides in float64, which tells a difference that drowns in rounding from one that is made up for."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from fxdebug.blame.blame import Culprit
from fxdebug.capture.context import unrecorded
from fxdebug.capture.tape import OUTSIDE, Value
from fxdebug.comparing import distance, own_errors
from fxdebug.comparing.common_dtypes import CommonDtypes
from fxdebug.comparing.error_origin import Jump, Limits, Verdict, leading_to, made_from, reached
from fxdebug.comparing.gradients import judge_gradients
from fxdebug.comparing.matching import JUMP, Basis, Key
from fxdebug.comparing.paired_runs import PairedRuns, Runs
from fxdebug.comparing.pairs import Pair, pair_of, worst_of
from fxdebug.comparing.reference import Reference
from fxdebug.comparing.results import Place
from fxdebug.comparing.sides import SideRun
from fxdebug.comparing.values import blame_jump
from fxdebug.comparing.wide_matching import EXACT, Repeating, Settling, WideReplacing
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
        """Whether a real run's errors are no more than the reference has itself, against its run in float64."""
        real = self._real
        if self.obstacle or self._stored.rounds_any or not verdict.is_of_numbers:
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
        matcher = kind(reference, self._precision, widening)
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
        mine, theirs, matcher = self.mine.results, self.theirs.results, self.matcher
        real = [pair for pair in self._real.pairs if pair.mine.place in mine and pair.theirs.place in theirs]
        real = [pair for pair in real if pair.is_made_by_both]
        self.pairs = [pair_of(mine[pair.mine.place], theirs[pair.theirs.place], theirs) for pair in real]
        errors = {value: match.error for value, match in matcher.matches.items() if match.basis is not Basis.GUESS}
        error = max((pair.error for pair in self.pairs), default=0)
        self.values = Verdict(Limits(matcher.finest, matcher.least, is_given=False), errors, error)
        if off := [wide for wide, pair in zip(self.pairs, real, strict=True) if self._is_off(wide, pair)]:
            self.values.concerns(worst_of(off))
            ends = self.ends([pair.mine.place for pair in off])
            order = leading_to(self.mine.tape, ends)
            self.values.jump = self._origin(ends, order, errors)
            blame_jump(self.values, self.mine, order, matcher)
        elif self._real.gradients is not None:
            self.gradients = self._judge_gradients(errors)

    def _is_off(self, wide: Pair, real: Pair) -> bool:
        if not wide.has_one_shape:
            return not real.has_one_shape
        if wide.error <= EXACT or wide.error > 2 * real.error + self._precision:  # more than that comes of widening
            return False
        value = self.mine.values[wide.mine.place]
        own = self.matcher.own_errors.get(self.matcher.keys.get(value, ()))
        if own is not None and own.is_wrong:
            return True
        left = self.matcher.matches[value].error if value in self.matcher.matches else 0
        return wide.error > max(self.matcher.least, 2 * left if own or value.op == OUTSIDE else 0)

    def _origin(self, ends: list[Value], order: Sequence[Value], errors: dict[Value, float]) -> Jump:
        """Where the difference begins that lasts to these outputs."""
        tape, matcher = self.mine.tape, self.matcher
        assert tape.output is not None

        def before(item: Culprit) -> Sequence[Culprit]:
            return made_from(tape, item) if isinstance(item, Value) else ends

        unsettled = [end for end in ends if not matcher.is_settled(end)]
        lasting = reached(unsettled, lambda value: made_from(tape, value), lambda value: not matcher.is_settled(value))
        own = own_errors.by_value(
            {**matcher.own_errors, **self.own_errors}, matcher, [value for value in order if value in lasting]
        )
        wrong = {value: each for value, each in own.items() if each.is_wrong and value in errors}
        at = self._likeliest({value: each.error for value, each in wrong.items() if value.is_inexact}, errors)

        # Its own error may be inherited from a weight, a view or whole numbers, none of which were replaced.
        def is_inherited(item: Culprit) -> bool:
            assert isinstance(item, Value)
            if item.op == OUTSIDE:
                return matcher.is_other_weight(item)
            return item in lasting and (item not in own or (own[item].is_wrong and not own[item].is_replaced))

        behind = reached([at or tape.output], before, lambda item: item not in errors or is_inherited(item))
        origin = next((value for value in order if value in behind and value in errors), tape.output)
        between = reached([origin], before, lambda item: item not in errors)
        return Jump(origin, [value for value in order if value in between and value is not origin])

    def _likeliest(self, wrong: dict[Value, float], errors: dict[Value, float]) -> Value | None:
        """The first wrong result, or of many like it the worst. Ops that make up for each other come last."""
        making_up = own_errors.making_up(errors, wrong)
        rewritten = own_errors.made_up_for(self.mine.tape, errors, making_up)
        left = [value for value in wrong if value not in rewritten] or list(wrong)
        if not left:
            return None
        first, worst = left[0], max(left, key=wrong.__getitem__)
        slight = [self.mine.tape.function_of(value) for value in left if wrong[value] < JUMP * wrong[first]]
        is_one_of_many = slight.count(self.mine.tape.function_of(worst)) > 1
        return worst if is_one_of_many and wrong[worst] > JUMP * wrong[first] else first

    def _judge_gradients(self, errors: dict[Value, float]) -> Verdict:
        """A leaf's gradient is still rounded to the leaf's dtype."""
        matcher = self.matcher
        precision = max(matcher.finest, self._precision if self._foreign_calls else matcher.coarsest_rounding)
        tolerance = max(distance.tolerance_for(precision), self._stored.precision)
        rounding = max((own.error for own in self.own_errors.values() if not own.is_wrong), default=0)
        forward = Verdict(Limits(precision, tolerance, is_given=False), errors, rounding if rounding > EXACT else 0)
        return judge_gradients(self.mine.tape, matcher, self.ends(self._real.own_places), forward)


def _is_as_far(error: float, real: Tensor | None, wide: Tensor | None) -> bool:
    return (
        real is not None
        and wide is not None
        and real.shape == wide.shape
        and error <= JUMP * distance.error(real, wide)
    )


def _most_errors(real: PairedRuns) -> dict[Key, float]:
    """The most that each result can differ in function. Anything more in float64 comes of the widening itself."""
    most = {}
    for value, match in real.matcher.matches.items():
        if match.basis is not Basis.GUESS and value.op != OUTSIDE:
            precision = max(distance.precision_of(value.dtype), distance.precision_of(match.entry.value.dtype))
            most[real.matcher.keys[value]] = 2 * match.error + precision
    return most

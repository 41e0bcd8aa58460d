"""Whether the outputs agree in float64, and if not, where the difference begins that lasts to them."""

from collections.abc import Sequence

from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import OUTSIDE, Tape, Value
from fxdebug.comparing.error_origin import Jump, Limits, Verdict, leading_to, made_from, reached
from fxdebug.comparing.matching import JUMP
from fxdebug.comparing.own_errors import OwnErrors, by_value, made_up_for, making_up
from fxdebug.comparing.pairs import Pair, worst_of
from fxdebug.comparing.sides import SideRun
from fxdebug.comparing.values import blame_jump
from fxdebug.comparing.wide.matching import EXACT, WideReplacing


def judge_wide_values(mine: SideRun, matcher: WideReplacing, first: OwnErrors, pairs: dict[Pair, Pair]) -> Verdict:
    """`first` are from the run in which all was replaced. `pairs` has each pair in float64, with the real one."""
    errors = matcher.sure_errors()
    limits = Limits(matcher.finest, matcher.least, is_given=False)
    verdict = Verdict(limits, errors, max((pair.error for pair in pairs), default=0))
    if off := [wide for wide, real in pairs.items() if _is_off(wide, real, mine.values[wide.mine.place], matcher)]:
        verdict.concerns(worst_of(off))
        ends = [mine.values[pair.mine.place] for pair in off]
        order = leading_to(mine.tape, ends)
        verdict.jump = _origin(mine.tape, ends, order, errors, matcher, {**matcher.own_errors, **first})
        blame_jump(verdict, mine, order, matcher)
    return verdict


def _is_off(wide: Pair, real: Pair, end: Value, matcher: WideReplacing) -> bool:
    if not wide.has_one_shape:
        return not real.has_one_shape
    comes_of_widening = wide.error > 2 * real.error + matcher.precision
    if wide.error <= EXACT or comes_of_widening:
        return False
    own = matcher.own_errors.get(matcher.keys.get(end, ()))
    if own is not None and own.is_wrong:
        return True
    # A view or a buffer is never replaced, and so keeps its rounding.
    has_rounding = end in matcher.matches and (own is not None or end.op == OUTSIDE)
    return wide.error > max(matcher.least, 2 * matcher.matches[end].error if has_rounding else 0)


def _origin(
    tape: Tape,
    ends: list[Value],
    order: Sequence[Value],
    errors: dict[Value, float],
    matcher: WideReplacing,
    own_errors: OwnErrors,
) -> Jump:
    assert tape.output is not None
    unsettled = [end for end in ends if not matcher.is_settled(end)]
    lasting = reached(unsettled, lambda value: made_from(tape, value), lambda value: not matcher.is_settled(value))
    own = by_value(own_errors, matcher, [value for value in order if value in lasting])
    wrong = {value: each.error for value, each in own.items() if each.is_wrong and value in errors and value.is_inexact}

    def before(item: Culprit) -> Sequence[Culprit]:
        return made_from(tape, item) if isinstance(item, Value) else ends

    def is_inherited(item: Culprit) -> bool:
        """Whether the ops after it have its error among their own: weights, views and whole numbers aren't replaced."""
        assert isinstance(item, Value)
        if item.op == OUTSIDE:
            return matcher.is_other_weight(item)
        return item in lasting and (item not in own or (own[item].is_wrong and not own[item].is_replaced))

    at: Culprit = _likeliest(tape, wrong, errors) if wrong else tape.output
    behind = reached([at], before, lambda item: item not in errors or is_inherited(item))
    origin = next((value for value in order if value in behind and value in errors), tape.output)
    between = reached([origin], before, lambda item: item not in errors)
    return Jump(origin, [value for value in order if value in between and value is not origin])


def _likeliest(tape: Tape, wrong: dict[Value, float], errors: dict[Value, float]) -> Value:
    """The first wrong result, or of many like it the worst. Ops that make up for each other come last."""
    rewritten = made_up_for(tape, errors, making_up(errors, wrong))
    left = [value for value in wrong if value not in rewritten] or list(wrong)
    first, worst = left[0], max(left, key=wrong.__getitem__)
    slight = [tape.function_of(value) for value in left if wrong[value] < JUMP * wrong[first]]
    is_one_of_many = slight.count(tape.function_of(worst)) > 1
    return worst if is_one_of_many and wrong[worst] > JUMP * wrong[first] else first

"""Judging by their own errors the ops that no run in float64 vouches for, such as a kernel for one dtype."""

from fxdebug.capture.tape import Value
from fxdebug.comparing import own_errors
from fxdebug.comparing.error_origin import Jump, Verdict, leading_to, made_from, reached
from fxdebug.comparing.own_errors import OwnError, OwnErrors
from fxdebug.comparing.paired_runs import PairedRuns
from fxdebug.comparing.pairs import worst_of
from fxdebug.comparing.values import blame_jump
from fxdebug.schema import ops

# These take a shift or a scale out of their operand.
_UNDOING = ops.NORMS | ops.CLASS_LOSSES | ops.words("softmax log_softmax normalize") | {ops.ATTENTION}
_STEEP = 32  # times


def judge_unwidened(runs: PairedRuns, verdict: Verdict, real: OwnErrors, wide: OwnErrors) -> None:
    """Put the first wrong one into a verdict that has none. `wide` is empty if there was no run in float64."""
    tape, errors, matches = runs.mine.tape, verdict.errors, runs.matcher.matches
    pairs = [pair for pair in runs.pairs if pair.is_made_by_both]
    order = leading_to(tape, runs.ends([pair.mine.place for pair in pairs]))
    own = {value: each for value, each in own_errors.by_value(real, runs.matcher, order).items() if value in errors}

    def undoes(value: Value) -> bool:
        given = max((errors.get(operand, 0) for operand in made_from(tape, value)), default=0)
        return tape.function_of(value) in _UNDOING and errors[value] < given / _STEEP

    ends = [*own_errors.making_up(errors, {value: each.error for value, each in own.items()}), *filter(undoes, own)]
    rewritten = own_errors.made_up_for(tape, errors, ends)
    for value, each in own.items():
        if not each.is_wrong or value in rewritten or not (value.is_inexact and errors[value]):
            continue
        between = reached([value], lambda item: made_from(tape, item), lambda item: item not in errors)
        has_a_kernel = any(op is not None and op.spec.hides_kernels for op in map(tape.op_of, between))
        weights = [one for one in made_from(tape, value) if errors.get(one, 0) > verdict.limits.precision]
        weights = [one for one in weights if one.is_parameter and matches[one].entry.is_outsider]
        if _is_to_blame(each, wide.get(runs.matcher.keys[value]), has_a_kernel or bool(weights and not wide)):
            unmatched = [item for item in order if item in between and item is not value]
            verdict.jump = Jump(weights[0]) if weights else Jump(value, unmatched)
            verdict.concerns(worst_of(pairs))
            verdict.own_error, matches[value].strays = each.error, each.strays
            blame_jump(verdict, runs.mine, order, runs.matcher)
            return


def _is_to_blame(real: OwnError, wide: OwnError | None, is_in_doubt: bool) -> bool:
    """An op that is the reference's is at worst imprecise. One that was wrong in float64 too has been made up for."""
    if wide is None:
        return is_in_doubt or real.has_other_settings or not real.is_same_op
    return not wide.is_wrong and (is_in_doubt or (real.has_other_settings and not wide.has_other_settings))

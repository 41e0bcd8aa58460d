"""Whether the candidate's outputs agree with the reference's, and if not, which op or weight is to blame."""

import math
from collections.abc import Sequence

import torch

from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.comparing.distance import precision_of, tolerance_for
from fxdebug.comparing.error_origin import Jump, Limits, Verdict, find_jump, leading_to, made_from
from fxdebug.comparing.matching import Basis, Matcher
from fxdebug.comparing.pairs import Pair, worst_of
from fxdebug.comparing.sides import SideRun
from fxdebug.schema import ops

_TF32 = 2.0**-10
_MOVING = ops.COPIES | ops.words("repeat repeat_interleave tile")  # which are seldom what is wrong
_USUAL_DEPTH = 100  # ops in a row


def judge_values(
    mine: SideRun, theirs: SideRun, matcher: Matcher, pairs: Sequence[Pair], tolerance: float | None
) -> Verdict:
    tape = mine.tape
    ends = {pair: mine.values[pair.mine.place] for pair in pairs if pair.is_made_by_both}
    order = leading_to(tape, list(ends.values()))
    limits = _limits(tape, order, matcher, tolerance)
    errors = matcher.sure_errors()
    verdict = Verdict(limits, errors, max((pair.error for pair in ends), default=0))
    off = [pair for pair in ends if pair.error > limits.tolerance or not pair.has_one_shape]
    if not off and tolerance is None:
        off = [pair for pair, end in ends.items() if pair.error and _is_exact(tape, end)]
        if off:
            verdict.limits = Limits(precision_of(torch.float64), 0, is_given=True)
    if off:
        verdict.concerns(worst_of(off))
        for pair in off:  # two that were matched with each other count even if that was a guess
            match = matcher.matches.get(ends[pair])
            if match is not None and match.entry is matcher.reference.entries.get(theirs.values[pair.theirs.place]):
                errors[ends[pair]] = pair.error
        verdict.jump = _jump_before([ends[pair] for pair in off], tape, order, verdict)
    if verdict.jump is not None:
        blame_jump(verdict, mine, order, matcher)
    return verdict


def errors_to_show(verdict: Verdict, tape: Tape, matcher: Matcher, red: Culprit | None) -> dict[Value, float]:
    """Without the steps that the reference doesn't take, and that only look like one of its own."""
    spoiled = _downstream(tape, list(matcher.keys), red)
    return {
        value: error
        for value, error in verdict.errors.items()
        if error <= verdict.limits.tolerance or value in spoiled or matcher.matches[value].basis >= Basis.ROLE
    }


def blame_jump(verdict: Verdict, mine: SideRun, order: Sequence[Value], matcher: Matcher) -> None:
    """Give the verdict the op or the weight that its jump goes back to."""
    assert verdict.jump is not None and verdict.mine is not None
    verdict.red, *other_suspects = _suspects(verdict.jump, mine.tape, order, matcher)
    verdict.other_suspects = [op for op in other_suspects if isinstance(op, Op) and op is not mine.tape.output]
    is_a_write = verdict.mine.place.kind in ("input", "state")
    if is_a_write and verdict.red in (mine.tape.output, mine.values[verdict.mine.place]):
        verdict.red = mine.maker_of(verdict.mine)
    elif verdict.red is mine.tape.output and verdict.theirs is not None:
        verdict.red = _reshaper(mine.tape, mine.values[verdict.mine.place], verdict.theirs.data.shape) or verdict.red


def _reshaper(tape: Tape, end: Value, wanted: Sequence[int]) -> Op | None:
    """The last op that took an output's right shape from it, if only its shape is wrong."""
    while tuple(end.shape) != tuple(wanted) and (op := tape.op_of(end)) is not None and op.inputs:
        end = op.inputs[0]
        if tuple(end.shape) == tuple(wanted):
            return op
    return None


def _limits(tape: Tape, order: Sequence[Value], matcher: Matcher, tolerance: float | None) -> Limits:
    """The precision and the tolerance. That is wider for a model of unusual depth."""
    depths: dict[Value, int] = {}
    for value, op in ((value, tape.ops[value.op]) for value in order if value.op != OUTSIDE):
        depths[value] = max((depths.get(operand, 0) for operand in op.inputs), default=0)
        if op.spec.role != "view":
            depths[value] += 1
    made = [(value, op) for op in tape.ops for value in op.outputs]  # a Python number comes from any of them
    made += [(value, entry.op) for value, entry in matcher.reference.entries.items() if value.op != OUTSIDE]
    precision = max((_precision_in(op, value) for value, op in made), default=0) or precision_of(torch.float32)
    depth = max([_USUAL_DEPTH, *depths.values()])
    usual = tolerance_for(precision) * math.sqrt(depth / _USUAL_DEPTH)  # roundings add up as the root of their number
    return Limits(precision, usual if tolerance is None else tolerance, is_given=tolerance is not None)


def _precision_in(op: Op, result: Value) -> float:
    """The size of the op's rounding. By default cuDNN rounds float32 to TF32, and on request every product does."""
    if result.device.type == "cuda" and result.dtype is torch.float32:
        is_asked_for = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if op.spec.name in (ops.WITH_WEIGHTS if is_asked_for else ops.CONVOLUTIONS | ops.RECURRENT):
            return _TF32
    return precision_of(result.dtype)


def _is_exact(tape: Tape, end: Value) -> bool:
    """Whether no rounding has had a part in it."""
    return not end.is_inexact and not any(value.is_inexact for value in leading_to(tape, [end]))


def _jump_before(ends: Sequence[Value], tape: Tape, order: Sequence[Value], verdict: Verdict) -> Jump | None:
    def before(item: Culprit) -> Sequence[Culprit]:
        return ends if isinstance(item, Op) else made_from(tape, item)

    assert tape.output is not None
    errors: dict[Culprit, float] = {tape.output: verdict.error}
    errors.update(verdict.errors.items())
    return find_jump([*order, tape.output], before, errors, [tape.output], verdict.limits)


def _suspects(jump: Jump, tape: Tape, order: Sequence[Value], matcher: Matcher) -> list[Culprit]:
    """The ops or the weight to blame, the likeliest first: the unmatched ops before the jump, and then its own."""
    data = tape.inputs or [value for value in tape.outsiders if not value.is_parameter]  # a closure may hold it
    at, from_data = jump.at, _downstream(tape, order, *data)
    last = tape.ops[at.op] if isinstance(at, Value) and at.op != OUTSIDE else at
    unmatched = (item for item in jump.unmatched if isinstance(item, Value) and item.op != OUTSIDE)
    steps = list(dict.fromkeys(tape.ops[value.op] for value in unmatched if value in from_data))
    match = matcher.matches.get(at) if isinstance(at, Value) else None
    computing = [op for op in steps if op.spec.role != "view" and op.spec.name not in _MOVING]
    is_attention = (
        match is not None and isinstance(last, Op) and last.spec.name == match.entry.op.spec.name == ops.ATTENTION
    )
    steps = computing or steps
    is_against_one_node = match is not None and match.entry.op.spec.role == "opaque"
    # A write that leaves a few elements wrong has had right values to write.
    is_partial = match is not None and match.strays is not None and isinstance(last, Op) and bool(last.targets)
    is_last_likeliest = is_against_one_node or is_partial or (is_attention and not computing)
    suspects = dict.fromkeys([last, *steps] if is_last_likeliest else [*steps, last])
    # Each side builds its masks in its own way, so those ops come last.
    activations = _downstream(tape, order, *(value for value in order if value.op == OUTSIDE and value.is_floating))
    return sorted(suspects, key=lambda each: not isinstance(each, Op) or activations.isdisjoint(each.outputs))


def _downstream(tape: Tape, order: Sequence[Value], *starts: Culprit | None) -> set[Value]:
    """The starts' values, and all that is made from them."""
    found: set[Value] = set()
    for start in starts:
        if isinstance(start, Op):
            found.update(start.outputs)
        elif start is not None:
            found.add(start)
    for value in order:
        if not found.isdisjoint(made_from(tape, value)):
            found.add(value)
    return found

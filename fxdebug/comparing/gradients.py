"""Whether the candidate's gradients agree with the reference's, and if not, which op sends the wrong one back."""

import math
from collections import defaultdict
from collections.abc import Sequence

from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.comparing.distance import NEAR
from fxdebug.comparing.jumps import Limits, Verdict, find_jump, leading_to, made_from
from fxdebug.comparing.matching import JUMP, Matcher, Tie, Twin
from fxdebug.comparing.sides import only_passes_on
from fxdebug.schema import ops

# A rounding can take an element across the kink, and with that change its whole gradient.
KINKED = ops.POOLS | ops.ADAPTIVE_POOLS | ops.words("""
    relu relu6 leaky_relu prelu hardtanh threshold abs clamp clamp_min clamp_max max min amax amin maximum minimum
    topk sort where l1_loss
""")  # fmt: skip


def judge_gradients(tape: Tape, matcher: Matcher, ends: Sequence[Value], forward: Verdict) -> Verdict:
    """The same walk as for the values, from the leaves to the outputs at `ends`."""
    order = leading_to(tape, ends)
    results: dict[Culprit, list[Value]] = defaultdict(list)
    for value in (value for value in order if value.is_floating or value.dtype.is_complex):
        for operand in dict.fromkeys(made_from(tape, value)):
            results[operand].append(value)
    found = ((value, _error_of(tape, value, matcher.twins.get(value))) for value in order)
    errors = {value: error for value, error in found if error is not None}
    leaves = {value: error for value, error in errors.items() if value.op == OUTSIDE}
    verdict = Verdict(_limits(tape, order, forward), errors, max(leaves.values(), default=0))
    if off := [leaf for leaf, error in leaves.items() if error > verdict.limits.tolerance]:
        verdict.jump = find_jump(order[::-1], results.__getitem__, dict(errors.items()), off, verdict.limits)
    if (jump := verdict.jump) is not None:
        users = (tape.ops[result.op] for value in (*jump.unmatched, jump.at) for result in results[value])
        suspects = _by_suspicion(list(dict.fromkeys(users)), matcher)
        verdict.red, verdict.rivals = suspects[0] if suspects else jump.at, suspects[1:]
    return verdict


def _limits(tape: Tape, order: Sequence[Value], forward: Verdict) -> Limits:
    """A gradient has come twice the way. The share of the elements that cross a kink is that of one rounding."""
    limits = forward.limits
    has_kinks = any(value.op != OUTSIDE and tape.ops[value.op].spec.name in KINKED for value in order)
    crossings = JUMP * math.sqrt(limits.precision) if has_kinks and forward.error else 0
    return limits if limits.is_given else limits._replace(tolerance=max(2 * limits.tolerance, crossings))


def frozen_on_one_side(matcher: Matcher) -> list[Value]:
    weights = ((value, twin.entry.value) for value, twin in matcher.twins.items() if value.is_parameter)
    return [mine for mine, theirs in weights if mine.requires_grad != theirs.requires_grad]


def _error_of(tape: Tape, value: Value, twin: Twin | None) -> float | None:
    """A copy gets only a part of its original's gradient. One that a side lacks altogether is wholly wrong."""
    if twin is None or twin.tie is Tie.GUESS or twin.error >= NEAR or twin.entry.stage:
        return None
    if value.op == OUTSIDE and not (value.requires_grad and twin.entry.value.requires_grad):
        return None
    if value.op != OUTSIDE and only_passes_on(tape.ops[value.op], value):
        return None
    theirs = twin.entry.gradient
    return twin.gradient_error if twin.gradient_error is not None or theirs is None else float(theirs.any())


def _by_suspicion(users: list[Op], matcher: Matcher) -> list[Op]:
    """A gradient is the sum of what each user sends back. An op that both sides have sends the same."""

    def is_shared(op: Op) -> bool:
        twins = filter(None, map(matcher.twins.get, op.outputs))
        return not only_passes_on(op, op.outputs[0]) and any(twin.tie is Tie.SAME_OP for twin in twins)

    def loses_the_graph(op: Op) -> bool:
        return any(value.requires_grad for value in op.inputs) and not any(value.requires_grad for value in op.outputs)

    odd = [op for op in users if op.spec.role == "opaque" or loses_the_graph(op)]
    return odd or [op for op in users if not is_shared(op)] or users

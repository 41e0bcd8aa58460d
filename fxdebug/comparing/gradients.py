"""Whether the candidate's gradients agree with the reference's, and if not, which op sends the wrong one back."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.comparing.distance import tolerance_for
from fxdebug.comparing.error_origin import Limits, Verdict, find_jump, leading_to, made_from
from fxdebug.comparing.matching import JUMP, Basis, Match, Matcher
from fxdebug.comparing.op_traits import only_passes_on
from fxdebug.schema import ops

# A rounding can take an element across the kink, and with that change its whole gradient.
KINKED = ops.POOLS | ops.ADAPTIVE_POOLS | ops.words("""
    relu relu6 leaky_relu prelu hardtanh threshold abs clamp clamp_min clamp_max max min amax amin maximum minimum
    topk sort where l1_loss
""")  # fmt: skip


def judge_gradients(tape: Tape, matcher: Matcher, ends: Sequence[Value], forward: Verdict) -> Verdict:
    """Compare the gradients of all that leads to the outputs at `ends`, and follow a wrong one from its leaf."""
    order = leading_to(tape, ends)
    results: dict[Culprit, list[Value]] = defaultdict(list)
    errors: dict[Value, float] = {}
    for value in order:
        if value.is_floating or value.dtype.is_complex:
            for operand in dict.fromkeys(made_from(tape, value)):
                results[operand].append(value)
    # A rewrite, such as a folded scale, gives other gradients to its tensors, and to the weights that go into them.
    agrees = max(forward.limits.tolerance, tolerance_for(forward.limits.precision))
    differing = {value for value, match in matcher.matches.items() if match.error > agrees}
    rewritten = {value for value in differing if matcher.matches[value].basis >= Basis.ROLE}
    for value in order:
        is_rewritten = value in differing or _is_rewritten_weight(tape, matcher, value, results, rewritten)
        if not is_rewritten and (error := _error_of(tape, value, matcher.matches.get(value))) is not None:
            errors[value] = error
    leaves = {value: error for value, error in errors.items() if value.op == OUTSIDE}
    verdict = Verdict(_limits(tape, order, forward), errors, max(leaves.values(), default=0))
    if off := [leaf for leaf, error in leaves.items() if error > verdict.limits.tolerance]:
        verdict.jump = find_jump(order[::-1], results.__getitem__, dict(errors.items()), off, verdict.limits)
    if (jump := verdict.jump) is not None:
        users = (tape.ops[result.op] for value in (*jump.unmatched, jump.at) for result in results[value])
        suspects = _by_suspicion(list(dict.fromkeys(users)), matcher)
        verdict.red = suspects[0] if suspects else jump.at
        verdict.other_suspects = suspects[1:]
    return verdict


def _limits(tape: Tape, order: Sequence[Value], forward: Verdict) -> Limits:
    """Widen the tolerance: a gradient has come twice the way, and a rounding's share of elements cross a kink."""
    limits = forward.limits
    if limits.is_given:
        return limits
    has_kinks = any(value.op != OUTSIDE and tape.ops[value.op].spec.name in KINKED for value in order)
    crossings = JUMP * math.sqrt(limits.precision) if has_kinks and forward.error else 0
    return limits._replace(tolerance=max(2 * limits.tolerance, crossings))


def frozen_on_one_side(matcher: Matcher) -> list[Value]:
    weights = ((value, match.entry.value) for value, match in matcher.matches.items() if value.is_parameter)
    return [mine for mine, theirs in weights if mine.requires_grad != theirs.requires_grad]


def rewritten_weights(matcher: Matcher, verdict: Verdict) -> list[Value]:
    """Those that both sides train, and whose gradients could not be compared."""
    weights = ((value, match) for value, match in matcher.matches.items() if value.is_parameter and value.requires_grad)
    return [value for value, match in weights if match.entry.gradient is not None and value not in verdict.errors]


def _is_rewritten_weight(
    tape: Tape, matcher: Matcher, value: Value, results: Mapping[Culprit, list[Value]], differing: set[Value]
) -> bool:
    """Whether a weight's op takes or gives a tensor that differs, or makes the reference's weight from several."""
    if value.op != OUTSIDE or value.path is not None or value not in matcher.matches:
        return False
    used = list(results[value])
    for result in used:
        if tape.ops[result.op].spec.role == "view":
            used += results[result]
    entry = matcher.matches[value].entry
    remade = (result for result in used if result in matcher.matches and matcher.matches[result].entry is entry)
    is_a_factor = any(sum(each.is_parameter for each in made_from(tape, result)) > 1 for result in remade)
    beside = (operand for result in used for operand in made_from(tape, result) if operand.op != OUTSIDE)
    return is_a_factor or not differing.isdisjoint((*used, *beside))


def _error_of(tape: Tape, value: Value, match: Match | None) -> float | None:
    """The error of a value's gradient, or None if it can't be compared."""
    if match is None or match.basis is Basis.GUESS or match.entry.stage:
        return None
    if value.op == OUTSIDE and not (value.requires_grad and match.entry.value.requires_grad):
        return None
    if value.op != OUTSIDE and only_passes_on(tape.ops[value.op], value):
        return None  # a copy gets only a part of its original's gradient
    if match.entry.gradient is None and value.op != OUTSIDE and match.basis is Basis.VALUE:
        return None  # the reference may have it twice, as an RNN does its last state
    if match.gradient_error is None and match.entry.gradient is not None:
        return float(match.entry.gradient.any())  # one that the candidate lacks is wholly wrong
    return match.gradient_error


def _by_suspicion(users: list[Op], matcher: Matcher) -> list[Op]:
    """The users likeliest to have sent the wrong part of a gradient. An op that both sides have sends the same."""

    def is_shared(op: Op) -> bool:
        matches = filter(None, map(matcher.matches.get, op.outputs))
        return not only_passes_on(op, op.outputs[0]) and any(match.basis is Basis.SAME_OP for match in matches)

    def loses_the_graph(op: Op) -> bool:
        return any(value.requires_grad for value in op.inputs) and not any(value.requires_grad for value in op.outputs)

    if odd := [op for op in users if op.spec.role == "opaque" or loses_the_graph(op)]:
        return odd
    return [op for op in users if not is_shared(op)] or users

"""Whether the candidate's outputs agree with the reference's, and if not, which op or weight is to blame."""

import math
from collections.abc import Sequence
from statistics import median

import torch

from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.comparing.distance import NEAR, precision_of
from fxdebug.comparing.error_origin import Jump, Limits, Verdict, find_jump, leading_to, made_from, reached
from fxdebug.comparing.matching import JUMP, Basis, Matcher
from fxdebug.comparing.outputs import Pair
from fxdebug.comparing.sides import only_passes_on, operands_of
from fxdebug.schema import ops

_TF32 = 2.0**-10
_MOVING = ops.COPIES | ops.words("repeat repeat_interleave tile")  # which are seldom what is wrong
_USUAL_DEPTH = 100  # ops in a row


def judge_values(tape: Tape, matcher: Matcher, pairs: Sequence[Pair], tolerance: float | None) -> Verdict:
    order = leading_to(tape, [pair.mine.value for pair in pairs])
    limits = _limits(tape, order, matcher, tolerance)
    errors = {value: match.error for value, match in matcher.matches.items() if match.basis is not Basis.GUESS}
    verdict = Verdict(limits, errors, max(pair.error for pair in pairs))
    off = [pair for pair in pairs if pair.error > limits.tolerance or not pair.has_one_shape]
    if not off and tolerance is None:
        off = [pair for pair in pairs if pair.error and _is_exact(tape, pair)]
        if off:
            verdict.limits = Limits(precision_of(torch.float64), 0, is_given=True)
            verdict.error = off[0].error
    if off:
        errors |= {pair.mine.value: pair.error for pair in off if _is_matched(matcher, pair)}
        verdict.jump = _jump_before(off, tape, order, verdict)
    if verdict.error and tolerance is None and (verdict.jump is None or verdict.jump.is_gradual):
        cause = _lone_difference(tape, order, matcher, limits.precision)
        if cause is None:
            cause = _lasting_weight(tape, order, pairs, verdict)
        if cause is not None:
            verdict.jump = Jump(cause)
    if verdict.jump is not None:
        verdict.red, *other_suspects = _suspects(verdict.jump, tape, order, matcher)
        verdict.other_suspects = [op for op in other_suspects if isinstance(op, Op) and op is not tape.output]
    spoiled = _downstream(tape, order, verdict.red)
    for value in [value for value, error in errors.items() if error > limits.tolerance and value not in spoiled]:
        if matcher.matches[value].basis is not Basis.SAME_OP:
            del errors[value]  # a step that the reference doesn't take, and that only looks like one of its own
    return verdict


def _limits(tape: Tape, order: Sequence[Value], matcher: Matcher, tolerance: float | None) -> Limits:
    """The precision and the tolerance. A third of the digits may go, and more in a model of unusual depth."""
    made = [(value, tape.ops[value.op]) for value in order if value.op != OUTSIDE]
    depths: dict[Value, int] = {}
    for value, op in made:
        depths[value] = max((depths.get(operand, 0) for operand in op.inputs), default=0)
        if op.spec.role != "view":
            depths[value] += 1
    made += [(value, entry.op) for value, entry in matcher.reference.entries.items() if value.op != OUTSIDE]
    precision = max((_precision_in(op, value) for value, op in made), default=0) or precision_of(torch.float32)
    depth = max([_USUAL_DEPTH, *depths.values()])
    usual = precision ** (2 / 3) * math.sqrt(depth / _USUAL_DEPTH)  # roundings add up as the root of their number
    return Limits(precision, usual if tolerance is None else tolerance, is_given=tolerance is not None)


def _precision_in(op: Op, result: Value) -> float:
    """The size of the op's rounding. By default cuDNN rounds float32 to TF32, and on request every product does."""
    if result.device.type == "cuda" and result.dtype is torch.float32:
        is_asked_for = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if op.spec.name in (ops.WITH_WEIGHTS if is_asked_for else ops.CONVOLUTIONS | ops.RECURRENT):
            return _TF32
    return precision_of(result.dtype)


def _is_exact(tape: Tape, pair: Pair) -> bool:
    """Whether no rounding has had a part in it."""
    return not any(precision_of(value.dtype) for value in leading_to(tape, [pair.mine.value]))


def _is_matched(matcher: Matcher, pair: Pair) -> bool:
    """Whether the two outputs were matched with each other. As outputs, they then count even if that was a guess."""
    match = matcher.matches.get(pair.mine.value)
    return (
        match is not None and match.entry is matcher.reference.entries.get(pair.theirs.value) and not pair.is_compiled
    )


def _jump_before(off: Sequence[Pair], tape: Tape, order: Sequence[Value], verdict: Verdict) -> Jump | None:
    def before(item: Culprit) -> Sequence[Culprit]:
        return [pair.mine.value for pair in off] if isinstance(item, Op) else made_from(tape, item)

    assert tape.output is not None
    errors: dict[Culprit, float] = {tape.output: verdict.error}
    errors.update(verdict.errors.items())
    return find_jump([*order, tape.output], before, errors, [tape.output], verdict.limits)


def _lone_difference(tape: Tape, order: Sequence[Value], matcher: Matcher, precision: float) -> Value | None:
    """Where both sides run the same ops: the result of one with another argument, or one layer's other weight.

    Neither is rounding, however little of it reaches the output.
    """
    matches = matcher.matches
    found: list[Value] = []
    layers: set[tuple[Value, ...]] = set()
    for value in order:
        if value.op == OUTSIDE:
            continue
        op = tape.ops[value.op]
        if only_passes_on(op, value):
            continue
        if value not in matches or matches[value].basis is not Basis.SAME_OP:
            return None
        operands = {operand: matches[operand].error for operand in operands_of(op) if operand in matches}
        weights = tuple(operand for operand in operands if operand.op == OUTSIDE and operands[operand] > precision)
        given = max((error for operand, error in operands.items() if operand not in weights), default=0)
        if matches[value].error <= JUMP * max(given, precision):
            continue
        if weights:
            layers.add(weights)
            found.append(weights[0])
        elif _settings(op) != _settings(matches[value].entry.op):
            found.append(value)
    return found[0] if found and len(layers) <= 1 else None


def _lasting_weight(tape: Tape, order: Sequence[Value], pairs: Sequence[Pair], verdict: Verdict) -> Value | None:
    """A weight that is far off, and that keeps the error well above its earlier level all the way to an output."""
    errors, tolerance = verdict.errors, verdict.limits.tolerance
    at = next((at for at, value in enumerate(order) if value.is_parameter and errors.get(value, 0) > NEAR), None)
    if at is None:
        return None
    earlier = [errors[value] for value in order[:at] if value in errors and value.op != OUTSIDE]
    level = max(tolerance / JUMP, JUMP * median(earlier or [0]))

    def before(item: Culprit) -> Sequence[Culprit]:
        return made_from(tape, item) if isinstance(item, Value) else ()

    ends = [pair.mine.value for pair in pairs if pair.error > level]
    lasting = reached(ends, before, lambda item: not isinstance(item, Value) or errors.get(item, math.inf) > level)
    return order[at] if order[at] in lasting else None


def _settings(op: Op) -> object:
    def plain(item: object) -> object:
        if isinstance(item, list | tuple):
            return list(map(plain, item))
        return None if isinstance(item, Value | torch.dtype | torch.device) else item

    return plain([op.args, sorted((op.kwargs or {}).items())])


def _suspects(jump: Jump, tape: Tape, order: Sequence[Value], matcher: Matcher) -> list[Culprit]:
    """The ops or the weight to blame, the likeliest first: the unmatched ops before the jump, and then its own."""
    at, from_data = jump.at, _downstream(tape, order, *tape.inputs)
    last = tape.ops[at.op] if isinstance(at, Value) and at.op != OUTSIDE else at
    unmatched = (item for item in jump.unmatched if isinstance(item, Value) and item.op != OUTSIDE)
    steps = list(dict.fromkeys(tape.ops[value.op] for value in unmatched if value in from_data))
    steps = [op for op in steps if op.spec.role != "view" and op.spec.name not in _MOVING] or steps
    match = matcher.matches.get(at) if isinstance(at, Value) else None
    is_against_one_node = match is not None and match.entry.op.spec.role == "opaque"
    suspects = dict.fromkeys([last, *steps] if is_against_one_node else [*steps, last])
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

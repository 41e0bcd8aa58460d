"""Whether the candidate's outputs agree with the reference's, and if not, which op or weight is to blame."""

import math
from collections.abc import Sequence
from statistics import median

import torch

from fxdebug.blame.blame import Culprit
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.comparing.distance import NEAR, precision_of
from fxdebug.comparing.jumps import Jump, Limits, Verdict, find_jump, leading_to, made_from, reached
from fxdebug.comparing.matching import JUMP, Matcher, Tie
from fxdebug.comparing.outputs import Pair
from fxdebug.comparing.sides import only_passes_on, operands_of
from fxdebug.schema import ops

_TF32 = 2.0**-10
_MOVING = ops.COPIES | ops.words("repeat repeat_interleave tile")  # which are seldom what is wrong
_USUAL_DEPTH = 100  # ops in a row


def judge_values(tape: Tape, matcher: Matcher, pairs: Sequence[Pair], tolerance: float | None) -> Verdict:
    order = leading_to(tape, [pair.mine.value for pair in pairs])
    limits = _limits(tape, order, matcher, tolerance)
    errors = {value: twin.error for value, twin in matcher.twins.items() if twin.tie is not Tie.GUESS}
    verdict = Verdict(limits, errors, max(pair.error for pair in pairs))
    off = [pair for pair in pairs if pair.error > limits.tolerance or not pair.has_one_shape]
    if not off and tolerance is None and (off := [pair for pair in pairs if pair.error and _is_exact(tape, pair)]):
        verdict.limits, verdict.error = Limits(precision_of(torch.float64), 0, is_given=True), off[0].error
    if off:
        errors |= {pair.mine.value: pair.error for pair in off if _was_guessed(matcher, pair)}
        verdict.jump = _jump_before(off, tape, order, verdict)
    if verdict.error and tolerance is None and (verdict.jump is None or verdict.jump.is_gradual):
        lone = _lone_difference(tape, order, matcher, limits.precision)
        verdict.jump = lone or _lasting_weight(tape, order, pairs, verdict) or verdict.jump
    if verdict.jump is not None:
        verdict.red, *rivals = _suspects(verdict.jump, tape, order, matcher)
        verdict.rivals = [op for op in rivals if isinstance(op, Op) and op is not tape.output]
    spoiled = _downstream(tape, order, verdict.red)
    for value in [value for value, error in errors.items() if error > limits.tolerance and value not in spoiled]:
        if matcher.twins[value].tie is not Tie.SAME_OP:
            del errors[value]  # a step that the reference doesn't take, and that only looks like one of its own
    return verdict


def _limits(tape: Tape, order: Sequence[Value], matcher: Matcher, tolerance: float | None) -> Limits:
    """A third of the digits may go. Beyond the usual depth, roundings add up as the root of their number."""
    made = [(value, tape.ops[value.op]) for value in order if value.op != OUTSIDE]
    depths: dict[Value, int] = {}
    for value, op in made:
        depths[value] = max((depths.get(operand, 0) for operand in op.inputs), default=0) + (op.spec.role != "view")
    made += [(value, entry.op) for value, entry in matcher.reference.entries.items() if value.op != OUTSIDE]
    precision = max((_precision_in(op, value) for value, op in made), default=0) or precision_of(torch.float32)
    usual = precision ** (2 / 3) * math.sqrt(max([_USUAL_DEPTH, *depths.values()]) / _USUAL_DEPTH)
    return Limits(precision, usual if tolerance is None else tolerance, is_given=tolerance is not None)


def _precision_in(op: Op, result: Value) -> float:
    """By default cuDNN rounds float32 operands to TF32, and on request so does every product."""
    if result.device.type == "cuda" and result.dtype is torch.float32:
        is_asked_for = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if op.spec.name in (ops.WITH_WEIGHTS if is_asked_for else ops.CONVOLUTIONS | ops.RECURRENT):
            return _TF32
    return precision_of(result.dtype)


def _is_exact(tape: Tape, pair: Pair) -> bool:
    """Whether no rounding has had a part in it."""
    return not any(precision_of(value.dtype) for value in leading_to(tape, [pair.mine.value]))


def _was_guessed(matcher: Matcher, pair: Pair) -> bool:
    """Two outputs stand for each other, whichever ops made them."""
    twin = matcher.twins.get(pair.mine.value)
    return twin is not None and twin.entry is matcher.reference.entries.get(pair.theirs.value) and not pair.is_compiled


def _jump_before(off: Sequence[Pair], tape: Tape, order: Sequence[Value], verdict: Verdict) -> Jump | None:
    def before(item: Culprit) -> Sequence[Culprit]:
        return [pair.mine.value for pair in off] if isinstance(item, Op) else made_from(tape, item)

    assert tape.output is not None
    errors: dict[Culprit, float] = {tape.output: verdict.error}
    errors.update(verdict.errors.items())
    return find_jump([*order, tape.output], before, errors, [tape.output], verdict.limits)


def _lone_difference(tape: Tape, order: Sequence[Value], matcher: Matcher, precision: float) -> Jump | None:
    """Between the same ops, another argument or one other layer is no rounding, however little of it comes out."""
    twins, found, layers = matcher.twins, list[Value](), set[tuple[Value, ...]]()
    for value in order:
        if value.op == OUTSIDE or only_passes_on(op := tape.ops[value.op], value):
            continue
        if value not in twins or twins[value].tie is not Tie.SAME_OP:
            return None
        operands = {operand: twins[operand].error for operand in operands_of(op) if operand in twins}
        weights = tuple(operand for operand in operands if operand.op == OUTSIDE and operands[operand] > precision)
        given = max((error for operand, error in operands.items() if operand not in weights), default=0)
        if twins[value].error <= JUMP * max(given, precision):
            continue
        if weights:
            layers.add(weights)
            found.append(weights[0])
        elif _settings(op) != _settings(twins[value].entry.op):
            found.append(value)
    return Jump(found[0]) if found and len(layers) <= 1 else None


def _lasting_weight(tape: Tape, order: Sequence[Value], pairs: Sequence[Pair], verdict: Verdict) -> Jump | None:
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
    return Jump(order[at]) if order[at] in lasting else None


def _settings(op: Op) -> object:
    def plain(item: object) -> object:
        if isinstance(item, list | tuple):
            return list(map(plain, item))
        return None if isinstance(item, Value | torch.dtype | torch.device) else item

    return plain([op.args, sorted((op.kwargs or {}).items())])


def _suspects(jump: Jump, tape: Tape, order: Sequence[Value], matcher: Matcher) -> list[Culprit]:
    """Where results without a twin lead up to the jump, the first of them is the first that doesn't agree."""
    at, from_data = jump.at, _downstream(tape, order, *tape.inputs)
    last = tape.ops[at.op] if isinstance(at, Value) and at.op != OUTSIDE else at
    unmatched = (item for item in jump.unmatched if isinstance(item, Value) and item.op != OUTSIDE)
    steps = list(dict.fromkeys(tape.ops[value.op] for value in unmatched if value in from_data))
    steps = [op for op in steps if op.spec.role != "view" and op.spec.name not in _MOVING] or steps
    twin = matcher.twins.get(at) if isinstance(at, Value) else None
    is_against_one_node = twin is not None and twin.entry.op.spec.role == "opaque"
    suspects = dict.fromkeys([last, *steps] if is_against_one_node else [*steps, last])
    # Each side builds its masks in its own way, so those ops come last.
    activations = _downstream(tape, order, *(value for value in order if value.op == OUTSIDE and value.is_floating))
    return sorted(suspects, key=lambda each: not isinstance(each, Op) or activations.isdisjoint(each.outputs))


def _downstream(tape: Tape, order: Sequence[Value], *starts: Culprit | None) -> set[Value]:
    found = {value for start in filter(None, starts) for value in (start.outputs if isinstance(start, Op) else [start])}
    for value in order:
        if not found.isdisjoint(made_from(tape, value)):
            found.add(value)
    return found

"""The gradient arrives as zero, or as good as that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor

from fxdebug.capture.tape import Op, Value, ancestors_of
from fxdebug.lint import symptoms
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, found_at
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.schema import ops
from fxdebug.schema.wording import rough
from fxdebug.tensors.screen import Bounds

_STEPS = ops.words("round floor ceil trunc sign sgn fix heaviside floor_divide")
_RELUS = ops.words("relu relu6")
_CLAMPS = ops.words("clamp clamp_min clamp_max hardtanh threshold hardsigmoid")
_PRODUCTS = ops.MATMULS | ops.CONVOLUTIONS | ops.words("linear mul einsum")
_OVER_AN_AXIS = ops.words("softmax log_softmax cross_entropy layer_norm")
_KEEP_THE_SCALE = (
    _PRODUCTS | ops.RESHAPES | ops.TRANSPOSES | ops.CASTS | ops.COPIES | ops.JOINS | ops.POOLS | ops.ADAPTIVE_POOLS
) | ops.words("add div getitem mean sum relu leaky_relu gelu silu elu dropout masked_fill")
_SUMS = ops.words("sum mean add mul div pow square")
_SATURATED = 0.75  # of an op's results
_UNSCALED = 20  # an input's greatest magnitude
_HUGE = 50  # that of a squashing op's operand


def zero_gradients(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """The weights whose gradient is exactly 0, by the op that gets a gradient and passes none on to them."""
    starved = {id(weight): weight for weight in step.trainable() if step.weights[weight].grad_norm == 0}
    for one in reversed(step.inspected if starved else ()):
        by_op: dict[Op, list[Tensor]] = defaultdict(list)
        for value, op in _blockers(one).items():
            if id(value.tensor()) in starved:
                by_op[op].append(starved.pop(id(value.tensor())))
        for op in sorted(by_op, key=one.tape.ops.index):  # a layer behind a dead one has zero for its input
            if (finding := _explain(step, one, op)) is not None:
                finding.names |= step.names_for(by_op[op])
                finding.starved = step.watched(by_op[op])
                yield finding


def _blockers(one: Pass) -> dict[Value, Op]:
    """For each value that got no gradient but 0, the nearest op after it that got another."""
    found: dict[Value, Op] = {}
    for op in reversed(one.ops()):
        is_fed = any(_is_nonzero(one.gradients.get(value)) for value in op.outputs)
        blocker = op if is_fed else next((found[value] for value in op.outputs if value in found), None)
        for value in op.inputs:
            if blocker is not None and value.requires_grad and not _is_nonzero(one.gradients.get(value)):
                found.setdefault(value, blocker)
    return found


def _is_nonzero(bounds: Bounds | None) -> bool:
    return bounds is not None and bounds.largest != 0


def _explain(step: InspectedStep, one: Pass, op: Op) -> Finding | None:
    """Why the op passes back only 0. A small dead branch, or a term that is weighted by 0, may well be harmless."""
    name, result = op.spec.name, op.outputs[0].bounds
    is_constant = result is not None and result.low == result.high
    learns_no_layer = not any(step.weights[weight].grad_norm for weight in step.trainable() if weight.ndim > 1)
    if name in _STEPS:
        wording, symptom = "zero-slope", symptoms.has_lasted
    elif name in _PRODUCTS and sum(_is_a_zero_factor(step, value) for value in op.inputs[:2]) == 2:
        wording, symptom = "zero-factors", symptoms.has_lasted
    elif name in _OVER_AN_AXIS and is_constant and op.inputs[0].shape[-1:] == (1,) and learns_no_layer:
        wording, symptom = "single-element", symptoms.has_lasted
    elif _is_a_hinge(one, op) or op.spec.is_folded:
        return None
    elif name in _RELUS | _CLAMPS and is_constant:
        wording = "dead" if name in _RELUS else "clamped"
        symptom = symptoms.is_unsolved if learns_no_layer else symptoms.is_stuck
    elif learns_no_layer:
        wording, symptom = "zero", symptoms.is_flat
    else:
        return None
    finding = found_at(one.tape, op, wording, result="0" if result is None else rough(result.low))
    finding.symptom = symptom
    finding.related = op.inputs[:2] if wording == "zero-factors" else op.inputs[:1]
    return finding


def _is_a_zero_factor(step: InspectedStep, value: Value) -> bool:
    if value.is_parameter and (weight := value.tensor()) is not None:
        return value.requires_grad and step.weights[weight].norm == 0
    return value.requires_grad and value.peak == 0


def _is_a_hinge(one: Pass, op: Op) -> bool:
    """Whether it is a clamp that is only summed up into the loss, where a 0 means that nothing is left to learn."""
    return op.spec.name in _RELUS | _CLAMPS and all(later.spec.name in _SUMS for later in one.ops_after(op.outputs[0]))


def equal_pairs(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """A loss that stands still on the difference of two results which are the same, so that their gradients cancel."""
    for one in step.inspected:
        for op in one.ops():
            if op.spec.name != "sub" or len(set(op.inputs)) != 2 or op.outputs[0].peak is None:
                continue
            are_trained = all(_is_nonzero(one.gradients.get(value)) for value in op.inputs)
            size = op.inputs[0].peak or 0
            if are_trained and op.outputs[0].peak <= 1e-6 * size:
                finding = found_at(one.tape, op, "equal-pair")
                finding.symptom = symptoms.is_constant
                finding.related = op.inputs
                yield finding
                break


def saturated_ops(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """A sigmoid, tanh or softmax that is at its limits nearly everywhere, with the unscaled input behind it."""
    for one in step.inspected:
        for op, share in one.notes.saturated.items():
            peak = op.inputs[0].peak or 0
            if share < _SATURATED or peak < _UNSCALED or op.outputs[0] not in one.gradients:
                continue
            finding = found_at(one.tape, op, "saturated", share=f"{share:.0%}", peak=rough(peak))
            if (source := _unscaled_input(one, op)) is not None:
                finding.wording = "unscaled"
                finding.symptom = symptoms.has_not_halved
                finding.related = [source]
                finding.names["input_peak"] = rough(one.notes.data[source].peak)
                yield finding
            elif peak > _HUGE and _is_hidden(one, op):
                finding.symptom = symptoms.is_flat
                yield finding


def _unscaled_input(one: Pass, op: Op) -> Value | None:
    """Data with large values, which nothing has normalised or squashed on its way to the op. A mask is no data."""

    def parents(value: Value) -> Sequence[Value]:
        maker = one.tape.op_of(value)
        return maker.inputs if maker and value.requires_grad and maker.spec.name in _KEEP_THE_SCALE else ()

    weighed = {value for user in one.ops() if user.spec.name in ops.WITH_WEIGHTS for value in user.inputs}
    data = (value for value in ancestors_of(op.inputs[:1], parents) if value in one.notes.data and value in weighed)
    return next((value for value in data if one.notes.data[value].peak >= _UNSCALED), None)


def _is_hidden(one: Pass, op: Op) -> bool:
    """Whether a layer follows it. An output is saturated too when a model is sure of its answers."""
    return any(later.spec.name in ops.WITH_WEIGHTS for later in one.ops_after(op.outputs[0]))

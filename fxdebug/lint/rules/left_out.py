"""It updates the wrong thing: weights get gradients, though no optimiser holds them and nothing changes them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from fxdebug.capture.backward.hooks import leaves_behind
from fxdebug.capture.tape import OUTSIDE, Op
from fxdebug.job.observer import Backward
from fxdebug.job.torch_optimisers import all_optimisers, parameters_of
from fxdebug.lint import symptoms
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, at, found_at, is_in_a_model, stack_of
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.schema import ops

_INITIALISERS = ops.words("uniform normal kaiming_uniform kaiming_normal")


def weights_left_out(step: InspectedStep, training: Training) -> Iterator[Finding]:
    by_wording: dict[str, list[Tensor]] = defaultdict(list)
    for weight in _idle_weights(step):
        if wording := _why_left_out(step, weight):
            by_wording[wording].append(weight)
    for wording, weights in by_wording.items():
        finding = step.found_in_the_update(wording, weights)
        finding.unmoved = finding.starved = step.watched(weights)
        finding.symptom = _symptom(step, training, wording, weights)
        finding.times = 2
        named = step.names.by_id.get(id(weights[0]))
        if named is not None and named.holding != "registered":
            finding.names |= {"attribute": named.attribute, "container": named.container}
            finding.red = _first_user(step.shown, weights) or finding.red  # the fault is the model's
        yield finding


def _first_user(one: Pass, weights: Sequence[Tensor]) -> Op | None:
    """The first op that takes one of these weights, or a tensor that was made from one before the step."""
    wanted = set(map(id, weights))
    for op in one.tape.ops:
        given = (value.tensor() for value in op.inputs if value.op == OUTSIDE and value.requires_grad)
        leaves = (leaf for tensor in given if tensor is not None for leaf in leaves_behind(tensor))
        if not wanted.isdisjoint(map(id, leaves)):
            return op
    return None


def _idle_weights(step: InspectedStep) -> list[Tensor]:
    """The leaves that got a gradient in this step and an earlier one, are in no optimiser, and have never changed."""
    if step.update is None:
        return []
    idle = []
    for leaf, watched in zip(step.leaves, step.watched(step.leaves), strict=True):
        if watched.arrived and watched.update_norm is not None and not (watched.has_moved or watched.is_held):
            idle.append(leaf)
    if any(step.weights[leaf].is_held is None for leaf in idle):  # the search reads the whole heap
        held = {id(weight) for optimiser in all_optimisers() for weight in parameters_of(optimiser)}
        for leaf in idle:
            step.weights[leaf].is_held = id(leaf) in held
    return [leaf for leaf in idle if not step.weights[leaf].is_held]


def _why_left_out(step: InspectedStep, weight: Tensor) -> str:
    """The wording for this weight, or nothing for a tensor that is no weight, such as an input."""
    named = step.names.by_id.get(id(weight))
    if named is not None and named.holding != "registered":
        return f"left-out-{named.holding}"
    if not isinstance(weight, nn.Parameter):
        return ""
    if all(held.grad is None and not step.weights[held].arrived for held in step.held):
        return "left-out-all"
    if step.weights[weight].was_frozen:
        return "left-out-thawed"
    return "left-out-replaced" if _was_replaced(step, weight) else "left-out"


def _was_replaced(step: InspectedStep, weight: Tensor) -> bool:
    """Whether the optimiser holds other weights of this one's model, and also some that no model has any more."""
    model = next((model for model in step.models if any(weight is own for own in model.parameters())), None)
    if model is None or set(map(id, step.held)).isdisjoint(map(id, model.parameters())):
        return False
    return any(held.grad is None and id(held) not in step.names.by_id for held in step.trainable())


def _symptom(
    step: InspectedStep, training: Training, wording: str, weights: Sequence[Tensor]
) -> symptoms.Symptom | None:
    """Leaving a part out of the optimiser is a common way to freeze it, and so is hiding one that is in `eval()`."""
    if wording == "left-out-all":
        return None if step.is_the_only_optimiser else symptoms.is_flat
    if not step.names.are_in_train_mode(weights):
        return symptoms.never
    if wording == "left-out":  # a trained model's loss may be flat because it is as low as it gets
        is_from_scratch = training.first_pass == 0 and not training.job.has_loaded
        return symptoms.is_flat if is_from_scratch else symptoms.never
    is_differentiated = not step.inspected or any(op.spec.name == "grad" for op in step.shown.tape.ops)
    if wording == "left-out-tensor" and is_differentiated:  # it may be an input, as in a physics-informed loss
        return symptoms.never
    # A fixed network that judges both the result and the target is often hidden on purpose.
    uses = sum(id(value.tensor()) == id(weights[0]) for op in step.shown.tape.ops for value in op.inputs)
    return symptoms.is_stuck if uses > 1 or wording == "left-out-thawed" else symptoms.has_lasted


def layers_made_in_forward(one: Pass, backward: Backward) -> Iterator[Finding]:
    """A model draws the weights of a new layer in each call, as a lazy module does only in its first."""
    leaves = set(map(id, one.leaves()))
    for op in one.tape.ops:
        is_of_a_weight = any(target.is_parameter and id(target.tensor()) in leaves for target in op.targets)
        if is_in_a_model(op) and is_of_a_weight and op.spec.name in _INITIALISERS:
            yield found_at(one.tape, op, "made-in-forward", where=at(stack_of(one.tape, op)))
            return

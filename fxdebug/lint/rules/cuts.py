"""The gradient doesn't arrive: an op between an optimiser's weights and the loss has cut the graph."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from fxdebug.blame import checkpoints
from fxdebug.blame.graph_cuts import ancestors_on, differentiable, how_it_cuts, is_from_python, is_literal
from fxdebug.capture.backward.hooks import leaves_behind
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value, ancestors_of
from fxdebug.lint import symptoms
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, found_at, op_name, stack_of
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.schema import ops
from fxdebug.schema.facts import Cut

_TO_NUMBERS = ops.TO_NUMPY | ops.words("item tolist float")


class _Cut(NamedTuple):
    how: Cut
    op: Op
    result: Value  # from which the way to the loss goes on


def cut_gradients(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """The weights that have had no gradient and never changed, by what cuts them off."""
    watched = step.weights
    starved = [w for w in step.trainable() if w.grad is None and not (watched[w].has_moved or watched[w].arrived)]
    for one in reversed(step.inspected if starved else ()):
        cuts = _cuts_by_weight(one)
        by_line: dict[object, list[Tensor]] = defaultdict(list)
        for weight in starved:
            if (cut := cuts.get(id(weight))) is not None:
                by_line[_key(one.tape, cut)].append(weight)
        for weights in sorted(by_line.values(), key=len, reverse=True):
            yield _finding(step, one, cuts[id(weights[0])], weights)
        starved = [weight for weight in starved if id(weight) not in cuts]
    if unused := [weight for weight in starved if step.inspected and id(weight) in step.names.by_id]:
        finding = step.found_in_the_update("unused", unused)
        finding.symptom, finding.times = symptoms.never, 3
        yield finding


def _key(tape: Tape, cut: _Cut) -> object:
    """What one block of code has in common, where each of its ops is a cut of its own."""
    if cut.how == "reentrant":
        return cut.how, *checkpoints.node_around(cut.op).stack[:1]
    return cut.how if cut.how == "no_grad" else (cut.how, *stack_of(tape, cut.op))


def _finding(step: InspectedStep, one: Pass, cut: _Cut, weights: Sequence[Tensor]) -> Finding:
    op = checkpoints.node_around(cut.op) if cut.how == "reentrant" else cut.op
    wording = f"cut-{cut.how}" if cut.how in ("discrete", "python", "reentrant", "no_grad") else "cut"
    finding = found_at(one.tape, op, wording, optimiser=step.optimiser_name, weights=step.names.listed(weights))
    finding.names |= {"count": len(weights), "total": len(step.trainable())}
    if cut.how == "reentrant":
        finding.related = [cut.op]
    if cut.how == "python":
        maker = one.tape.op_of(cut.result)
        finding.names["rebuilt"] = "a new tensor" if maker is None else op_name(one.tape, maker)
        finding.related = [cut.result]
    finding.unmoved = finding.starved = [step.weights[weight] for weight in weights]
    finding.times = 3
    finding.is_a_lint = cut.how != "no_grad"
    finding.symptom = _symptom(step, one, cut, weights)
    return finding


def _symptom(step: InspectedStep, one: Pass, cut: _Cut, weights: Sequence[Tensor]) -> symptoms.Symptom | None:
    """People do freeze a backbone by `no_grad`, and detach a teacher's answers, with its weights in the optimiser."""
    if all(weight.grad is None for weight in step.held):
        return None if step.is_the_only_optimiser else symptoms.has_lasted
    modules = [named.module for weight in weights if (named := step.names.by_id.get(id(weight)))]
    if cut.how == "no_grad" or not all(module.training for module in modules):
        return symptoms.never
    is_a_term = math.prod(cut.result.shape) == 1
    return symptoms.has_lasted if is_a_term or _feeds_a_trained_layer(one, cut.result) else symptoms.never


def _feeds_a_trained_layer(one: Pass, value: Value) -> bool:
    after = {value}
    for op in one.ops():
        if not after.isdisjoint(op.inputs):
            if any(operand.is_parameter and operand in one.gradients for operand in op.inputs):
                return True
            after.update(op.outputs)
    return False


def _cuts_by_weight(one: Pass) -> dict[int, _Cut]:
    """For each weight that the loss was computed from, by its id: a cut on some way from it to the loss."""
    tape = one.tape
    rebuilt = _rebuilt_from_numbers(one)
    feeds = one.behind_the_loss | set(ancestors_on(tape, [read.inputs[0] for read in rebuilt]))
    behind: dict[Value, _Cut] = {}
    found: dict[int, _Cut] = {}
    is_off_later = False  # as it is inside any reentrant checkpoint, which is then not to blame
    for op in reversed(tape.ops):
        results = [value for value in op.outputs if value in feeds]
        if op in rebuilt:
            cut: _Cut | None = _Cut("python", op, rebuilt[op])
        elif not results:
            continue
        elif graphs := [value for value in results if value.requires_grad]:
            cut = next((behind[value] for value in graphs if value in behind), None)
        else:
            is_off_later |= not (op.had_grad_mode or checkpoints.is_reentrant(op))
            cut = _Cut(how_it_cuts(op, results[0], is_off_later=is_off_later), op, results[0])
            cut = behind.get(results[0]) or cut  # `detach().numpy()` is one cut, and the numbers say more
        if cut is None:
            continue
        for operand in op.inputs[:1] if cut.how == "python" and not differentiable(op) else differentiable(op):
            if operand not in behind or behind[operand].how == "discrete":  # which beside another is most likely meant
                behind[operand] = cut
        if op.spec.is_folded and op.scope.site is not None and (module := op.scope.site.ref()) is not None:
            found |= dict.fromkeys(map(id, module.parameters()), cut)
    for value, cut in behind.items():
        if value.op == OUTSIDE and (tensor := value.tensor()) is not None:
            found |= dict.fromkeys(map(id, [tensor] if tensor.is_leaf else leaves_behind(tensor)), cut)
    return found


def _rebuilt_from_numbers(one: Pass) -> dict[Op, Value]:
    """The ops that took a result out to Python, each with a later tensor of the loss that was made from numbers."""
    tape = one.tape
    first_uses = {value: at for at, op in reversed(list(enumerate(tape.ops))) for value in op.inputs}
    made = [
        value
        for value in one.behind_the_loss
        if value.is_floating and is_from_python(tape, value) and not is_literal(tape.op_of(value))
    ]
    has_weights = any(value.is_parameter and value.requires_grad for value in one.behind_the_loss)
    found = {}
    for at, op in enumerate(tape.ops if made else ()):
        if op.spec.role == "read" and op.spec.name in _TO_NUMBERS and op.inputs:
            later = [
                value for value in made if first_uses.get(value, len(tape.ops)) > at and not OUTSIDE < value.op < at
            ]
            alike = [value for value in later if not has_weights or _is_a_copy(tape, op.inputs[0], value)]
            if alike:
                found[op] = min(alike, key=lambda value: (not value.requires_grad, value.op))
    return found


def _is_a_copy(tape: Tape, read: Value, made: Value) -> bool:
    """Whether a tensor may hold the numbers that were read. One from NumPy may have been made before them."""
    if made.op == OUTSIDE and made.ref() is not None and math.prod(made.shape) == 1 and not made.requires_grad:
        return False
    forms = ancestors_of(
        [read], lambda value: op.inputs[:1] if (op := tape.op_of(value)) and not value.requires_grad else ()
    )
    return math.prod(made.shape) == math.prod(read.shape) and any(value.requires_grad for value in forms)

"""The gradient doesn't arrive: an op between an optimiser's weights and the loss has cut the graph."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from fxdebug.blame import checkpoints
from fxdebug.blame.graph_cuts import ancestors_on, differentiable, how_it_cuts
from fxdebug.capture.backward.hooks import leaves_behind
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.lint import symptoms
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, found_at, op_name, stack_of
from fxdebug.lint.rules.rebuilt import rebuilt_tensors
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.schema import ops

_PENALTIES = ops.words("square pow abs norm vector_norm sum mul")
_ALWAYS_COPY = ops.words("tensor new_tensor")
_OFTEN_MEANT = ("no_grad", "sample")
_WORDED_APART = ("discrete", "python", "leaf", "copy", "reentrant", "no_grad", "sample")


class _Cut(NamedTuple):
    how: str
    op: Op
    result: Value  # from which the way to the loss goes on


def cut_gradients(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """The weights that the loss is computed from and sends no gradient to, by what cuts them off."""
    starved = _starved(step) if step.inspected else []
    for one in reversed(step.inspected if starved else ()):
        cuts = _cuts_by_weight(one)
        by_line: dict[object, list[Tensor]] = defaultdict(list)
        for weight in starved:
            if (cut := cuts.get(id(weight))) is not None:
                by_line[_line_of(one.tape, cut)].append(weight)
        for weights in sorted(by_line.values(), key=len, reverse=True):
            yield _finding(step, one, cuts[id(weights[0])], weights)
        starved = [weight for weight in starved if id(weight) not in cuts]
    if unused := [weight for weight in starved if weight.grad is None and id(weight) in step.names.by_id]:
        finding = step.found_in_the_update("unused", unused)
        finding.symptom = symptoms.never
        yield finding


def all_frozen(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """The job's one optimiser holds only frozen weights, which may yet be thawed."""
    if step.held and not step.trainable() and step.is_the_only_optimiser:
        finding = step.found_in_the_update("all-frozen", step.held)
        finding.symptom = symptoms.has_lasted
        finding.unmoved = step.watched(step.held)
        yield finding


def _starved(step: InspectedStep) -> list[Tensor]:
    """The optimiser's weights that have no gradient and have never changed, or have only that of a penalty."""
    has_every_pass = len(step.inspected) == len(step.passes)
    penalised = set.intersection(*map(_only_penalised, step.inspected)) if has_every_pass else set()
    found = []
    for weight in step.trainable():
        watched = step.weights[weight]
        if watched.sample is None:  # under FSDP, a rank's share of a weight may be empty
            continue
        if id(weight) in penalised or (weight.grad is None and not (watched.has_moved or watched.arrived)):
            found.append(weight)
    return found


def _only_penalised(one: Pass) -> set[int]:
    """The ids of the weights whose only gradient comes from a term such as `weight.square().sum()`."""
    penalised: set[int] = set()
    used: set[int] = set()
    for op in one.tape.ops:
        if any(value in one.gradients for value in op.outputs):
            if op.spec.is_folded:  # which hides the weights that it uses
                return set()
            is_a_penalty = op.spec.name in _PENALTIES and len(set(op.inputs)) == 1 and op.scope is one.tape.root
            weights = {id(value.tensor()) for value in op.inputs if value.is_parameter}
            (penalised if is_a_penalty else used).update(weights)
    return penalised - used


def _line_of(tape: Tape, cut: _Cut) -> object:
    """What the cuts of one line have in common. In a checkpoint or under `no_grad`, each op is a cut of its own."""
    if cut.how == "reentrant":
        return cut.how, *checkpoints.node_around(cut.op).stack[:1]
    if cut.how in _OFTEN_MEANT:
        return cut.how
    return cut.how, *stack_of(tape, cut.op)


def _finding(step: InspectedStep, one: Pass, cut: _Cut, weights: Sequence[Tensor]) -> Finding:
    op = checkpoints.node_around(cut.op) if cut.how == "reentrant" else cut.op
    wording = f"cut-{cut.how}" if cut.how in _WORDED_APART else "cut"
    finding = found_at(one.tape, op, wording, **step.names_for(weights))
    finding.is_a_lint = cut.how not in _OFTEN_MEANT
    if cut.how == "reentrant":
        finding.related = [cut.op]
    elif cut.how in ("python", "leaf"):
        maker = one.tape.op_of(cut.result)
        finding.names["rebuilt"] = "a new tensor" if maker is None else op_name(one.tape, maker)
        finding.related = [cut.result]
    if any(weight.grad is not None for weight in weights):
        finding.names["gradient"] = "gradient but a penalty's"
        finding.symptom = symptoms.has_lasted if len(weights) == len(step.trainable()) else symptoms.never
    else:
        finding.names["gradient"] = "gradient"
        finding.symptom = _symptom(step, one, cut, weights)
        finding.unmoved = finding.starved = step.watched(weights)
    return finding


def _symptom(step: InspectedStep, one: Pass, cut: _Cut, weights: Sequence[Tensor]) -> symptoms.Symptom | None:
    """People do cut off a backbone or a teacher on purpose, and leave its weights in the optimiser."""
    if all(weight.grad is None for weight in step.held):
        return None if step.is_the_only_optimiser else symptoms.has_lasted
    if cut.how in _OFTEN_MEANT or not step.names.are_in_train_mode(weights):
        return symptoms.never
    is_a_term_of_the_loss = math.prod(cut.result.shape) == 1
    if is_a_term_of_the_loss or cut.how in ("leaf", "copy") or _feeds_a_trained_layer(one, cut.result):
        return symptoms.is_stuck
    return symptoms.never


def _feeds_a_trained_layer(one: Pass, value: Value) -> bool:
    return any(
        operand.is_parameter and operand in one.gradients for op in one.ops_after(value) for operand in op.inputs
    )


def _cuts_by_weight(one: Pass) -> dict[int, _Cut]:
    """For each weight that the loss was computed from, by its id: a cut on some way from it to the loss."""
    behind = _cuts_by_value(one)
    found: dict[int, _Cut] = {}
    for value, cut in behind.items():
        maker = one.tape.op_of(value)
        module = maker.scope.site.ref() if maker and maker.spec.is_folded and maker.scope.site else None
        if module is not None:
            found |= dict.fromkeys(map(id, module.parameters()), cut)
        elif value.op == OUTSIDE and (tensor := value.tensor()) is not None:
            found |= dict.fromkeys(map(id, leaves_behind(tensor)), cut)
    return found


def _cuts_by_value(one: Pass) -> dict[Value, _Cut]:
    """Walk back from the loss, and give each value that has a graph the first cut after it."""
    behind: dict[Value, _Cut] = {}
    for rebuilt in rebuilt_tensors(one):
        behind[rebuilt.source] = _Cut("python" if rebuilt.op.spec.role == "read" else "leaf", rebuilt.op, rebuilt.made)
    feeds = one.behind_the_loss | set(ancestors_on(one.tape, list(behind)))
    is_off_later = False  # as it is inside any reentrant checkpoint, which is then not to blame
    for op in reversed(one.tape.ops):
        results = [value for value in op.outputs if value in feeds]
        cut = next((behind[value] for value in results if value in behind), None)
        is_discrete = bool(results and differentiable(op)) and not any(value.is_inexact for value in results)
        is_a_new_leaf = op.spec.name in _ALWAYS_COPY and bool(differentiable(op))  # even with requires_grad=True
        has_no_graph = is_a_new_leaf or not any(value.requires_grad for value in results)
        if is_discrete or (cut is None and results and has_no_graph):
            is_off_later |= not (op.had_grad_mode or checkpoints.is_reentrant(op))
            cut = _Cut(how_it_cuts(op, results[0], is_off_later=is_off_later), op, results[0])
        if cut is None:
            continue
        # `detach().cpu().numpy()` is one cut, and the op that gives the numbers says most.
        for operand in differentiable(op) or (op.inputs[:1] if cut.how in ("python", "leaf") else ()):
            if operand not in behind or behind[operand].how == "discrete":  # which beside another is most likely meant
                behind[operand] = cut
    return behind

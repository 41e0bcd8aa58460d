"""The update doesn't happen, or is made from the wrong gradients."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fxdebug.capture.tape import Op
from fxdebug.job.job import Job
from fxdebug.job.optimiser import updates_any
from fxdebug.job.torch_optimisers import all_optimisers
from fxdebug.job.used_gradients import gradient_norms
from fxdebug.lint import symptoms
from fxdebug.lint.cases import Training
from fxdebug.lint.findings import Finding, at, found_at
from fxdebug.lint.steps import InspectedStep, Pass
from fxdebug.lint.weights import WatchedWeights
from fxdebug.schema.wording import dtype_name, rough

_FEW = 0.2  # of the elements that have a gradient


def no_step(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """Pass after pass leaves gradients in weights that never change, and their optimiser has never taken a step."""
    one, watched = step.shown, step.watched(step.leaves)
    if step.update is not None or not one.is_for_weights_alone() or any(weight.has_moved for weight in watched):
        return
    if "optimisers" not in training.memory:  # the search reads the whole heap
        holders = (found for found in all_optimisers() if updates_any(found, {weight.id for weight in watched}))
        training.memory["optimisers"] = {Job.current.optimisers.track(found): type(found).__name__ for found in holders}
    optimisers = training.memory["optimisers"]
    if any(tracked.steps for tracked in optimisers):
        return
    if optimisers:
        for weight in watched:
            weight.is_held = True
        names = {"optimiser": next(iter(optimisers.values())), "where": at(one.stack)}
        finding = Finding("no-step", one.backward_node(), one.stack, names)
    elif (op := _update_by_hand(one)) is not None:
        finding = found_at(one.tape, op, "not-in-place")
    else:
        return
    finding.symptom = symptoms.has_lasted
    finding.unmoved = watched
    finding.may_be_a_long_start = True  # such as passes that weigh up what to prune
    finding.times = 2
    yield finding


def _update_by_hand(one: Pass) -> Op | None:
    """A sum of a weight and another tensor, as in `p = p - lr * p.grad`, whose result nothing has used."""
    used = {value for op in one.tape.ops for value in op.inputs}
    for op in one.tape.ops:
        is_a_sum = op.spec.name in ("sub", "add") and len(op.inputs) == 2 and not op.targets
        if is_a_sum and op.scope is one.tape.root and op.inputs[0].is_parameter and used.isdisjoint(op.outputs):
            return op
    return None


def cleared_gradients(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """The backward pass has left gradients in the optimiser's weights, and at its step all are gone."""
    fed = [weight for weight in step.held if 0 < step.weights[weight].arrived < math.inf]
    if step.update is None or not fed or any(step.weights[weight].grad_norm for weight in step.held):
        return
    # A step may clear the gradients itself, once it has used them. Weight decay moves a weight whose gradient is 0.
    are_none = all(weight.grad is None for weight in fed)
    if are_none and any(weight.has_moved for weight in step.watched(fed)):
        return
    clipping = step.update.step.clipping
    if clipping is not None and clipping.max_norm == 0:
        finding = step.found_in_the_update("clipped-to-zero", fed, where=at(clipping.stack))
    else:
        finding = step.found_in_the_update("cleared", fed, where=at(step.passes[-1].stack))
    finding.starved = step.watched(fed)
    finding.symptom = None if step.is_the_only_optimiser and are_none else symptoms.is_flat
    yield finding


def is_thrown_away(one: Pass, weights: WatchedWeights) -> bool:
    """As the next pass of its step begins: whether this one's gradients have been cleared, and nothing was updated."""
    leaves = one.leaves()
    had_gradients = 0 < sum(weights[leaf].arrived for leaf in leaves) < math.inf
    if not (had_gradients and one.is_for_weights_alone()) or one.have_leaves_changed():
        return False
    return not any(gradient_norms(leaves))


def thrown_away_gradients(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """Of several passes from one line, a step uses only the last. Whoever copies each gradient also writes the sum."""
    *earlier, last = step.passes
    if step.update is None or not earlier:
        return
    are_lost = all(one.was_thrown_away and one.stack == last.stack for one in earlier)
    fed = [weight for weight in step.held if step.weights[weight].grad_norm]
    if are_lost and fed and last.are_gradients_as_left():
        yield step.found_in_the_update("thrown-away", fed, where=at(last.stack), passes=last.in_its_step)


def stale_gradients(step: InspectedStep, training: Training) -> Iterator[Finding]:
    if step.stale:
        finding = step.found_in_the_update("stale", step.stale)
        finding.times = 2
        yield finding


def vanished_rate(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """The learning rate is 0, or a thousandth of what it was. Whether it stays so is for the history to show."""
    rate = None if step.update is None else step.update.series.get("lr")
    if step.update is None or rate is None or not 0 <= rate <= symptoms.VANISHED * training.peak_rate:
        return
    is_scheduled = any("initial_lr" in group for group in step.update.optimiser.param_groups)  # and not by a plateau
    finding = step.found_in_the_update("rate-vanished" if training.peak_rate else "rate-zero", (), rate=rough(rate))
    finding.is_a_lint = False
    if training.peak_rate:
        finding.symptom = symptoms.has_lost_its_rate_early if is_scheduled else symptoms.has_no_rate
    else:
        finding.unmoved = step.watched(step.held)
        finding.may_be_a_long_start = is_scheduled  # a warm-up that counts epochs
        finding.symptom = symptoms.has_no_rate if step.is_the_only_optimiser else symptoms.never
    yield finding


def rounded_updates(step: InspectedStep, training: Training) -> Iterator[Finding]:
    """The step changes few of the elements that have a gradient, because their dtype can't hold so small a change."""
    rate = None if step.update is None else step.update.series.get("lr")
    measured = [weight for weight in step.trainable() if step.weights[weight].pushed and weight.ndim > 1]
    if not measured or not rate or rate < training.peak_rate / 2:  # it is meant to fade out
        return
    share = _share_moved(step, measured)
    is_narrow = all(weight.dtype in (torch.float16, torch.bfloat16) for weight in measured)
    if share < (_FEW if is_narrow else _FEW / 100):
        finding = step.found_in_the_update("rounded" if is_narrow else "too-small", measured, rate=rough(rate))
        finding.names |= {"dtype": dtype_name(measured[0].dtype), "share": f"{1 - share:.0%}"}
        finding.symptom = symptoms.is_flat
        yield finding


def _share_moved(step: InspectedStep, weights: Sequence[Tensor]) -> float:
    watched = step.watched(weights)
    return sum(one.moved for one in watched) / sum(one.pushed for one in watched)

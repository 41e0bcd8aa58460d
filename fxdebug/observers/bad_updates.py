"""What an update can show: spoiled weights or state, a clipping that overflowed, and a divergence.

A job survives them all, so they are reported and never raised.
"""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from fxdebug.blame.blame import Blame
from fxdebug.blame.surroundings import Surroundings
from fxdebug.capture.specs import Spec
from fxdebug.capture.tape import OUTSIDE, Op, RawStack, Tape, Value
from fxdebug.job.history import Row
from fxdebug.job.optimiser import courses
from fxdebug.job.step import Clipping, latest_step
from fxdebug.job.trained_models import Trained, trained_in_this_step
from fxdebug.job.update import Spoiled, Update
from fxdebug.reporting import publish
from fxdebug.reporting.describe import Moment
from fxdebug.schema.facts import as_fact
from fxdebug.schema.wording import dtype_name, rough

_MAX_NAMED = 3  # weights
_WILD = 1e8  # a gradient norm. In a step that has failed, whatever the update makes of it is no news.
_CLIP = Spec("clip_grad_norm", "clip_grad_norm_", is_update=True)


def judge(trained: Trained, moment: Moment, row: Row, update: Update | None, spoiled: Spoiled | None) -> None:
    """`update` is None for a step that was skipped."""
    check, course = trained.check, moment.course
    incidents = check.ledger.incidents
    incidents.turns += update is not None and course.watcher.is_turning(row.series["grad_norm"])
    if check.ledger.options.on_nonfinite == "ignore":
        return
    has_failed = any(one.has_failed for one in trained_in_this_step())
    if has_failed and (update is None or not row.series["grad_norm"] < _WILD):
        if spoiled is not None and spoiled.is_the_first:
            publish.mention_spread(check, moment)
        return
    blame, clipping = None, latest_step().clipping
    if update is not None and spoiled is not None:
        blame = _blame_step(trained, update, spoiled)
    elif update is not None and clipping is not None and _has_zeroed(row, update):
        blame = _blame_clipping(trained.tape(), update, clipping)
    elif course.watcher.has_just_diverged(row.series.get("loss", math.nan)):
        blame = _blame_divergence(trained.tape(), update, course.watcher.first or 0, row.series["loss"])
    elif update is not None and not has_failed and not any(other.has_bad_weights for _, other in courses.items()):
        incidents.end_all()
    if blame is not None:
        publish.report_failure(check, blame, None, moment)


def _has_zeroed(row: Row, update: Update) -> bool:
    return "max_norm" in row.series and row.series["grad_norm"] == math.inf and update.grad_norm == 0


def _blame_step(trained: Trained, update: Update, spoiled: Spoiled) -> Blame:
    tape = trained.tape()
    node = step_node(tape, update.optimiser, spoiled.weights)
    weights = _listed(trained, spoiled.weights, len(update.weights))
    subject = f"its {spoiled.state} for {weights}" if spoiled.state else weights
    blame = Blame(tape, "nonfinite", "update", node, f"{node.spec.target} put {spoiled.flag} into {subject}")
    blame.sequel = [node]
    blame.bad_values, node.facts = spoiled.bad_values, spoiled.facts
    return blame


def _blame_clipping(tape: Tape, update: Update, clipping: Clipping) -> Blame:
    node = _node(tape, _CLIP, update.weights, clipping.stack)
    message = "the gradients' norm is inf, so clipping set every gradient to 0, and this step learned nothing"
    blame = Blame(tape, "nonfinite", "update", node, message, sequel=[node])
    blame.facts = {"clipped_norm": as_fact(math.inf), "weight_dtype": dtype_name(clipping.dtype)}
    return blame


def _blame_divergence(tape: Tape, update: Update | None, first: float, loss: float) -> Blame:
    message = f"the loss shot up and has stayed there: it began at {rough(first)}, and is now {rough(loss)}"
    sequel = [] if update is None else [step_node(tape, update.optimiser, ())]
    return Blame(tape, "divergence", "update", None, message, error_type="Divergence", sequel=sequel)


def step_node(tape: Tape, optimiser: Optimizer, weights: Sequence[Tensor]) -> Op:
    """A node for the step that is running, with these weights as its operands."""
    spec = Spec("step", f"{type(optimiser).__name__}.step", "call_method", is_update=True)
    return _node(tape, spec, weights, Surroundings().stack())


def _node(tape: Tape, spec: Spec, weights: Sequence[Tensor], stack: RawStack) -> Op:
    known = {id(value.tensor()): value for value in tape.outsiders}
    node = Op(spec, tape.root, stack)
    for weight in weights[:_MAX_NAMED]:
        if (value := known.get(id(weight))) is None:
            value = Value(weight, OUTSIDE)
            value.is_parameter = True
        value.forget_screen()
        node.inputs.append(value)
    return node


def _listed(trained: Trained, weights: Sequence[Tensor], total: int) -> str:
    """`fc.weight, fc.bias and 4 more of its 8 weights`."""
    names = {id(weight): name for model in trained.live_models() for name, weight in model.named_parameters()}
    named = [names[id(weight)] for weight in weights[:_MAX_NAMED] if id(weight) in names]
    share = f"{len(weights):,} of {total:,} weights"
    return f"{share} ({', '.join(named)}{', …' * (len(weights) > len(named))})" if named else share

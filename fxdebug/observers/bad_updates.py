"""Reporting an update that spoiled the weights or its own state, or whose clipping overflowed.

A job survives these, so they are never raised.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from fxdebug.blame.blame import Blame
from fxdebug.job.job import Job
from fxdebug.job.observer import Observer, Update
from fxdebug.job.spoiled_weights import Spoiled
from fxdebug.job.step import Clipping
from fxdebug.job.trained_models import TrainedModel
from fxdebug.job.update_norms import UpdateNorms
from fxdebug.reporting import publish
from fxdebug.reporting.describe import Moment
from fxdebug.reporting.update_nodes import MAX_SHOWN, clip_node, step_node
from fxdebug.schema.facts import as_fact
from fxdebug.schema.wording import dtype_name


class BadUpdates(Observer):
    def update_ended(self, update: Update) -> None:
        trained, norms, spoiled = update.trained, update.norms, update.spoiled
        if trained is None or norms is None or trained.check.options.on_nonfinite == "ignore":
            return
        check = trained.check
        if update.is_explained:
            if spoiled is not None and spoiled.is_the_first:
                publish.mention_spread(check, update.number)
        elif spoiled is not None:
            blame = _blame_step(trained, norms, spoiled)
            publish.report_failure(check, blame, None, Moment(update.tracked, update.number))
        elif update.step.clipping is not None and update.is_zeroed:
            blame = _blame_clipping(trained, norms, update.step.clipping)
            publish.report_failure(check, blame, None, Moment(update.tracked, update.number))
        elif check.incidents.open and _has_gone_well(update):
            check.incidents.close_all()


def _has_gone_well(update: Update) -> bool:
    return not update.follows_a_failure and not Job.current.optimisers.have_bad_weights()


def _blame_step(trained: TrainedModel, norms: UpdateNorms, spoiled: Spoiled) -> Blame:
    tape = trained.tape()
    node = step_node(tape, norms.optimiser, spoiled.weights)
    node.facts = spoiled.facts
    weights = _listed(trained, spoiled.weights, len(norms.weights))
    subject = f"its {spoiled.state} for {weights}" if spoiled.state else weights
    message = f"{node.spec.target} put {spoiled.flag} into {subject}"
    return Blame(tape, "nonfinite", "update", node, message, sequel=[node], bad_values=spoiled.bad_values)


def _blame_clipping(trained: TrainedModel, norms: UpdateNorms, clipping: Clipping) -> Blame:
    tape = trained.tape()
    node = clip_node(tape, norms.weights, clipping.stack)
    message = "the gradients' norm is inf, so clipping set every gradient to 0, and this step learned nothing"
    blame = Blame(tape, "nonfinite", "update", node, message, sequel=[node])
    blame.facts = {"clipped_norm": as_fact(math.inf), "weight_dtype": dtype_name(clipping.dtype)}
    return blame


def _listed(trained: TrainedModel, weights: Sequence[Tensor], total: int) -> str:
    """Such as `2 of 8 weights (fc.weight, fc.bias)`."""
    names = trained.weight_names()
    named = [names[id(weight)] for weight in weights[:MAX_SHOWN] if id(weight) in names]
    share = f"{len(weights):,} of {total:,} weights"
    if not named:
        return share
    if len(weights) > len(named):
        named.append("…")
    return f"{share} ({', '.join(named)})"

"""What the weights say of a loss that stays high: whether the updates have raised it, or the task has."""

import itertools
import math
from collections import defaultdict
from statistics import fmean, median_low

from fxdebug.job.history import Row
from fxdebug.job.optimiser import TrackedOptimiser

_WINDOW = 60  # steps
_SAMPLE = 16  # weights
_WILD = 0.12  # of a weight's first norm, by which each update changes its norm. At a rate of 0.1, Adam reaches 0.06.
_LEAST_WEIGHTS = 4  # a linear model's weights take their size from the data, and not from where they began
_LEAP = 30  # times the loss before


def are_updates_wild(tracked: TrackedOptimiser) -> bool:
    """Whether the recent updates have each changed most weights by a good part of the size that they began with."""
    norms: dict[int, list[float]] = defaultdict(list)
    for row in tracked.log.rows.latest(_WINDOW):
        every = len(row.parameters) // _SAMPLE | 1  # odd, since weights and biases take turns
        for key, norm in zip(row.parameters[::every], row.weight_norms[::every], strict=True):
            norms[key].append(norm)
    first = tracked.weight_check.first_norms
    strides = [
        fmean(abs(after - before) for before, after in itertools.pairwise(curve)) / max(first[key], 1)
        for key, curve in norms.items()
        if key in first and len(curve) > _WINDOW / 3
    ]
    return len(strides) >= _LEAST_WEIGHTS and median_low(strides) > _WILD


def level_of_a_new_task(tracked: TrackedOptimiser) -> float | None:
    """The loss to which new targets or a new weight of the loss have lifted it, if the updates have added nothing."""
    rows = [row for row in tracked.log.rows.latest(2 * _WINDOW) if row.weight_norms and "loss" in row.series]
    for earlier, before, at in zip(rows, rows[1:], rows[2:], strict=False):
        level = at.series["loss"]
        if level > _LEAP * abs(before.series["loss"]) and _has_only_the_loss_leapt(earlier, before, at):
            later = [row.series["loss"] for row in rows if row.step >= at.step]
            if median_low(later[-5:]) < 3 * level and _growth(before, rows[-1]) < 10:
                return level
    return None


def _has_only_the_loss_leapt(earlier: Row, before: Row, at: Row) -> bool:
    has_new_rate = before.series.get("lr", 0) > 1.5 * earlier.series.get("lr", 0)
    has_new_inputs = at.series.get("input_max", 0) > 5 * before.series.get("input_max", 0)
    return not has_new_rate and not has_new_inputs and _growth(earlier, before) < 1.05


def _growth(before: Row, after: Row) -> float:
    """The factor by which the weight grew that grew most. One that starts near 0 grows by any factor."""
    norms = dict(zip(before.parameters, before.weight_norms, strict=True))
    pairs = zip(after.parameters, after.weight_norms, strict=True)
    return max((norm / max(norms[key], 1) for key, norm in pairs if key in norms), default=math.inf)

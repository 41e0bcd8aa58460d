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
_LIFTED = 30  # times the last low loss
_SETTLING = 10  # steps, in which a loss that has found its new level rises less than threefold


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


def level_of_a_new_task(tracked: TrackedOptimiser, began: float) -> float | None:
    """The loss to which new data or a new weight of the loss have lifted it, if the updates have added nothing."""
    rows = [row for row in tracked.log.rows.latest(2 * _WINDOW) if row.weight_norms and "loss" in row.series]
    losses = [abs(row.series["loss"]) for row in rows]
    earlier = losses[:-_SETTLING]
    low = max(began, 2 * min(earlier, default=0))
    foot = max((at for at, loss in enumerate(earlier) if loss <= low), default=0)
    if foot == 0 or _growth(rows[foot - 1], rows[-1]) >= 10:
        return None
    level = _highest_loss_of_the_same_weights(rows[foot - 1 : -_SETTLING], rows[-1])
    return level if level > _LIFTED * losses[foot] and median_low(losses[-5:]) < 3 * level else None


def _highest_loss_of_the_same_weights(rows: list[Row], latest: Row) -> float:
    """The highest loss before the rate jumped or a weight doubled. One odd batch of inputs is no task."""
    level = 0.0
    for before, row in itertools.pairwise(rows):
        if row.series.get("input_max", 0) <= 5 * latest.series.get("input_max", 0):
            level = max(level, row.series["loss"])
        if row.series.get("lr", 0) > 1.5 * before.series.get("lr", 0) or _growth(rows[0], row) > 2:
            break
    return level


def _growth(before: Row, after: Row) -> float:
    """The factor by which the weight grew that grew most. One that starts near 0 grows by any factor."""
    norms = dict(zip(before.parameters, before.weight_norms, strict=True))
    pairs = zip(after.parameters, after.weight_norms, strict=True)
    return max((norm / max(norms[key], 1) for key, norm in pairs if key in norms), default=math.inf)

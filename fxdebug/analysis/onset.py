"""When a history left its course: the step at which its rise began, and the last that was still ordinary."""

import dataclasses
import itertools
from collections.abc import Sequence
from statistics import median, median_low

from fxdebug.schema.curves import Points, points, weight_norm
from fxdebug.schema.data import History

LOOK_BACK = 20  # points: the stretch that gives the usual level before a step
GROWN, FAR, BLOWN_UP = 3, 10, 100  # times: the three degrees of a rise

_LASTS = 3  # points. A shorter rise came suddenly.
_RISES = {
    "loss": FAR,
    "grad_norm": BLOWN_UP,
}  # times the earlier level; the first series that has risen gives the onset
_AS_AT_FIRST = 1.2  # times the first value
_STEADY = 1.5  # times, within the look-back


def dated(history: History, *, has_diverged: bool) -> History:
    """The history with its onset and its last calm step. A loss that is known to have diverged need not be huge."""
    onset = _onset_of_a_divergence(history) if has_diverged else find_onset(history)
    return dataclasses.replace(
        history, onset=onset, calm_until=_last_calm_step(history, onset or step_after_a_blow_up(history))
    )


def find_onset(history: History) -> int | None:
    """The step at which a rise began that lasts to the history's end."""
    onsets = (_start_of_rise(history, _curve_of(history, name), by, FAR) for name, by in _RISES.items())
    return next(filter(None, onsets), None)


def step_after_a_blow_up(history: History) -> int | None:
    """For a failure that came too fast to have an onset: the step after a late update that made a weight huge."""
    late = (weight_norm(history, name)[-_LASTS - 1 :] for name in history.weight_norms)
    pairs = (pair for norms in late for pair in itertools.pairwise(norms))
    return min((step + 1 for (_, was), (step, norm) in pairs if norm > BLOWN_UP * max(was, 1)), default=None)


def _onset_of_a_divergence(history: History) -> int | None:
    curve = _curve_of(history, "loss")
    if not curve:
        return None
    onset = _start_of_rise(history, curve, GROWN, GROWN)
    left_its_start = min(max(step for step, loss in curve if loss <= _AS_AT_FIRST * curve[0][1]) + 1, curve[-1][0])
    if onset is None:
        return left_its_start
    # Under a warm-up the loss climbs with the rate, so any step of the way looks calm beside the last few.
    rates = [
        rate for step, rate in points(history.steps, history.series.get("lr", ())) if left_its_start <= step <= onset
    ]
    is_one_climb = len(rates) > 1 and all(before < after for before, after in itertools.pairwise(rates))
    return left_its_start if is_one_climb else onset


def _curve_of(history: History, name: str) -> Points:
    """A series' finite points. If it shoots up and then overflows, that last step counts as high too."""
    curve = history.series.get(name, ())
    finite = points(history.steps, curve)
    signed = [value for value in curve if isinstance(value, int | float)]
    if min(signed[-_LASTS:], default=0) > 0:  # it ends high, so a fall below 0 was no part of the rise
        finite = [(step, max(value, 0)) for (step, _), value in zip(finite, signed, strict=False)]
    if len(finite) > 1 and isinstance(curve[-1], str):
        (_, before), (_, last) = finite[-2:]
        if last > FAR * before:
            finite.append((history.steps[-1], last))
    return finite


def _start_of_rise(history: History, curve: Points, factor: float, above_the_first: float) -> int | None:
    """The first step of a rise by `factor` that lasts to the curve's end. Of a rise in stages, that of the first."""
    values = [value for _, value in curve]
    if len(values) <= _LASTS or min(values[-_LASTS:]) < above_the_first * max(values[0], 1):
        return None  # at most, it has come back from a low
    calm = _last_point_before_a_rise(values, factor)
    if calm is None:
        return None
    foot = _foot_of_the_slope(values, calm)
    if (recovered := _end_of_a_recovery(values, foot)) is not None:
        return curve[recovered + 1][0]
    start = curve[foot + 1][0]
    earlier = _start_of_rise(history, curve[: foot + 1], factor, above_the_first)
    return start if earlier is None or _was_harmless(history, earlier, start) else earlier


def _last_point_before_a_rise(values: Sequence[float], factor: float) -> int | None:
    """The last calm point that lies `factor` below the end, if the curve has really left its level there."""
    low = min(values[-_LASTS:]) / factor
    for at in reversed(range(len(values) - _LASTS)):
        if values[at] < low and _is_calm(values, at):
            # A noisy curve dips now and then, and a slow rise is calm at every point.
            level = _level(values, at)
            return at if level < low and median(values[at + 1 :]) >= GROWN * level else None
    return None


def _foot_of_the_slope(values: Sequence[float], at: int) -> int:
    """Go back over the gentle start of a rise, whose points still pass for calm."""
    while at >= LOOK_BACK // 4 and values[at] > 1.1 * _level(values, at) and _rises_steadily(values, at):
        at -= 1
    return at


def _end_of_a_recovery(values: Sequence[float], foot: int) -> int | None:
    """If a rise began with a spike that the job survived: the last point that was back where the curve began."""
    for at in reversed(range(foot + _LASTS + 1, len(values) - 1)):
        since = at - _LASTS + 1
        settled, peak = max(values[since : at + 1]), max(values[foot + 1 : since])
        if settled <= _AS_AT_FIRST * values[0] and peak > FAR * settled:
            return at
    return None


def _was_harmless(history: History, first: int, end: int) -> bool:
    """Whether a stage of the rise has lasted and left the weights as they were, as a new task does."""
    curves = (weight_norm(history, name) for name in history.weight_norms)
    stages = ([norm for step, norm in curve if first - 2 <= step <= end - 2] for curve in curves)
    growths = [max(norms) / max(norms[0], 1) for norms in stages if norms]
    return end - first >= LOOK_BACK and bool(growths) and max(growths) < GROWN


def _level(values: Sequence[float], at: int) -> float:
    """The level before a point. The point itself has no part in it, or one of the first few would be its own norm."""
    return median_low(values[max(at - LOOK_BACK, 0) : at] or values[:1])


def _is_calm(values: Sequence[float], at: int) -> bool:
    return values[at] <= 2 * _level(values, at)


def _rises_steadily(values: Sequence[float], at: int) -> bool:
    recent = values[max(at - 4, 0) : at + 1]
    return list(recent) == sorted(recent)


def _last_calm_step(history: History, onset: int | None) -> int | None:
    """The last step whose numbers are usual ones: 0 if only those before the first are, and None if all are.

    The loss is the last to show trouble, so this goes back to before the weights, the rate or the inputs rose.
    """
    if onset is None:
        return None
    weights = [weight_norm(history, name) for name in history.weight_norms]
    causes = [points(history.steps, history.series.get(name, ())) for name in ("lr", "input_max")]
    for step in reversed(history.steps):
        if step >= onset - 1:  # the update before the onset has brought it about
            continue
        # A weight that starts from 0 grows by any factor, and healthily.
        has_grown = any(_has_risen(curve, step, _STEADY, slack=0.1) for curve in weights)
        if not has_grown and not any(_has_risen(curve, step, _STEADY, slack=0) for curve in causes):
            return step
    return 0


def _has_risen(curve: Points, until: int, factor: float, slack: float) -> bool:
    recent = [value for step, value in curve if step <= until][-LOOK_BACK:]
    return bool(recent) and recent[-1] > factor * recent[0] + slack

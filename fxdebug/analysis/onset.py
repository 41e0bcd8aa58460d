"""When a history left its course: the step at which its rise began, and the last that was still ordinary."""

import dataclasses
import itertools
from collections.abc import Sequence
from statistics import median, median_low

from fxdebug.schema.curves import Points, points, weight_norm
from fxdebug.schema.data import History

LOOK_BACK = 20  # points: the stretch that gives the usual level before a step

_LASTS = 3  # points. A shorter rise came suddenly.
_RISES = {"loss": 10, "grad_norm": 100}  # times the earlier level; the first series that has risen gives the onset
_GROWN = 3  # times
_FAR = 10  # times
_BLOWN_UP = 100  # times, in one update
_STEADY = 1.5  # times, within the look-back


def dated(history: History, *, has_diverged: bool) -> History:
    """The history with its onset and its last calm step. A loss that is known to have diverged need not be huge."""
    onset = _onset_of_a_divergence(history) if has_diverged else find_onset(history)
    return dataclasses.replace(
        history, onset=onset, calm_until=_last_calm_step(history, onset or step_after_a_blow_up(history))
    )


def find_onset(history: History) -> int | None:
    """The step at which a rise began that lasts to the history's end."""
    onsets = (_start_of_rise(history, _curve_of(history, name), by, _FAR) for name, by in _RISES.items())
    return next(filter(None, onsets), None)


def step_after_a_blow_up(history: History) -> int | None:
    """For a failure that came too fast to have an onset: the step after a late update that made a weight huge."""
    late = (weight_norm(history, name)[-_LASTS - 1 :] for name in history.weight_norms)
    pairs = (pair for norms in late for pair in itertools.pairwise(norms))
    return min((step + 1 for (_, was), (step, norm) in pairs if norm > _BLOWN_UP * max(was, 1)), default=None)


def _onset_of_a_divergence(history: History) -> int | None:
    curve = _curve_of(history, "loss")
    if not curve:
        return None
    onset = _start_of_rise(history, curve, _GROWN, _GROWN)
    left_its_start = min(max(step for step, loss in curve if loss <= 1.2 * curve[0][1]) + 1, curve[-1][0])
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
    if len(finite) > 1 and isinstance(curve[-1], str):
        (_, before), (_, last) = finite[-2:]
        if last > _FAR * before:
            finite.append((history.steps[-1], last))
    return finite


def _start_of_rise(history: History, curve: Points, factor: float, above_the_first: float) -> int | None:
    values = [value for _, value in curve]
    if len(values) <= _LASTS:
        return None
    end = min(values[-_LASTS:])
    if end < above_the_first * max(values[0], 1):  # it has only come back from a low
        return None
    calm = (at for at in reversed(range(len(values) - _LASTS)) if _is_calm(values, at) and values[at] * factor < end)
    last = next(calm, None)
    if last is None or _level(values, last) * factor >= end:
        return None
    # A noisy curve dips now and then, and a slow rise is calm at every point.
    if median(values[last + 1 :]) < _GROWN * _level(values, last):
        return None
    while last >= LOOK_BACK // 4 and values[last] > 1.1 * _level(values, last) and _rises_steadily(values, last):
        last -= 1
    start = curve[last + 1][0]
    earlier = _start_of_rise(history, curve[: last + 1], factor, above_the_first)  # it may have risen in stages
    return start if earlier is None or _was_harmless(history, earlier, start) else earlier


def _was_harmless(history: History, first: int, end: int) -> bool:
    """Whether a stage of the rise has lasted and left the weights as they were, as a new task does."""
    curves = (weight_norm(history, name) for name in history.weight_norms)
    stages = ([norm for step, norm in curve if first - 2 <= step <= end - 2] for curve in curves)
    growths = [max(norms) / max(norms[0], 1) for norms in stages if norms]
    return end - first >= LOOK_BACK and bool(growths) and max(growths) < _GROWN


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

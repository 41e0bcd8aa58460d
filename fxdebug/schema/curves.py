"""Reading the numbers of a history and of a range, the same for the hints and for the pictures."""

from collections.abc import Sequence
from statistics import median_low

from fxdebug.schema.data import History
from fxdebug.schema.facts import Curve

Points = list[tuple[int, float]]  # steps, each with a number

_RECENT = 5  # measurements


def known(steps: Sequence[int], curve: Curve) -> Points:
    """The steps in which a curve has a value, which may be NaN or inf."""
    return [(step, float(value)) for step, value in zip(steps, curve, strict=False) if value is not None]


def points(steps: Sequence[int], curve: Curve) -> Points:
    """The steps in which a curve is finite, each with its absolute value."""
    pairs = zip(steps, curve, strict=False)
    return [(step, abs(value)) for step, value in pairs if isinstance(value, int | float)]


def peak_of(ends: Curve) -> float:
    """The greatest magnitude within a range."""
    return max(abs(float(end or 0)) for end in ends)


def weight_norm(history: History, name: str) -> Points:
    """A weight's finite norm after each step. Step 0 has that from before the first."""
    first = [(0, history.first_weight_norms[name])] if name in history.first_weight_norms else []
    return first + points(history.steps, history.weight_norms.get(name, ()))


def usual_norm(history: History, name: str) -> float | None:
    """A weight's norm before the trouble, or None if there was no trouble or no before."""
    calm = _calm_until(history)
    norms = [] if calm is None else [norm for step, norm in weight_norm(history, name) if step <= calm]
    return norms[-1] if norms else None


def usual_peak(history: History, peaks: Points) -> float | None:
    """The size of a tensor before the trouble. That of the first step is from before any update."""
    calm = _calm_until(history)
    usual = [peak for step, peak in peaks if calm is None or step <= calm or step == history.steps[0]]
    return median_low(usual[-_RECENT:]) if usual else None  # a sudden rise is measured too, and is no usual size


def _calm_until(history: History) -> int | None:
    """A report of an earlier release has only the onset."""
    if history.calm_until is None and history.onset is not None:
        return history.onset - 2
    return history.calm_until

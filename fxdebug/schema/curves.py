"""Reading the numbers of a history and of a range, the same for the hints and for the pictures."""

from collections.abc import Sequence

from fxdebug.schema.facts import Curve

Points = list[tuple[int, float]]  # steps, each with a number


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

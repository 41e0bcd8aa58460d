"""A history as a few lines of text."""

import math
from collections.abc import Sequence

from fxdebug.schema.data import History, Run
from fxdebug.schema.facts import Curve
from fxdebug.schema.wording import rough

BARS = "▁▂▃▄▅▆▇█"

_WIDTH = 24
_MIN_STEPS = 4
_TITLES = {"loss": "loss", "grad_norm": "grad norm", "lr": "lr", "loss_scale": "loss scale", "input_max": "inputs"}


def rows(run: Run) -> list[tuple[str, str]]:
    """A title and a line for each series. An exception gets none, unless something had been building up."""
    history = run.history
    if history is None or run.failure is None or len(history.steps) < _MIN_STEPS:
        return []
    if run.failure.kind == "exception" and history.onset is None:
        return []
    first = _first_shown(history)
    curves = {title: _known(history.series.get(name, ())[first:]) for name, title in _TITLES.items()}
    lines = [(title, f"{sparkline(v)}   {rough(v[0])} → {rough(v[-1])}") for title, v in curves.items() if v]
    verdict = "it came suddenly" if history.onset is None else f"it built up from step {history.onset:,}"
    return [("steps", f"{history.steps[first]:,} to {history.steps[-1]:,}: {verdict}"), *lines]


def sparkline(values: Sequence[float]) -> str:
    """Each bar is the highest of its stretch, on a logarithmic scale if they differ widely. `!` is NaN or inf."""
    count = min(len(values), _WIDTH)
    stretches = [values[len(values) * at // count : len(values) * (at + 1) // count] for at in range(count)]
    highs = [max(stretch) if all(map(math.isfinite, stretch)) else None for stretch in stretches]
    finite = [high for high in highs if high is not None]
    low, top = min(finite, default=0), max(finite, default=0)
    scale = math.log if 0 < 100 * low < top else lambda value: value / 2  # halves, so that the span is finite
    span = scale(top) - scale(low)

    def bar(high: float | None) -> str:
        if high is None:
            return "!"
        return BARS[round((scale(high) - scale(low)) / span * (len(BARS) - 1)) if span else 0]

    return "".join(map(bar, highs))


def _known(curve: Curve) -> list[float]:
    return [float(value) for value in curve if value is not None]


def _first_shown(history: History) -> int:
    """As much of the course before the onset as has come after it, so that the turn is in the middle."""
    if history.onset is None:
        return max(len(history.steps) - 4 * _WIDTH, 0)
    after = sum(step >= history.onset for step in history.steps)
    return max(len(history.steps) - max(2 * after, _WIDTH), 0)

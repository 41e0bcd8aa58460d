"""A history as a few lines of text."""

import math
from collections.abc import Sequence

from fxdebug.render.view.chart import Scale, first_shown, whose_steps
from fxdebug.schema.curves import known
from fxdebug.schema.data import Comparison, Run
from fxdebug.schema.wording import rough

BARS = "▁▂▃▄▅▆▇█"

_WIDTH = 24
_MIN_STEPS = 4
_TITLES = {"loss": "loss", "grad_norm": "grad norm", "lr": "lr", "loss_scale": "loss scale", "input_max": "inputs"}


def rows(run: Run) -> list[tuple[str, str]]:
    """A title and a line for each series. An exception gets none, unless something had been building up."""
    history = run.history
    if run.comparison and run.failure and run.failure.kind == "mismatch":
        return _error_rows(run, run.comparison)
    if history is None or run.failure is None or len(history.steps) < _MIN_STEPS:
        return []
    if run.failure.kind == "exception" and history.onset is None:
        return []
    first = first_shown(history, _WIDTH)
    verdict = "it came suddenly" if history.onset is None else f"it built up from step {history.onset:,}"
    lines = [("steps", f"{history.steps[first]:,} to {history.steps[-1]:,}{whose_steps(run)}: {verdict}")]
    for name, title in _TITLES.items():
        if points := known(history.steps[first:], history.series.get(name, ())[first:]):
            lines.append((title, _with_ends([value for _, value in points])))
    return lines


def _error_rows(run: Run, comparison: Comparison) -> list[tuple[str, str]]:
    """A comparison's errors, in the order of the forward pass and of the backward pass."""
    names = [node.name for node in run.nodes if node.op != "get_attr"]
    forward = [comparison.errors[name] for name in names if name in comparison.errors]
    backward = [comparison.gradient_errors[name] for name in reversed(names) if name in comparison.gradient_errors]
    return [
        (title, f"{_with_ends([float(error or 0) for error in errors])}, over {len(errors):,} nodes")
        for title, errors in (("error", forward), ("grad error", backward))
        if len(errors) >= _MIN_STEPS
    ]


def _with_ends(values: Sequence[float]) -> str:
    """`▁▂▅█   4.7 → 1.1e+08`."""
    return f"{sparkline(values)}   {rough(values[0])} → {rough(values[-1])}"


def sparkline(values: Sequence[float]) -> str:
    """The values as bars, each the highest of its stretch, on a log scale if they differ widely. `!` is NaN or inf."""
    count = min(len(values), _WIDTH)
    stretches = [values[len(values) * at // count : len(values) * (at + 1) // count] for at in range(count)]
    highs = [max(stretch) if all(map(math.isfinite, stretch)) else None for stretch in stretches]
    scale = Scale([high for high in highs if high is not None])
    return "".join("!" if high is None else BARS[round(scale.share(high) * (len(BARS) - 1))] for high in highs)

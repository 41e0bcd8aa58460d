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
        return _spread(run, run.comparison)
    if history is None or run.failure is None or len(history.steps) < _MIN_STEPS:
        return []
    if run.failure.kind == "exception" and history.onset is None:
        return []
    first = first_shown(history, _WIDTH)
    shown = {
        title: known(history.steps[first:], history.series.get(name, ())[first:]) for name, title in _TITLES.items()
    }
    curves = {title: [value for _, value in points] for title, points in shown.items()}
    lines = [(title, f"{sparkline(v)}   {rough(v[0])} → {rough(v[-1])}") for title, v in curves.items() if v]
    verdict = "it came suddenly" if history.onset is None else f"it built up from step {history.onset:,}"
    return [("steps", f"{history.steps[first]:,} to {history.steps[-1]:,}{whose_steps(run)}: {verdict}"), *lines]


def _spread(run: Run, comparison: Comparison) -> list[tuple[str, str]]:
    """The errors in the order of their travel: with the ops, and for gradients against them."""
    names = [node.name for node in run.nodes if node.op != "get_attr"]
    lines = []
    for title, errors, order in (
        ("error", comparison.errors, names),
        ("grad error", comparison.gradient_errors, names[::-1]),
    ):
        if len(found := [float(errors[name] or 0) for name in order if name in errors]) >= _MIN_STEPS:
            lines.append(
                (title, f"{sparkline(found)}   {rough(found[0])} → {rough(found[-1])}, over {len(found):,} nodes")
            )
    return lines


def sparkline(values: Sequence[float]) -> str:
    """Each bar is the highest of its stretch, on a logarithmic scale if they differ widely. `!` is NaN or inf."""
    count = min(len(values), _WIDTH)
    stretches = [values[len(values) * at // count : len(values) * (at + 1) // count] for at in range(count)]
    highs = [max(stretch) if all(map(math.isfinite, stretch)) else None for stretch in stretches]
    scale = Scale([high for high in highs if high is not None])
    return "".join("!" if high is None else BARS[round(scale.share(high) * (len(BARS) - 1))] for high in highs)

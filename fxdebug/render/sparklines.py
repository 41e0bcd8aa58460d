"""A history as a few lines of text."""

import math
from collections.abc import Callable, Sequence

from fxdebug.render.view import chart
from fxdebug.render.view.chart import Scale, ends_of, first_shown, mean, whose_steps
from fxdebug.schema.curves import known
from fxdebug.schema.data import Comparison, Run
from fxdebug.schema.wording import amount, rough

BARS = "▁▂▃▄▅▆▇█"

_WIDTH = 24
_MIN_STEPS = 4
_STEPS_IN_A_BAR = 5  # at least, where a bar is a mean
_TITLES = {"loss": "loss", "grad_norm": "grad norm", "lr": "lr", "loss_scale": "loss scale", "input_max": "inputs"}
_MEMORY = {"host_memory": "host", "device_memory": "device"}


def rows(run: Run) -> list[tuple[str, str]]:
    """A title and a line for each series. An exception gets none, unless something had been building up."""
    history = run.history
    if run.comparison and run.failure and run.failure.kind == "mismatch":
        return _error_rows(run, run.comparison)
    if history is None or run.failure is None or len(history.steps) < _MIN_STEPS:
        return []
    if chart.shows_the_whole_job(run):
        return _rows_of_the_whole_job(run)
    if run.failure.kind == "exception" and history.onset is None:
        return []
    first = first_shown(history, _WIDTH)
    verdict = "it came suddenly" if history.onset is None else f"it built up from step {history.onset:,}"
    lines = [("steps", f"{history.steps[first]:,} to {history.steps[-1]:,}{whose_steps(run)}: {verdict}")]
    for name, title in _TITLES.items():
        if points := known(history.steps[first:], history.series.get(name, ())[first:]):
            lines.append((title, _with_ends([value for _, value in points])))
    return lines


def _rows_of_the_whole_job(run: Run) -> list[tuple[str, str]]:
    """The curves, with no verdict on how they went."""
    lines = []
    for name, points in chart.curves_of_the_whole_job(run).items():
        values = [value for _, value in points]
        ends = ends_of(values, is_noisy=name == "loss")
        first, last = (amount(end * 2**20) if name in chart.MEMORY else rough(end) for end in ends)
        steps = f"steps {points[0][0]:,} to {points[-1][0]:,}"
        lines.append((_MEMORY.get(name) or _TITLES[name], f"{_levels(values)}   {first} → {last}, {steps}"))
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
    return _bars(_each_stretch(values, _WIDTH, max))


def _levels(values: Sequence[float]) -> str:
    """The values as bars, each the mean of its stretch, on a scale that holds 0. Noise then looks flat."""
    width = min(max(len(values) // _STEPS_IN_A_BAR, _WIDTH // 3), _WIDTH)
    return _bars(_each_stretch(values, width, mean), 0)


def _each_stretch(
    values: Sequence[float], width: int, sum_up: Callable[[Sequence[float]], float]
) -> list[float | None]:
    """One number for each of at most `width` stretches, or None for one that holds NaN or inf."""
    count = min(len(values), width)
    stretches = [values[len(values) * at // count : len(values) * (at + 1) // count] for at in range(count)]
    return [sum_up(stretch) if all(map(math.isfinite, stretch)) else None for stretch in stretches]


def _bars(heights: list[float | None], *also_in_scale: float) -> str:
    scale = Scale([*(height for height in heights if height is not None), *also_in_scale])
    return "".join("!" if height is None else BARS[round(scale.share(height) * (len(BARS) - 1))] for height in heights)

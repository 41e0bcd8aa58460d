"""The history as charts: which steps are shown, on which scale, and where each point and tick lies.

Places are whole numbers from 0 to `SIZE`, from the left and from the top. The SVG and the viewer stretch them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxdebug.render.view.mistakes import is_a_mistake
from fxdebug.schema.curves import Points, known, peak_of
from fxdebug.schema.data import History, Node, Run
from fxdebug.schema.facts import Curve
from fxdebug.schema.wording import is_short_of_memory, rough
from fxdebug.text import clip_middle

SIZE = 1000
MEMORY = ("host_memory", "device_memory")

Tick = tuple[int, str]

_SERIES = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate"}
_TITLES = _SERIES | {"host_memory": "host memory, MiB", "device_memory": "device memory, MiB"}
_LEAST_STEPS = 48
_VERBS = {"divergence": "reported", "mistake": "reported", "killed": "killed"}
_WIDE = 100  # times, between the least and the greatest value
_MAX_TICKS = 4
_STEPS_IN_AN_END = 10  # at least, of a noisy curve


@dataclass(frozen=True)
class Plot:
    """One curve."""

    title: str
    caption: str  # its first and last value
    lines: list[list[tuple[int, int]]]  # a value that is not finite breaks the line
    gaps: list[int]  # the steps of those values
    ticks: list[Tick]


@dataclass(frozen=True)
class Chart:
    """Curves above one another, over the same steps."""

    plots: list[Plot]
    ticks: list[Tick]
    onset: Tick | None
    end: Tick | None  # the failure
    axis: str


def of_the_job(run: Run) -> Chart | None:
    """The loss, the gradient norm and the learning rate, if the failure built up. Or else the whole job's."""
    history, failure = run.history, run.failure
    if history and shows_the_whole_job(run):
        return _chart(run, {_TITLES[name]: points for name, points in curves_of_the_whole_job(run).items()})
    if history is None or failure is None or (history.onset is None and failure.kind != "divergence"):
        return None
    return _chart(run, {title: _recent(history, history.series.get(name, ())) for name, title in _SERIES.items()})


def of_node(run: Run, node: Node) -> Chart | None:
    """A parameter's norms, or the largest magnitude of an op's result in the steps that measured it."""
    if (history := run.history) is None:
        return None
    if node.kind == "parameter":
        tables = {"weight norm": history.weight_norms, "gradient norm": history.grad_norms}
        return _chart(run, {title: _recent(history, table.get(node.target, ())) for title, table in tables.items()})
    peaks = dict(known(history.peak_steps, history.peaks.get(node.name, ())))
    if peaks and run.ranges and run.training_step and (ends := run.ranges.values.get(node.name)):
        peaks[run.training_step] = peak_of(ends)
    since = history.steps[first_shown(history, _LEAST_STEPS)] if history.steps else 0
    recent = sorted(point for point in peaks.items() if point[0] >= since)
    return _chart(run, {"largest magnitude": recent if len(recent) > 2 else sorted(peaks.items())})


def shows_the_whole_job(run: Run) -> bool:
    """Whether its curves are a background to one cause, and not the way to an overflow."""
    if run.failure is None:
        return False
    return run.failure.kind in ("mistake", "hang", "killed") or run.failure.phase == "data" or is_short_of_memory(run)


def curves_of_the_whole_job(run: Run) -> dict[str, Points]:
    """Those that bear on the failure, of the loss, the learning rate and the memory, which is in MiB."""
    history = run.history or History((), {}, None)
    curves = {name: known(history.steps, history.series.get(name, ())) for name in _curves_for(run)}
    if len({rate for _, rate in curves.get("lr", ())}) < 2:
        curves.pop("lr", None)
    for name in MEMORY:
        is_used = any(size for _, size in curves.get(name, ()))
        curves[name] = [(step, size / 2**20) for step, size in curves[name]] if is_used else []
    return {name: points for name, points in curves.items() if len(points) > 1}


def _curves_for(run: Run) -> tuple[str, ...]:
    kind = run.failure.kind if run.failure else ""
    if kind == "killed":
        return "loss", *MEMORY
    if kind == "mistake" and not (run.mistake and run.mistake.rule == "kept-graphs"):
        return "loss", "lr"
    return () if kind == "hang" else MEMORY


def ends_of(values: Sequence[float], *, is_noisy: bool) -> tuple[float, float]:
    """The first and the last value. Of a noisy curve, the means of its first and its last tenth."""
    finite = [value for value in values if math.isfinite(value)]
    if not is_noisy or len(finite) < 2:
        return values[0], values[-1]
    count = min(max(len(finite) // 10, _STEPS_IN_AN_END), len(finite) // 2)
    return mean(finite[:count]), mean(finite[-count:])


def mean(values: Sequence[float]) -> float:
    return sum(value / len(values) for value in values)  # divided first, so that the sum is finite


def whose_steps(run: Run) -> str:
    """` of critic`, if the history is that of an optimiser which trains only that part, and another is trained too."""
    if is_a_mistake(run):  # there, weights are missing from the history because they don't learn
        return ""
    trained = run.history.weight_norms if run.history else {}
    owners = {path.partition(".")[0] for path in trained}
    weights = (node for node in run.nodes if node.kind == "parameter" and node.target not in trained)
    has_others = any(tensor.requires_grad for node in weights for tensor in node.outputs)
    return f" of {clip_middle(owners.pop(), 24)}" if len(owners) == 1 and has_others else ""


def first_shown(history: History, least: int) -> int:
    """The index of the first step to show: as many come before the onset as after it, so that it is in the middle."""
    if history.onset is None:
        return max(len(history.steps) - 4 * least, 0)
    after = sum(step >= history.onset for step in history.steps)
    return max(len(history.steps) - max(2 * after, least), 0)


class Scale:
    """Linear, or logarithmic for values that differ widely: on both sides of 0, if they are not all above it."""

    def __init__(self, values: Sequence[float]) -> None:
        self._low, self._high = min(values, default=0), max(values, default=0)
        sizes = sorted(abs(value) for value in values if value) or [0]
        self._unit, small, greatest = sizes[0], sizes[len(sizes) // 8], sizes[-1]
        # A rate that rises evenly from 0 spans any factor, and yet nearly all of it is within a tenth of its greatest.
        self.is_logarithmic = greatest / _WIDE > self._unit and greatest / 10 > small
        self._map: Callable[[float], float] = lambda value: value / 2  # halves, so that the span is finite
        if self.is_logarithmic:
            self._map = math.log if self._low > 0 else self._signed_log

    def share(self, value: float) -> float:
        """From 0 for the least value to 1 for the greatest."""
        span = self._map(self._high) - self._map(self._low)
        return (self._map(value) - self._map(self._low)) / span if span else 0

    def ticks(self) -> list[float]:
        if not self.is_logarithmic:
            return _round_numbers(self._low, self._high)
        if self._low <= 0:
            return [self._low, self._high]
        first, last = math.ceil(math.log10(self._low)), math.floor(math.log10(self._high))
        stride = math.ceil((last - first + 1) / _MAX_TICKS)
        return [10.0**power for power in range(first, last + 1) if power % stride == 0]

    def _signed_log(self, value: float) -> float:
        return math.copysign(math.log(max(abs(value), self._unit)) - math.log(self._unit), value)


def _round_numbers(low: float, high: float) -> list[float]:
    """A few round numbers from `low` to `high`, or those two where three digits would not tell others apart."""
    least = high / _MAX_TICKS - low / _MAX_TICKS
    if least <= max(abs(low) / 100, 1e-300):
        return sorted({low, high})
    power = 10.0 ** math.floor(math.log10(least))
    stride = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    return [stride * count for count in range(math.ceil(low / stride), math.floor(high / stride) + 1)]


def _recent(history: History, curve: Curve) -> Points:
    first = first_shown(history, _LEAST_STEPS)
    return known(history.steps[first:], curve[first:])


def _chart(run: Run, curves: dict[str, Points]) -> Chart | None:
    curves = {title: points for title, points in curves.items() if len(points) > 1}
    steps = [step for points in curves.values() for step, _ in points]
    if not steps or run.history is None:
        return None
    onset = run.history.onset
    end = run.training_step if run.failure else None
    first, last = min(steps), max(*steps, end or 0)

    def across(step: float) -> int:
        return round(SIZE * (step - first) / max(last - first, 1))

    verb = _VERBS.get(run.failure.kind if run.failure else "", "failed")
    return Chart(
        [_plot(title, points, across, from_zero=shows_the_whole_job(run)) for title, points in curves.items()],
        [(across(step), f"{step:,.0f}") for step in _round_numbers(first, last) if step == int(step)],
        (across(onset), f"onset, step {onset:,}") if onset and first <= onset <= last else None,
        (across(end), f"{verb}, step {end:,}") if end and first <= end else None,
        f"training step{whose_steps(run)}",
    )


def _plot(title: str, points: Points, across: Callable[[float], int], *, from_zero: bool) -> Plot:
    """`from_zero` keeps noise in proportion, so that a flat loss looks flat."""
    values = [value for _, value in points]
    first, last = ends_of(values, is_noisy=from_zero and title == _SERIES["loss"])
    finite = [value for value in values if math.isfinite(value)]
    if finite and from_zero:
        finite.append(0)
    scale, is_flat = Scale(finite), len(set(finite)) < 2

    def down(value: float) -> int:
        return SIZE // 2 if is_flat else round(SIZE * (1 - scale.share(value)))

    runs = itertools.groupby(points, lambda point: math.isfinite(point[1]))
    return Plot(
        f"{title}, log scale" if scale.is_logarithmic else title,
        f"{_said(first)} → {_said(last)}",
        [[(across(step), down(value)) for step, value in run] for is_finite, run in runs if is_finite],
        sorted({across(step) for step, value in points if not math.isfinite(value)}),
        [(down(tick), rough(tick)) for tick in scale.ticks()] if finite else [],
    )


def _said(value: float) -> str:
    return "NaN" if math.isnan(value) else rough(value)

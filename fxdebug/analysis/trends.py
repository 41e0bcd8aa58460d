"""Reading a history: since when the numbers have been unusual, what grew first, and what changed then."""

import itertools
import math
from collections.abc import Iterator, Sequence
from statistics import median

from fxdebug.analysis.finding import Finding, Rank
from fxdebug.schema.curves import Points, points
from fxdebug.schema.data import History, Run
from fxdebug.schema.wording import OF_VALUES, rough

_LOOK_BACK = 20  # points: the stretch that gives the usual level before a step
_LASTS = 3  # points. A shorter rise came suddenly.
_RISES = {"loss": 10, "grad_norm": 100}  # times the earlier level; the first series that has risen gives the onset
_GROWN = 3  # times
_FAR = 10  # times the first value


def find_onset(history: History) -> int | None:
    """The step at which a rise began that lasts to the history's end."""
    onsets = (_start_of_rise(_curve_of(history, name), by) for name, by in _RISES.items())
    return next(filter(None, onsets), None)


def _curve_of(history: History, name: str) -> Points:
    """A series' finite points. If it shoots up and then overflows, that last step counts as high too."""
    curve = history.series.get(name, ())
    finite = points(history.steps, curve)
    if len(finite) > 1 and isinstance(curve[-1], str):
        (_, before), (_, last) = finite[-2:]
        if last > _FAR * before:
            finite.append((history.steps[-1], last))
    return finite


def _start_of_rise(curve: Points, factor: float) -> int | None:
    values = [value for _, value in curve]
    if len(values) <= _LASTS:
        return None
    end = min(values[-_LASTS:])
    if end < _FAR * max(values[0], 1):  # it has only come back from a low
        return None
    calm = (at for at in reversed(range(len(values) - _LASTS)) if _is_calm(values, at) and values[at] * factor < end)
    last = next(calm, None)
    if last is None or _level(values, last) * factor >= end:
        return None
    # A noisy curve dips now and then, and a slow rise is calm at every point.
    if median(values[last + 1 :]) < _GROWN * _level(values, last):
        return None
    while last >= _LOOK_BACK // 4 and values[last] > 1.1 * _level(values, last) and _rises_steadily(values, last):
        last -= 1
    return _start_of_rise(curve[: last + 1], factor) or curve[last + 1][0]  # it may have risen in stages


def _level(values: Sequence[float], at: int) -> float:
    return median(values[max(at + 1 - _LOOK_BACK, 0) : at + 1])


def _is_calm(values: Sequence[float], at: int) -> bool:
    return values[at] <= 2 * _level(values, at)


def _rises_steadily(values: Sequence[float], at: int) -> bool:
    recent = values[max(at - 4, 0) : at + 1]
    return list(recent) == sorted(recent)


def findings(run: Run) -> list[Finding]:
    """What the history says of a failure that built up."""
    history = run.history
    if history is None or history.onset is None or run.failure is None:
        return []
    is_of_values = OF_VALUES.search(run.failure.message) or any("nonfinite_link" in node.facts for node in run.nodes)
    if run.failure.kind == "exception" and not is_of_values:
        return []
    onset = history.onset
    changes = [*_rate_change(history, onset), *_input_change(history, onset)]
    if not changes:
        changes = list(_nothing_changed(history, onset))
    growth = [*_first_to_grow(history, onset), *_red_nodes_growth(run, history, onset)]
    return [*(Finding(change, rank=Rank.ROOT) for change in changes), *map(Finding, growth)]


def first_weight_to_grow(history: History) -> str | None:
    """Of the weights that grew first after the onset, the one that grew most."""
    found = []
    for name, curve in history.weight_norms.items():
        before, after = _around(points(history.steps, curve), history.onset or 0)
        # A weight that starts from zero grows by any factor, and healthily.
        limit = _GROWN * max(before[-2:][0], 1) if before else math.inf
        if (when := next((at for at, norm in enumerate(after) if norm > limit), None)) is not None:
            found.append((when, -after[when] / limit, name))
    return min(found)[2] if found else None


def _around(curve: Points, onset: int) -> tuple[list[float], list[float]]:
    """The values before the onset, and those from it on."""
    return [value for step, value in curve if step < onset], [value for step, value in curve if step >= onset]


def _series_around(history: History, name: str, onset: int) -> tuple[list[float], list[float]]:
    return _around(points(history.steps, history.series.get(name, ())), onset)


def _rate_change(history: History, onset: int) -> Iterator[str]:
    rates = [point for point in points(history.steps, history.series.get("lr", ())) if point[0] <= onset]
    rates = rates[-_LOOK_BACK:]
    jumps = [(was, step, rate) for (_, was), (step, rate) in itertools.pairwise(rates) if rate >= 5 * was > 0]
    if jumps:
        was, step, rate = jumps[-1]
        change = f"jumped from {rough(was)} to {rough(rate)} at step {step:,}"
    elif rates and rates[-1][1] > 1.05 * rates[0][1]:
        change = f"was rising, and stood at {rough(rates[-1][1])} when the numbers turned at step {onset:,}"
    else:
        return
    yield f"the learning rate {change}{_unclipped(history)}"


def _input_change(history: History, onset: int) -> Iterator[str]:
    for name, what, factor in (("input_max", "largest value", 5), ("input_elements", "number of elements", 2)):
        before, after = _series_around(history, name, onset - 2)  # a batch spoils the steps after its own
        if before and after and max(after[:5]) > factor * max(before[-_LOOK_BACK:]):
            usual = rough(max(before[-_LOOK_BACK:]))
            yield f"the inputs changed around step {onset}: their {what} went from {usual} to {rough(max(after[:5]))}"


def _nothing_changed(history: History, onset: int) -> Iterator[str]:
    before, after = _series_around(history, "lr", onset)
    if rates := [*before, *after[:1]]:
        inputs = ", and the inputs had not grown" if "input_max" in history.series else ""
        yield f"the learning rate stood at {rough(rates[-1])} when the numbers turned{inputs}{_unclipped(history)}"


def _unclipped(history: History) -> str:
    return "" if "max_norm" in history.series else "; clip_grad_norm_ is not in use"


def _first_to_grow(history: History, onset: int) -> Iterator[str]:
    if (name := first_weight_to_grow(history)) is not None:
        before, after = _around(points(history.steps, history.weight_norms[name]), onset)
        yield f"{name} grew first: its norm went from {rough(before[-2:][0])} to {rough(after[-1])}"


def _red_nodes_growth(run: Run, history: History, onset: int) -> Iterator[str]:
    if run.failure is None or run.failure.kind != "nonfinite" or run.failure.node is None:
        return
    name = run.failure.node
    flags = [tensor.flag for node in run.nodes if node.name == name for tensor in node.outputs]
    before, after = _around(points(history.peak_steps, history.peaks.get(name, ())), onset)
    if before and after and after[-1] > _FAR * max(before[-1], 1) and flags in (["inf"], ["-inf"]):
        growth = f"from {rough(before[-1])} to {rough(after[-1])}"
        yield f"the red node is only where it ended: its values had grown {growth} in the steps before"

"""How large each node's tensor and gradient are, beside their usual size, and which are far too large."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxdebug.schema.curves import Points, peak_of, points, usual_norm, usual_peak, weight_norm
from fxdebug.schema.data import Comparison, History, Node, Run
from fxdebug.schema.facts import Curve, Number, part
from fxdebug.schema.wording import is_a_comparison, rough

_FAR = 10  # times the usual magnitude
_FAR_FOR_A_GRADIENT = 1000  # times that at which the backward pass began


@dataclass(frozen=True, slots=True)
class Magnitude:
    """A tensor's range in words, such as `-3.1e+05 to 4.2e+05, usually ±4.1`."""

    text: str
    peak: float
    is_far: bool


class Norms(NamedTuple):
    """The norm of some weights, before the trouble and at the end."""

    usual: float = 0
    now: float = 0

    @property
    def growth(self) -> float:
        """The factor by which they grew, or 0 if it is too small to tell of. Weights that start near 0 grow anyway."""
        return self.now / (self.usual or 1) if self.now > _FAR * max(self.usual, 1) else 0


def together(all_norms: Iterable[Norms]) -> Norms:
    return Norms(*(math.hypot(*norms) for norms in zip(*all_norms, strict=True)))


class Magnitudes:
    """The magnitudes of one run's nodes. The history serves where a tensor was not measured, as in a divergence."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._values, self._gradients = (run.ranges.values, run.ranges.gradients) if run.ranges else ({}, {})
        self._history = run.history or History((), {}, None)
        self._turn = self._history.onset or run.training_step or 0
        failure = run.failure
        red = next((node for node in run.nodes if failure and node.name == failure.node), None)
        self._largest = _named_as_largest(red) if red else set()
        gradients = list(self._gradients.values())
        self._first_gradient = peak_of(gradients[-1]) if gradients else 0  # backward begins at the last node
        self._before: set[str] = set()
        self._after: set[str] = set()
        if failure and failure.phase == "update":
            if self._history.onset:
                self._before = {node.name for node in run.nodes}
        elif failure and red and (failure.kind == "nonfinite" or "nonfinite_link" in red.facts):
            self._before = _ancestors(run.nodes, red)
            if failure.phase == "backward":
                self._after = _descendants(run.nodes, red)

    def on_the_way(self, node: Node) -> tuple[Magnitude | None, Magnitude | None]:
        """The magnitudes of a node's tensor and of its gradient, each if that led to a failure of values."""
        value = self.of_value(node) if node.name in self._before else None
        gradient = self.of_gradient(node) if node.name in self._after else None
        return value, gradient

    def of_value(self, node: Node) -> Magnitude | None:
        ends = self._values.get(node.name)
        if any(tensor.flag for tensor in node.outputs):
            return None
        if any(norms := self.norms_of(node)):
            text = f"norm {rough(norms.now)}, usually {rough(norms.usual)}"
            return Magnitude(f"{_span(node, ends)}; {text}" if ends else text, 0, norms.growth > 0)
        measured = self._earlier_peaks(node, ends)
        usual = usual_peak(self._history, [point for point in measured if point[0] < self._turn])
        if ends is not None:
            text, peak = _span(node, ends), peak_of(ends)
        elif measured and measured[-1][0] >= self._turn and self._run.ranges is None:
            text, peak = f"±{rough(measured[-1][1])} at step {measured[-1][0]:,}", measured[-1][1]
        else:
            return None
        if usual is None:
            return Magnitude(text, peak, node.name in self._largest)
        return Magnitude(f"{text}, usually ±{rough(usual)}", peak, peak > _FAR * max(usual, 1))

    def of_gradient(self, node: Node) -> Magnitude | None:
        if (ends := self._gradients.get(node.name)) is None:
            return None
        peak = peak_of(ends)
        return Magnitude(_span(node, ends), peak, peak > _FAR_FOR_A_GRADIENT * max(self._first_gradient, 1))

    def _earlier_peaks(self, node: Node, ends: Curve | None) -> Points:
        """Its largest magnitudes in earlier steps. One series serves all inputs, and so only the largest of them."""
        history = self._history
        if node.kind != "input":
            return points(history.peak_steps, history.peaks.get(node.name, ()))
        inputs = points(history.steps, history.series.get("input_max", ()))
        return inputs if ends and inputs and abs(inputs[-1][1] - peak_of(ends)) <= 1e-4 * peak_of(ends) else []

    def norms_of(self, node: Node) -> Norms:
        """A parameter's norm before the trouble and at the end, which the history has in the place of its range."""
        usual = usual_norm(self._history, node.target) if node.kind == "parameter" else None
        return Norms() if usual is None else Norms(usual, weight_norm(self._history, node.target)[-1][1])


class Errors(Magnitudes):
    """The magnitudes of a comparison, in which each node's error takes the place of its range."""

    def __init__(self, run: Run, comparison: Comparison) -> None:
        super().__init__(run)
        self._comparison = comparison
        self._before, self._after = set(comparison.errors), set(comparison.gradient_errors)

    def of_value(self, node: Node) -> Magnitude | None:
        return self._shown(self._comparison.errors.get(node.name))

    def of_gradient(self, node: Node) -> Magnitude | None:
        return self._shown(self._comparison.gradient_errors.get(node.name))

    def _shown(self, error: Number) -> Magnitude | None:
        if error is None:
            return None
        size = float(error)
        is_far = self._run.failure is not None and size > float(self._comparison.tolerance or 0)
        return Magnitude(f"error {rough(size)}", size, is_far)


def magnitudes_of(run: Run) -> Magnitudes:
    return Errors(run, run.comparison) if run.comparison and is_a_comparison(run) else Magnitudes(run)


def _named_as_largest(red: Node) -> set[str]:
    """The nodes that the red node's overflow owes its size to. A loaded report's facts may have any form."""
    largest = red.facts.get("largest")
    if not isinstance(largest, list):
        return set()
    return {part(entry[0], "node") for entry in largest if isinstance(entry, list) and entry}


def _span(node: Node, ends: Curve) -> str:
    low, high = (rough(float(end or 0)) for end in ends)
    if ends[0] != ends[1]:
        return f"{low} to {high}"
    return f"all {low}" if any(math.prod(tensor.shape) > 1 for tensor in node.outputs) else low


def _ancestors(nodes: Sequence[Node], red: Node) -> set[str]:
    found = {red.name}
    for node in reversed(nodes):
        if node.name in found:
            found.update(node.inputs)
    return found


def _descendants(nodes: Sequence[Node], red: Node) -> set[str]:
    found = {red.name}
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node.name)
    return found

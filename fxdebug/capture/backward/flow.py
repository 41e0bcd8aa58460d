"""Following non-finite gradients from the autograd node that made them to the leaves."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.capture.backward import formulas
from fxdebug.capture.backward.evidence import at_gradient
from fxdebug.capture.nonfinite import positions
from fxdebug.safety import faults
from fxdebug.schema.data import BadValues, Flag
from fxdebug.schema.facts import Facts
from fxdebug.tensors import screen
from fxdebug.tensors.screen import Bounds

Edge = tuple[Any, int]  # an autograd node, and one of its inputs

_MAX_BIRTHS = 5


@dataclass(eq=False)
class Birth:
    """The place at which a gradient first went non-finite."""

    node: Any
    order: int
    on_arrival: bool = False  # it came so from a sum, a hook or the caller, not out of the node's formula
    is_incurable: bool = False  # no loss scale, however small, would have kept it finite
    bad_values: BadValues | None = None
    facts: Facts = field(default_factory=Facts)


@dataclass
class Trail:
    """The births whose elements a gradient holds, each with its positions if those are known."""

    births: dict[Birth, Tensor | None]
    flag: Flag | None
    exact: bool = True


class Flow:
    """The non-finite gradients of one pass: where each was born, which nodes it passed, and which leaves it reached."""

    def __init__(self) -> None:
        self.births: list[Birth] = []
        self.trails: dict[Edge, Trail] = {}
        self.sender: dict[tuple[Any, Birth], Any] = {}
        self.escapes: list[tuple[Edge, Trail]] = []
        self._queue: screen.Queue[Edge] = screen.Queue()
        self._measured: dict[Edge, Bounds] = {}

    def measure(self, node: Any, incoming: Sequence[Tensor | None]) -> None:
        """Start on the bounds of the gradients that have entered a node. They are fetched only when asked for."""
        for slot, gradient in enumerate(incoming):
            if gradient is not None:
                self._queue.put((node, slot), gradient)

    def bounds_at(self, edge: Edge) -> Bounds | None:
        """The bounds of the gradient that entered there. Of a non-finite one, they tell only the flag."""
        if edge in self.trails:
            return _AS_BOUNDS[self.trails[edge].flag]
        self._measured.update(self._queue.settle())
        bounds = self._measured.get(edge)
        return None if bounds is None or bounds.flag else bounds

    def step(
        self,
        node: Any,
        arrived: dict[int, Bounds],
        made: dict[int, Bounds],
        incoming: Sequence[Tensor | None] = (),
        produced: Sequence[Tensor | None] = (),
    ) -> None:
        """Take in one node's non-finite gradients, by slot. The tensors are missing on an accelerator."""
        if not arrived:
            self.measure(node, incoming)
        trails = [self.arrive((node, slot), bounds) for slot, bounds in arrived.items()]
        if type(node) is compat.AccumulateGrad and trails:
            self.escapes.append(((node, 0), trails[0]))
        for slot, bounds in made.items():
            edge = node.next_functions[slot]
            if edge[0] is not None:
                gradient = produced[slot] if produced else None
                trail = self._pass_on(node, trails, gradient, bounds.flag)
                for birth in trail.births:
                    if birth.node is node and not birth.on_arrival and gradient is not None:
                        with faults.contained("describe a non-finite gradient"):
                            birth.bad_values, birth.facts = at_gradient(node, tuple(incoming), gradient, slot)
                self._send(node, edge, trail)
        for trail in trails:
            trail.births = dict.fromkeys(trail.births)  # the masks are no longer needed

    def step_by_flags(
        self, node: Any, arrived: dict[int, Bounds], made: dict[int, Bounds], *, was_screened: bool
    ) -> None:
        """Take in a node of which only the gradients that it produced were screened, or not even those."""
        slots = [slot for slot in range(compat.input_count(node)) if (node, slot) in self.trails]
        sent = {slot: _AS_BOUNDS[self.trails[node, slot].flag] for slot in slots}
        if sent and not was_screened and node.next_functions:
            made = dict.fromkeys(range(len(node.next_functions)), sent[slots[0]])
        is_a_screened_leaf = was_screened and not node.next_functions
        if made or sent or arrived:
            self.step(node, arrived if is_a_screened_leaf else sent, made)

    def arrive(self, edge: Edge, bounds: Bounds) -> Trail:
        """The trail of a gradient that is non-finite on entering a node."""
        if edge not in self.trails:
            self.trails[edge] = Trail({self._birth(edge[0], on_arrival=True): None}, bounds.flag)
        self.trails[edge].flag = bounds.flag
        return self.trails[edge]

    def route(self, node: Any, birth: Birth) -> list[Any]:
        """The nodes from a birth to one that its elements reached."""
        nodes = [node]
        while nodes[-1] is not birth.node and (nodes[-1], birth) in self.sender:
            nodes.append(self.sender[nodes[-1], birth])
        return nodes[::-1]

    def _birth(self, node: Any, *, on_arrival: bool = False) -> Birth:
        self.births.append(Birth(node, len(self.births), on_arrival))
        return self.births[-1]

    def _pass_on(self, node: Any, trails: list[Trail], gradient: Tensor | None, flag: Flag | None) -> Trail:
        """The trail of a non-finite gradient that a node produced, given the trails of those that entered it."""
        bad = ~gradient.isfinite() if gradient is not None and positions.is_traceable(gradient) else None
        if not trails:
            return Trail({self._birth(node): bad}, flag)
        births = {birth: mask for trail in trails for birth, mask in trail.births.items()}
        exact = all(trail.exact for trail in trails)
        aligned = _aligned(node, births, bad) if len(trails) == 1 else None
        if aligned is None or bad is None:
            alone = len(births) == 1
            return Trail(dict.fromkeys(births, bad if alone else None), flag, exact and alone)
        found: dict[Birth, Tensor | None] = {}
        own = bad
        for birth, mask in aligned.items():
            if (kept := mask & bad).any():
                found[birth] = kept
            own = own & ~mask
        if own.any():
            found[self._birth(node)] = own
        return Trail(found, flag, exact)

    def _send(self, node: Any, edge: Edge, trail: Trail) -> None:
        for birth in trail.births:
            self.sender.setdefault((edge[0], birth), node)
        total = self.trails.setdefault(edge, trail)
        if total is not trail:
            for birth, mask in trail.births.items():
                other = total.births.get(birth, mask)
                total.births[birth] = None if mask is None or other is None else mask | other
            total.exact &= trail.exact
        total.births = dict(sorted(total.births.items(), key=lambda item: item[0].order)[:_MAX_BIRTHS])


_AS_BOUNDS: dict[Flag | None, Bounds] = {
    "nan": Bounds(float("nan"), float("nan")),
    "inf": Bounds(0.0, float("inf")),
    "-inf": Bounds(float("-inf"), 0.0),
}


def _aligned(node: Any, births: dict[Birth, Tensor | None], bad: Tensor | None) -> dict[Birth, Tensor] | None:
    """The births' masks at the positions of the node's result, where its formula keeps positions."""
    formula = formulas.formula_of(node)
    masks = {birth: mask for birth, mask in births.items() if mask is not None}
    if bad is None or len(masks) < len(births):
        return None
    masks = {birth: mask.to(bad.device) for birth, mask in masks.items()}
    if formula in formulas.KEEP_ORDER and all(mask.numel() == bad.numel() for mask in masks.values()):
        return {birth: mask.reshape(bad.shape) for birth, mask in masks.items()}
    if formula in formulas.KEEP_POSITIONS and all(mask.shape == bad.shape for mask in masks.values()):
        return masks
    return None

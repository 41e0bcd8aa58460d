"""Watching one backward pass. Hooks go on when it starts, so a forward that gets none pays nothing."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.capture.backward import formulas
from fxdebug.capture.backward.engine import EngineCall
from fxdebug.capture.backward.flow import Flow
from fxdebug.capture.backward.owners import Ownership
from fxdebug.capture.backward.scale import Multiplier, Scale, has_a_bad_slope, has_float16, multipliers_of, scale_of
from fxdebug.capture.tape import PIN, SHALLOW, TAG, Tape
from fxdebug.compat import AccumulateGrad, no_torch_function, running_autograd_node
from fxdebug.safety import faults
from fxdebug.safety.interrupts import holding, suppress
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors import screen
from fxdebug.tensors.screen import are_gradients_surely_finite

_GENTLE_EVERY = 8  # levels of a graph. The C stack then holds no more than a few hundred nodes.


def walk(roots: Sequence[Any], is_an_end: Callable[[Any], bool] | None = None) -> dict[Any, int]:
    """Every autograd node from the roots down to the ends, with the number of gradients that it is sent.

    A node that Python has seen is freed by recursion, so every few nodes of each chain get `compat.free_gently`. A
    chain can only stay clear of the chosen levels by passing roots or nodes with several senders, so those get it too.
    """
    senders = dict.fromkeys(roots, 2)  # as if a sum, so that the caller's own gradient is screened too
    level, depth = list(senders), 0
    gentle = list(senders)
    while level:
        above, level, depth = level, [], depth + 1
        for node in above:
            if is_an_end is not None and is_an_end(node):
                continue
            for child, _ in node.next_functions:
                if child in senders:
                    senders[child] += 1
                    if senders[child] == 2:
                        gentle.append(child)
                elif child is not None:
                    senders[child] = 1
                    if type(child) is not AccumulateGrad:
                        level.append(child)
        if depth % _GENTLE_EVERY == 0:
            gentle += level
    if len(senders) > SHALLOW:
        for node in gentle:
            compat.free_gently(node)
    return senders


def root_nodes(roots: Sequence[Any]) -> list[Any]:
    """The nodes of a backward's starting points, which are tensors or gradient edges."""
    nodes = []
    with no_torch_function():
        for root in roots:
            node = root.grad_fn if isinstance(root, Tensor) else root.node
            if node is not None:
                nodes.append(node)
    return nodes


def leaves_behind(tensor: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from this one would leave a gradient in."""
    with suppress(RuntimeError):  # autograd disowns a piece of a tensor that has been written since, as FSDP keeps
        if tensor.is_leaf:
            return [tensor]
        return [node.variable for node in walk(root_nodes([tensor])) if type(node) is AccumulateGrad]
    return []


class BackwardPass:
    """Screens the gradients of one pass, and follows them closely once one is non-finite."""

    is_silent = False  # non-finite gradients were seen and not followed: they are routine, or no news
    has_met_nonfinite = False
    is_routine = False  # a gradient has overflowed, and a GradScaler will deal with that
    follows = True  # False if whatever it could find is known already
    _is_close = False  # every node has a hook, and `flow` hears of every non-finite gradient
    _owners: Ownership | None = None
    _nodes: dict[Any, int] | None = None
    is_deferred = False
    tapes: Sequence[Tape] = ()
    _stops_short = False  # at the outputs of guarded calls, below which it looks only once something is wrong
    _in_sight: Collection[Any] | None = None  # the nodes down to those, from then on
    _is_over = False

    def __init__(self, call: EngineCall) -> None:
        self.call = call
        self.roots = root_nodes(call.roots)
        self.outer = running_autograd_node()  # of another pass, if that node's formula started this one
        with no_torch_function():
            self.multipliers = multipliers_of(self.roots)
        self.done: list[Any] = []
        self.hooks: dict[Any, Any] = {}

    def find_tapes(self, wanted: WeakTable[Tape, Any]) -> None:
        """Find which of the `wanted` tapes the pass runs through, as far as it looks."""
        self.tapes = _tapes_in(self.nodes, wanted) if wanted else []

    def stop_short(self, is_an_end: Callable[[Any], bool]) -> None:
        """Walk the graph now, and no further than to these nodes."""
        self._nodes, self._stops_short = walk(self.roots, is_an_end), True

    def has_passed_over(self, node: Any) -> bool:
        return self._in_sight is not None and node not in self._in_sight

    @property
    def nodes(self) -> dict[Any, int]:
        if self._nodes is None:
            self._nodes = walk(self.roots)
        return self._nodes

    @functools.cached_property
    def scale(self) -> Scale | None:
        """The loss scale, if there is one. Asking reads the device, so it is for a pass that isn't finite."""
        if (scale := scale_of(self.nodes, self.call.gradients)) is not None:
            return Scale(scale.get()[0], is_a_scalers=True)
        with compat.unobserved():
            given = [g for g in self.call.gradients if type(g) is Tensor and g.numel() == 1 and not g.is_complex()]
            multipliers = [*self.multipliers, *(Multiplier(g, divides=False, is_of_a_scalar=True) for g in given)]
            value = math.prod(multiplier.read() for multiplier in multipliers)
        return Scale(value, is_a_scalers=False) if value > 1 and self.has_float16 else None

    @functools.cached_property
    def has_float16(self) -> bool:
        return has_float16(walk(self.roots))

    @functools.cached_property
    def leaves(self) -> dict[int, Any]:
        """The node that fills each leaf, by the leaf's id."""
        return {id(node.variable): node for node in self._all_nodes() if type(node) is AccumulateGrad}

    @property
    def owners(self) -> Ownership:
        if self._owners is None:
            self._owners = Ownership(self.roots, self._all_nodes())
        return self._owners

    def attach(self) -> None:
        """Put a hook on each node that could make a non-finite gradient."""
        self.flow = Flow()
        self._queue: screen.Queue[tuple[Any, bool, int]] = screen.Queue()  # a node, whether it made it, and a slot
        self._lock = threading.RLock()  # each device has a thread of its own
        self.is_deferred = any(tape.has_deferred for tape in self.tapes)
        self._measures = not self.is_deferred and any(tape.is_measured for tape in self.tapes)
        if self.call.creates_graph:
            self._look_closely()
            return
        quiet = formulas.HAND_ALL_ON if self.is_deferred else formulas.STAY_FINITE
        hook, hooks = self._after, self.hooks
        for node, senders in self.nodes.items():
            kind = type(node)
            if senders > 1 or self._measures:  # a sum of finite gradients can overflow
                hooks[node] = node.register_hook(hook)
            elif kind is AccumulateGrad:
                if compat.has_gradient_hooks(node.variable):
                    hooks[node] = node.register_hook(hook)
            elif (name := kind.__name__) not in quiet:
                hooks[node] = node.register_hook(self._after_sum if name == "AddBackward0" else hook)

    def detach(self) -> None:
        """Break the cycle between the hooks and the graph, which the garbage collector can't see."""
        if self._is_over:
            return
        is_retained = self.call.retains_graph
        for node, handle in self.hooks.items():
            if is_retained or type(node) is AccumulateGrad:  # the others never run again
                handle.remove()
        self.__dict__ = {"_is_over": True}

    def send_along(self) -> None:
        """Let the screens that were left on the device come with its next read."""
        if self.is_deferred:
            self._queue.send_along()

    def settle(self) -> None:
        """Fetch the screens that were left on the device, and follow the gradients by their flags alone."""
        if not self.is_deferred:
            return
        made: dict[Any, dict[int, screen.Bounds]] = defaultdict(dict)
        arrived: dict[Any, dict[int, screen.Bounds]] = defaultdict(dict)
        for (node, is_result, slot), bounds in self._queue.settle():
            if bounds.flag:
                found = made if is_result else arrived
                found[node][slot] = bounds
        if not (made or arrived):
            return
        if self._is_left_to_the_scaler(is_incurable=None):
            self.is_silent = True
            return
        for node in self.owners.order:
            self.flow.step_by_flags(node, arrived.get(node, {}), made.get(node, {}), was_screened=node in self.hooks)

    def _after(self, produced: tuple[Tensor | None, ...], incoming: tuple[Tensor | None, ...]) -> None:
        """The hook that screens the gradients of a node that has just run."""
        try:
            if self._is_over:
                return
            node = running_autograd_node()
            self.done.append(node)
            if self.is_silent:
                return
            if self._measures:
                with no_torch_function():
                    self.flow.measure(node, incoming)
            if self._is_close or self.is_deferred or not are_gradients_surely_finite(produced or incoming):
                with no_torch_function(), holding(self._lock):
                    self._examine(node, produced, incoming)
        except Exception as fault:
            self.is_silent = self.has_met_nonfinite = True
            faults.contain(fault, "screen a gradient")

    def _after_sum(self, produced: tuple[Tensor | None, ...], incoming: tuple[Tensor | None, ...]) -> None:
        """The hook of an addition. Unless it broadcast, it hands on the very gradient that its sender had screened."""
        if self._is_close or self.is_deferred or any(g is not None and g is not incoming[0] for g in produced):
            self._after(produced, incoming)
        elif not self._is_over:
            self.done.append(running_autograd_node())

    def _examine(self, node: Any, produced: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
        if self.call.creates_graph:
            self.owners.pin_new_nodes(node, produced)
        if self.is_deferred:
            for slot, gradient in enumerate(produced or incoming):
                if gradient is not None:
                    self._queue.put((node, bool(produced), slot), gradient)
            return
        made = screen.read_nonfinite(produced)
        if produced and not made and not self._is_close:
            return
        arrived = screen.read_nonfinite(incoming)
        if not (made or arrived):
            return
        self.has_met_nonfinite, is_incurable = True, None
        if self.follows and not (self.flow.births or self.is_routine) and self.scale is not None:
            is_incurable = None if arrived else has_a_bad_slope(node, incoming)
            self.is_routine = self._is_left_to_the_scaler(is_incurable)
        if self.is_routine or not self.follows:
            self.is_silent = not self.call.creates_graph  # or else its new nodes still have to be pinned
            return
        self._look_closely()
        with compat.unobserved():
            self.flow.step(node, arrived, made, incoming, produced)
        if is_incurable and self.flow.births:
            self.flow.births[0].is_incurable = True

    def _is_left_to_the_scaler(self, is_incurable: bool | None) -> bool:
        """Whether a GradScaler will deal with it. Where the cause is unknown, it has failed to once its scale is 1."""
        if self.scale is None or not self.scale.is_a_scalers:
            return False
        return self.scale.value > 1 if is_incurable is None else not is_incurable

    def _look_closely(self) -> None:
        if not self._is_close:
            self._is_close = True
            for node in self._all_nodes():
                if node not in self.hooks:
                    self.hooks[node] = node.register_hook(self._after)

    def _all_nodes(self) -> dict[Any, int]:
        if self._stops_short:
            self._in_sight, self._stops_short, self._nodes = self.nodes, False, None
        return self.nodes


def _tapes_in(nodes: Iterable[Any], wanted: WeakTable[Tape, Any]) -> list[Tape]:
    found: dict[Tape, None] = {}
    most = len(wanted)
    for node in nodes:
        if type(node) is AccumulateGrad or not (metadata := node.metadata):
            continue
        tape = metadata[PIN][0] if PIN in metadata else metadata.get(TAG)
        if tape is not None and tape not in found and tape in wanted:
            found[tape] = None
            if len(found) == most:
                break
    return list(found)

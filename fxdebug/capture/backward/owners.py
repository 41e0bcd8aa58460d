"""Which forward op each autograd node belongs to. Worked out only when a backward pass needs it."""

import bisect
import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.capture.tape import PIN, TAG, Op, Tape

Owner = tuple[Tape, Op]


class Ownership:
    """Most results have a node tagged with their tape. An op's nodes lie near one, within its sequence numbers."""

    def __init__(self, roots: Sequence[Any], nodes: Iterable[Any]) -> None:
        self.order = engine_order(roots, nodes)
        self.of: dict[Any, Owner] = {}
        self.below: dict[Any, Tape] = {}  # the nearest tape that sends each node a gradient
        self._ops: dict[Tape, list[Op]] = {}
        self._known = set(self.order)
        pins: dict[Any, Owner] = {}
        senders: dict[Any, Owner] = {}
        above: dict[Any, Tape | None] = {}  # the nearest tape that each node sends a gradient to
        for node in reversed(self.order):
            found = node.metadata.get(TAG) if type(node) is not compat.AccumulateGrad else None
            above[node] = found or next(filter(None, (above.get(c) for c, _ in node.next_functions)), None)
        for node in self.order:
            if type(node) is compat.AccumulateGrad:
                continue
            tape = node.metadata.get(TAG) or self.below.get(node)
            if tape is not None and tape.is_retired:
                continue
            near = filter(None, (tape, None if TAG in node.metadata else above.get(node)))
            numbered = next(filter(None, (self._by_number(candidate, node) for candidate in near)), None)
            # A device's thread numbers the nodes of a recomputation from 0, so those may fall in any op's range.
            pinned = None if TAG in node.metadata or above.get(node) else pins.get(node)
            owner = node.metadata.get(PIN) or pinned or numbered or pins.get(node)
            if not owner and TAG in node.metadata:
                owner = _unnumbered(node.metadata[TAG], senders.get(node))
            if owner and owner[0].is_retired:
                continue
            if owner:
                self.of[node] = owner
                tape = owner[0]
            for child, _ in node.next_functions:
                if tape is not None:
                    self.below[child] = tape
                if owner:
                    senders[child] = owner
                if owner and (PIN in node.metadata or node in pins):
                    pins[child] = owner

    def pin_new_nodes(self, node: Any, produced: Sequence[Tensor | None]) -> None:
        """Under `create_graph`, charge the nodes that a node's formula made to that node's op."""
        owner = self.of.get(node)
        stack: list[Any] = [gradient.grad_fn for gradient in produced if gradient is not None]
        while stack:
            new = stack.pop()
            if new is None or new in self._known or type(new) is compat.AccumulateGrad or TAG in new.metadata:
                continue
            self._known.add(new)
            compat.free_gently(new)
            if owner is not None:
                new.metadata.setdefault(PIN, owner)
            stack.extend(child for child, _ in new.next_functions)

    def _by_number(self, tape: Tape, node: Any) -> Owner | None:
        if (function := compat.function_class(node)) is not None and (inner := _last_op_of(function, node, tape)):
            return tape, inner
        if tape not in self._ops:
            numbered = (op for op in tape.ops if op.end_node > op.first_node)
            self._ops[tape] = sorted(numbered, key=lambda op: op.first_node)  # a Function comes after its layers
        ops, number = self._ops[tape], compat.sequence_nr(node)
        index = bisect.bisect_right(ops, number, key=lambda op: op.first_node) - 1
        return (tape, ops[index]) if index >= 0 and number < ops[index].end_node else None


def _last_op_of(function: Any, node: Any, tape: Tape) -> Op | None:
    """For a custom Function whose `apply` passed no patch, so that the tape holds the ops of its forward."""
    if not compat.APPLY_IS_NATIVE:
        return None
    code, number = getattr(function.forward, "__code__", None), compat.sequence_nr(node) + 1
    inside = (op for op in reversed(tape.ops) if op.first_node == op.end_node == number)
    return next((op for op in inside if any(place[0] is code for place in op.stack)), None)


def _unnumbered(tape: Tape, sender: Owner | None) -> Owner | None:
    """The node of an op that has no derivative takes no sequence number. That op feeds the node's sender."""
    reader = sender[1] if sender and sender[0] is tape else tape.output
    makers = (
        tape.ops[value.op] for value in (reader.inputs if reader else ()) if value.op >= 0 and value.requires_grad
    )
    return next(((tape, op) for op in makers if op.first_node == op.end_node), None)


def engine_order(roots: Sequence[Any], nodes: Iterable[Any]) -> list[Any]:
    """The order in which the engine runs the nodes on one device: of those that are ready, the youngest."""
    unmet = Counter(child for node in nodes for child, _ in node.next_functions)
    ready = [(-compat.sequence_nr(node), id(node), node) for node in dict.fromkeys(roots) if not unmet[node]]
    heapq.heapify(ready)
    order = []
    while ready:
        node = heapq.heappop(ready)[2]
        order.append(node)
        for child, _ in node.next_functions:
            unmet[child] -= 1
            if child is not None and not unmet[child]:
                heapq.heappush(ready, (-compat.sequence_nr(child), id(child), child))
    return order

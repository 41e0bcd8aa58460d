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
    """The forward op behind each autograd node of a pass.

    Most results have a node tagged with their tape. An op's nodes lie near one, within its sequence numbers.
    """

    def __init__(self, roots: Sequence[Any], nodes: Iterable[Any]) -> None:
        self.order = engine_order(roots, nodes)
        self.of: dict[Any, Owner] = {}
        self.below: dict[Any, Tape] = {}  # the nearest tape that sends each node a gradient
        self._ops: dict[Tape, list[Op]] = {}
        self._known = set(self.order)
        above = _tapes_above(self.order)
        pins: dict[Any, Owner] = {}  # what each node inherits from a pinned one that sends it a gradient
        senders: dict[Any, Owner] = {}
        for node in self.order:
            if type(node) is compat.AccumulateGrad:
                continue
            tape = node.metadata.get(TAG) or self.below.get(node)
            if tape is not None and tape.is_retired:
                continue
            owner = self._owner_of(node, above.get(node), pins.get(node), senders.get(node))
            if owner is not None:
                tape = owner[0]
                if tape.is_retired:
                    continue
                self.of[node] = owner
            for child, _ in node.next_functions:
                if tape is not None:
                    self.below[child] = tape
                if owner is not None:
                    senders[child] = owner
                    if PIN in node.metadata or node in pins:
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

    def _owner_of(self, node: Any, above: Tape | None, pinned: Owner | None, sender: Owner | None) -> Owner | None:
        """A node's own pin counts first, then its sequence number on the nearest tapes, then an inherited pin."""
        if PIN in node.metadata:
            return node.metadata[PIN]
        if (tagged := node.metadata.get(TAG)) is not None:
            return self._by_number(tagged, node) or pinned or _unnumbered(tagged, sender)
        if pinned is not None and above is None:
            return pinned  # a device's thread numbers a recomputation's nodes from 0, so into any op's range
        for tape in (self.below.get(node), above):
            if tape is not None and (owner := self._by_number(tape, node)) is not None:
                return owner
        return pinned

    def _by_number(self, tape: Tape, node: Any) -> Owner | None:
        function = compat.function_class(node)
        if function is not None and (inner := _last_op_of(function, node, tape)):
            return tape, inner
        if tape not in self._ops:
            numbered = (op for op in tape.ops if op.end_node > op.first_node)
            self._ops[tape] = sorted(numbered, key=lambda op: op.first_node)  # a Function comes after its layers
        ops, number = self._ops[tape], compat.sequence_nr(node)
        index = bisect.bisect_right(ops, number, key=lambda op: op.first_node) - 1
        return (tape, ops[index]) if index >= 0 and number < ops[index].end_node else None


def _tapes_above(order: Sequence[Any]) -> dict[Any, Tape | None]:
    """Each node's own tape, or else the nearest one that it sends a gradient to."""
    above: dict[Any, Tape | None] = {}
    for node in reversed(order):
        own = None if type(node) is compat.AccumulateGrad else node.metadata.get(TAG)
        of_children = (above.get(child) for child, _ in node.next_functions)
        above[node] = own or next(filter(None, of_children), None)
    return above


def _last_op_of(function: Any, node: Any, tape: Tape) -> Op | None:
    """The last op of a custom Function whose `apply` passed no patch, so that the tape holds its forward's ops."""
    if not compat.APPLY_IS_NATIVE:
        return None
    code, number = getattr(function.forward, "__code__", None), compat.sequence_nr(node) + 1
    inside = (op for op in reversed(tape.ops) if op.first_node == op.end_node == number)
    return next((op for op in inside if any(place[0] is code for place in op.stack)), None)


def _unnumbered(tape: Tape, sender: Owner | None) -> Owner | None:
    """The owner of a node that took no sequence number: an op with no derivative, which feeds the node's sender."""
    reader = sender[1] if sender and sender[0] is tape else tape.output
    if reader is None:
        return None
    for value in reader.inputs:
        op = tape.op_of(value) if value.requires_grad else None
        if op is not None and op.first_node == op.end_node:
            return tape, op
    return None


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

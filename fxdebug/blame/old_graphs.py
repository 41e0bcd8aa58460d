"""A backward pass that ran into an old graph: whether a state carried it over, and through which tensor."""

from collections.abc import Sequence
from typing import Any

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.blame.variables import passed_as
from fxdebug.capture.backward.hooks import BackwardPass, walk
from fxdebug.capture.backward.owners import engine_order
from fxdebug.capture.backward.updates import stepped_since
from fxdebug.capture.tape import Tape, Value
from fxdebug.schema.circumstances import OldGraph

FREED = "through the graph a second time"


def explain_old_graph(blame: Blame, watched: BackwardPass, node: Any) -> None:
    """Add how the pass came to `node`, if an earlier pass has freed that, or an update has spoiled it."""
    is_freed = FREED in blame.message
    if not (is_freed or "optimiser" in blame.facts):
        return
    order = engine_order(watched.roots, walk(watched.roots))
    newer = order[: order.index(node)]
    old_uses = _weight_uses(list(walk([node])))
    is_carried = not _weight_uses(newer).isdisjoint(old_uses)
    if is_carried:
        blame.facts["is_carried"] = True
    elif is_freed and isinstance(blame.red, Value) and blame.red.path is None:
        blame.facts["is_stale"] = True
        return
    if is_freed or is_carried:
        latest = max(watched.tapes, key=lambda tape: tape.first_node, default=blame.tape)
        names = {passed_as(latest, value) for value in inputs_above(latest, node, order)}
        name = names.pop() if len(names) == 1 else ""
        is_updated = any(stepped_since(node, leaf.variable) for _, leaf in old_uses)
        graph = OldGraph(is_freed=is_freed, is_carried=is_carried, is_updated=is_updated, name=name)
        blame.circumstances["old_graph"] = graph


def _weight_uses(nodes: Sequence[Any]) -> set[tuple[str, Any]]:
    """Each weight with the kind of node that uses it. If two graphs share one, the same layer has run in both."""
    pairs = ((node.name(), child) for node in nodes for child, _ in node.next_functions)
    return {(name, child) for name, child in pairs if type(child) is compat.AccumulateGrad}


def inputs_above(tape: Tape, node: Any, graph: Sequence[Any]) -> list[Value]:
    """The outside tensors whose history holds the node, the oldest first. `graph` is in the order of the pass."""
    above = {node}
    for other in reversed(graph):
        if any(child in above for child, _ in other.next_functions):
            above.add(other)
    numbers = set(map(compat.sequence_nr, above))
    found = [v for v in (*tape.inputs, *tape.outsiders) if v.gradient_slot and v.gradient_slot[0] in numbers]
    return sorted(found, key=lambda value: value.gradient_slot or ())

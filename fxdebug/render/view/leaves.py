"""Decide which nodes get a box: parameters go inside their users, and edges skip the ops that only pass a tensor on."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from fxdebug.render.view.magnitudes import magnitudes_of, together
from fxdebug.render.view.mistakes import behind_the_cut, shown_lints, states_by_node
from fxdebug.render.view.tree import Edge, Leaf, Role, worst
from fxdebug.schema import ops
from fxdebug.schema.data import Failure, Lint, Node, Run, TensorInfo
from fxdebug.schema.wording import function_of, is_stored, title_of

MAX_OPERANDS = 6  # `stack` may take thousands
_MAX_BRIDGED_SOURCES = 4


@dataclass(frozen=True, slots=True)
class Wiring:
    """The shown nodes and their edges, before any grouping."""

    leaves: list[Leaf]
    edges: tuple[Edge, ...]
    homes: dict[str, str]


def wire(run: Run, *, bridge: bool, marked: int | None = None) -> Wiring:
    """Make the leaves, in drawing order, and the edges between them. `marked` limits the roles beside the red one."""
    nodes = {node.name: node for node in run.nodes}
    roles = _roles(run, nodes)
    if marked is not None:
        roles = _most_telling(roles, nodes, marked)
    path = run.failure.path if run.failure else ()
    lints: dict[str, list[Lint]] = {}
    for lint in shown_lints(run):
        lints.setdefault(lint.node, []).append(lint)
    matters = {*roles, *lints, *path[-1:], *(n.name for n in run.nodes if n.description or n.attributes)}
    edits = run.edits or {}
    matters.update(edits)
    bridges = _bridges(run, nodes, matters) if bridge else {}
    anchors = _anchors(run, roles, matters, bridges)
    on_path = _carriers(run, path)
    leaves: dict[str, Leaf] = {}
    for index, node in enumerate(run.nodes):
        if node.name not in bridges and (node.name in anchors or not is_stored(node)):
            place = anchors.get(node.name, index)
            leaf = Leaf(f"n{index}", node, place, place + 1, title_of(node, nodes), roles.get(node.name, ""))
            leaf.on_path = node.name in on_path
            leaf.lints = tuple(lints.get(node.name, ()))
            leaf.edit = edits.get(node.name)
            leaves[node.name] = leaf
    edges = [edge for leaf in leaves.values() for edge in _connect(leaf, leaves, nodes, bridges)]
    _describe_operands(run, leaves, edges)
    _measure(run, leaves.values())
    _mark_weights(run, leaves.values())
    edges += _into_the_update(run, leaves) + _out_of_the_removed(leaves)
    ordered = sorted(leaves.values(), key=lambda leaf: (leaf.start, not is_stored(leaf.node)))
    return Wiring(ordered, tuple(edges), _homes(leaves, bridges))


def _carriers(run: Run, path: tuple[str, ...]) -> set[str]:
    """The path, and what its bad gradient crossed without an autograd node of its own, such as a piece or a probe."""
    if run.failure is None or run.failure.phase != "backward":
        return set(path)
    reached, crossed = set(path), set()
    for node in run.nodes:
        is_bad = any(tensor and tensor.flag for tensor in node.gradients)
        if is_bad and node.name not in reached and len(node.inputs) == 1 and node.inputs[0] in reached:
            reached.add(node.name)
            crossed.add(node.name)
    carriers = set(path)
    for node in reversed(run.nodes):
        if node.name in carriers:
            carriers.update(name for name in node.inputs if name in crossed)
    return carriers


def _roles(run: Run, nodes: dict[str, Node]) -> dict[str, Role]:
    failure = run.failure
    if failure is None:
        return {}
    roles: dict[str, Role] = {}
    if failure.node in nodes:
        roles.update(dict.fromkeys(_boxed_operands(failure, nodes[failure.node], nodes), "operand"))
    roles.update(dict.fromkeys(failure.related, "related"))
    roles.update(dict.fromkeys(failure.candidates, "candidate"))
    if failure.node is not None:
        roles[failure.node] = "failed"
    return roles


def _most_telling(roles: dict[str, Role], nodes: dict[str, Node], count: int) -> dict[str, Role]:
    """The red node and that many others. A weight that is merely an operand is left to the red node's own text."""
    order: list[Role] = ["failed", "related", "candidate", "operand"]
    names = [name for name, role in roles.items() if role != "operand" or not is_stored(nodes[name])]
    return {name: roles[name] for name in sorted(names, key=lambda name: order.index(roles[name]))[: 1 + count]}


def _boxed_operands(failure: Failure, red: Node, nodes: dict[str, Node]) -> list[str]:
    """The red node's operands that get a box: those that disagree, the computed ones, then a weight and a bias."""
    disagreeing = [operand.node for operand in failure.operands if operand.dims]
    computed = [name for name in red.inputs if not is_stored(nodes[name])]
    stored = [name for name in red.inputs if is_stored(nodes[name])]
    if len(stored) > 2:
        del stored[1:]
    ranked = [*disagreeing[:2], *disagreeing[-2:], *computed[-1:], *computed, *stored]
    return list(dict.fromkeys(ranked))[:MAX_OPERANDS]


def _bridges(run: Run, nodes: dict[str, Node], matters: set[str]) -> dict[str, tuple[str, ...]]:
    """For each node that gets no box because it only passes a tensor on, the nodes whose edges go past it."""
    used = {name for node in run.nodes for name in node.inputs}
    used_pieces = Counter(n.inputs[:1] for n in run.nodes if n.kind == "piece" and n.name in used)
    bridges: dict[str, tuple[str, ...]] = {}
    for node in run.nodes:
        if node.name in matters:
            continue
        if node.kind == "piece":
            plumbing = not node.label and (node.name not in used or used_pieces[node.inputs[:1]] < 2)
        else:
            plumbing = node.kind == "number" or _only_passes_on(node, nodes)
        if plumbing:
            sources = {source: None for name in node.inputs for source in bridges.get(name, (name,))}
            if len(sources) <= _MAX_BRIDGED_SOURCES:
                bridges[node.name] = tuple(sources)
    return bridges


def _only_passes_on(node: Node, nodes: dict[str, Node]) -> bool:
    if node.kind != "op" or not node.inputs or node.op in ("output", "call_module"):
        return False
    function, source = function_of(node), nodes[node.inputs[0]]
    if node.inplace and len(node.inputs) == 1 and source.kind == "buffer":  # such as BatchNorm's step count
        return all(tensor.shape == () and tensor.dtype == "int64" for tensor in source.outputs)
    if function in ops.ROUTINE_CASTS:
        return node.outputs == source.outputs
    # A name of its own means that the user thinks of it as a value, and a weight's slice has no other box.
    named = node.label and node.label != source.label
    return function in ops.PLUMBING and not named and not is_stored(source)


def _anchors(
    run: Run, roles: dict[str, Role], matters: set[str], bridges: dict[str, tuple[str, ...]]
) -> dict[str, int]:
    """Where each parameter with a box goes: by the red node if that uses it, else by its first user."""
    stored = {node.name: index for index, node in enumerate(run.nodes) if is_stored(node)}
    used = {name for node in run.nodes for name in node.inputs}
    users: dict[str, int] = {}
    for index, node in enumerate(run.nodes):
        if node.name not in bridges:
            failed = roles.get(node.name) == "failed"
            for name in node.inputs:
                if name in stored and (failed or name not in users):
                    users[name] = index
    return {name: users.get(name, index) for name, index in stored.items() if name in matters or name not in used}


def _connect(
    leaf: Leaf, leaves: dict[str, Leaf], nodes: dict[str, Node], bridges: dict[str, tuple[str, ...]]
) -> list[Edge]:
    """The edges into a leaf. Parameters that have no edge go inside it, and its flags take them in."""
    edges: list[Edge] = []
    inside: dict[str, Node] = {}
    for position, name in enumerate(leaf.node.inputs, 1):
        given = nodes[name]
        for source_name in bridges.get(name, (name,)):
            source = leaves.get(source_name)
            if source is None or source.start > leaf.start:
                inside[source_name] = nodes[source_name]
            else:
                on_path = source.on_path and leaf.on_path
                is_removed = leaf.edit is not None and leaf.edit.kind == "removed"
                edges.append(Edge(source.id, leaf.id, position, _tensor(given), on_path=on_path, is_removed=is_removed))
    if edges and edges[0].position == edges[-1].position:
        for edge in edges:
            edge.position = None
    leaf.parameters, leaf.sources = tuple(inside.values()), tuple(edge.source for edge in edges)
    own = (leaf.node, *leaf.parameters)
    leaf.flag = worst([tensor.flag for node in own for tensor in node.outputs])
    if leaf.node.gradients:
        leaf.gradient_flag = worst([tensor.flag for tensor in leaf.node.gradients if tensor])
    return edges


def _tensor(node: Node) -> TensorInfo | None:
    return node.outputs[0] if len(node.outputs) == 1 else None


def _describe_operands(run: Run, leaves: dict[str, Leaf], edges: list[Edge]) -> None:
    if run.failure is None or run.failure.node not in leaves:
        return
    red = leaves[run.failure.node].id
    waiting: dict[str, list[Edge]] = {}
    for edge in edges:
        if edge.target == red:
            waiting.setdefault(edge.source, []).append(edge)
    for operand in run.failure.operands:
        if operand.node in leaves and (twins := waiting.get(leaves[operand.node].id)):
            edge = twins.pop(0)
            edge.role, edge.dims = operand.role, operand.dims


def _measure(run: Run, leaves: Iterable[Leaf]) -> None:
    magnitudes = magnitudes_of(run)
    for leaf in leaves:
        leaf.magnitude, leaf.gradient_magnitude = magnitudes.on_the_way(leaf.node)
        leaf.norms = together(map(magnitudes.norms_of, (leaf.node, *leaf.parameters)))


def _mark_weights(run: Run, leaves: Iterable[Leaf]) -> None:
    """A weight's state goes where the model uses it, and not to the update, which takes them all."""
    states, unreached = states_by_node(run), behind_the_cut(run)
    update = {name for part in run.parts if part.kind == "update" for name in part.nodes}
    for leaf in leaves:
        own = [leaf.node] if leaf.node.name in update else [leaf.node, *leaf.parameters]
        leaf.weights = {node.name: states[node.name] for node in own if node.name in states}
        leaf.unreached = leaf.node.name in unreached


def _into_the_update(run: Run, leaves: dict[str, Leaf]) -> list[Edge]:
    """An edge from the loss to the update. It stands for the gradients, which have no nodes."""
    ends = {part.kind: leaves[part.nodes[-1]] for part in run.parts if part.nodes and part.nodes[-1] in leaves}
    if "loss" in ends and "update" in ends and ends["loss"].start < ends["update"].start:
        return [Edge(ends["loss"].id, ends["update"].id)]
    return []


def _out_of_the_removed(leaves: dict[str, Leaf]) -> list[Edge]:
    """The edges from the nodes that a pass has removed to their former users."""
    pairs = (
        (leaves[name], leaf)
        for leaf in leaves.values()
        if leaf.edit
        for name in leaf.edit.former_inputs
        if name in leaves
    )
    return [Edge(source.id, user.id, is_removed=True) for source, user in pairs if source.start < user.start]


def _homes(leaves: dict[str, Leaf], bridges: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """For each node's name, the id of its own leaf or of the one that took it in."""
    homes = {name: leaf.id for name, leaf in leaves.items()}
    for leaf in leaves.values():
        for parameter in leaf.parameters:
            homes.setdefault(parameter.name, leaf.id)
    for name, sources in bridges.items():
        if sources and sources[0] in homes:
            homes[name] = homes[sources[0]]
    return homes

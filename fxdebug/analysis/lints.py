"""Warnings about a finished run's structure: what was passed in, computed or trained for nothing."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from fxdebug.analysis import lineage, words
from fxdebug.analysis.graph import Graph, Vertex
from fxdebug.schema import ops
from fxdebug.schema.data import Lint

Found = Iterator[tuple[Hashable, Lint]]  # lints with the same key have one cause

_MAX_PER_CAUSE = {"no-gradient": 8}  # any other kind is listed once for each line of code
_DISCARD = re.compile(r"(^|[\s,(])_\s*[,)=]")
_DETACHING = {"detach": "detach", "data": ".data"}


def find_lints(graph: Graph) -> tuple[Lint, ...]:
    """The run's lints. One that stopped early has none, since any result may have been about to be used."""
    if not any(map(_is_end, graph.vertices)):
        return ()
    causes: dict[Hashable, list[Lint]] = defaultdict(list)
    for rule in RULES:
        for key, lint in rule(graph):
            causes[lint.kind, key].append(lint)
    return tuple(lint for alike in causes.values() for lint in _abridged(alike))


def _abridged(alike: list[Lint]) -> list[Lint]:
    shown = alike[: _MAX_PER_CAUSE.get(alike[0].kind, 1)]
    if more := len(alike) - len(shown):
        shown[-1] = dataclasses.replace(shown[-1], message=f"{shown[-1].message} (and {more} more like it)")
    return shown


def _is_end(vertex: Vertex) -> bool:
    """Whether it is the output, or where a backward pass began. One that failed has left no node of its own."""
    node = vertex.node
    is_loss = node.gradients and node.kind == "op" and not any(user.node.gradients for user in vertex.users)
    return node.ran and (node.op == "output" or vertex.function == "backward" or bool(is_loss))


def _is_unused(vertex: Vertex) -> bool:
    return not (vertex.users or vertex.node.kept)


def _seen_throughout(graph: Graph) -> Callable[[Vertex], bool]:
    """A test for tensors that no unrecorded code can have used.

    TorchScript functions and extensions leave no node, only a result that comes from nowhere.
    """
    strays = [v for v in graph.vertices if v.node.kind == "constant" and v.node.target == words.UNNAMED]
    last = max((v.index for v in strays), default=-1)
    last_with_graph = max((v.index for v in strays if v.info.requires_grad), default=-1)

    def is_seen(vertex: Vertex) -> bool:
        if vertex.node.kind == "parameter":  # one that no op read is listed last, whenever it was used
            return last_with_graph < 0
        return vertex.index > (last_with_graph if _needs_gradient(vertex) else last)

    return is_seen


def unused_inputs(graph: Graph) -> Found:
    is_seen = _seen_throughout(graph)
    for vertex in graph.vertices:
        if vertex.node.kind == "input" and _is_unused(vertex) and is_seen(vertex):
            name = words.name(vertex)
            key = re.sub(r"\[\d+\]", "", name)  # the items of one list
            yield key, Lint("unused-input", vertex.node.name, f"the input {name} is never used")


def dead_ends(graph: Graph) -> Found:
    """The last op of each chain that leads nowhere. A constant that was made in case is no such chain."""
    is_seen, shared = _seen_throughout(graph), _shared_memory(graph)
    from_data: set[Vertex] = set()
    for vertex in graph.vertices:
        node = vertex.node
        is_derived = vertex.function not in ops.FACTORIES and not from_data.isdisjoint(vertex.inputs)
        if is_derived or node.kind in ("input", "parameter"):
            from_data.add(vertex)
        if node.kind != "op" or vertex not in from_data or not node.outputs or not is_seen(vertex):
            continue
        if lineage.returner(vertex) is not vertex:
            continue  # one of a recurrent or attention layer's results, which are there to choose from
        pieces = [user for user in vertex.users if user.node.kind == "piece"]
        if all(map(_is_unused, pieces or [vertex])) and not _has_effect(vertex, shared):
            what = words.name(vertex) if node.label else f"the result of {words.subject(vertex)}"
            yield (vertex.function, node.stack), Lint("unused-result", node.name, f"{what} reaches no output")


def _shared_memory(graph: Graph) -> set[Vertex]:
    """The tensors through which a write can be seen elsewhere."""
    shared: set[Vertex] = set()
    for vertex in graph.vertices:
        is_written = vertex.node.inplace and not shared.isdisjoint(vertex.inputs)
        if is_written or vertex.is_outsider or any(map(lineage.is_view, (vertex, *vertex.users))):
            shared.add(vertex)
    return shared


def _has_effect(op: Vertex, shared: set[Vertex]) -> bool:
    """Whether the op may be there for something other than its result."""
    node = op.node
    if node.inplace:
        targets = op.inputs if "out" in node.kwargs or len(node.outputs) > 1 else op.inputs[:1]
        return not shared.isdisjoint(targets)
    is_torchs = node.op != "call_function" or node.target.startswith(("torch.", "aten.", "Tensor.", "operator."))
    # torch.distributions and type checks broadcast or compare only to see whether it can be done.
    return not is_torchs or "distributed" in node.target or op.function in ("broadcast_tensors", "grad")


def unused_pieces(graph: Graph) -> Found:
    is_seen = _seen_throughout(graph)
    for split in graph.vertices:
        if split.function not in ops.SPLITS or not is_seen(split):
            continue
        pieces = [user for user in split.users if user.node.kind == "piece"]
        unused = [piece for piece in pieces if _is_unused(piece) and piece.numel]
        if len(unused) == len(pieces):
            continue  # that is a dead end
        # `_` says that it is meant, and a loop over a tensor unbinds rows that it may never reach.
        is_meant = _DISCARD.search(split.code) or (split.function == "unbind" and "unbind" not in split.code)
        for piece in unused:
            if piece.node.label or not is_meant:
                which = f"piece {piece.node.piece} of the {len(pieces)} from {split.function}"
                if piece.node.label:
                    which = f"{piece.node.label}, {which},"
                key = (split.node.stack, piece.node.piece if len(unused) <= 3 else None)
                yield key, Lint("unused-piece", piece.node.name, f"{which} is never used", (split.node.name,))


def _needs_gradient(vertex: Vertex) -> bool:
    return any(tensor.requires_grad for tensor in vertex.node.outputs)


def parameters_without_gradient(graph: Graph) -> Found:
    # Under no_grad only views and overwritten leaves still say that they need a gradient.
    computed = (v for v in graph.vertices if v.inputs and not (v.node.inplace or lineage.is_view(v)))
    if not any(_needs_gradient(v) and v.function not in ops.RESHAPES | ops.SPLITS for v in computed):
        return
    end = max(vertex.index for vertex in graph.vertices if _is_end(vertex))
    trained, cuts = _gradient_flow(graph)
    is_seen = _seen_throughout(graph)
    for vertex in graph.vertices[:end]:
        if vertex.node.kind != "parameter" or not _needs_gradient(vertex) or vertex in trained or not is_seen(vertex):
            continue
        name, node = words.name(vertex), vertex.node.name
        if cut := cuts.get(vertex):
            why = _why_cut(cut)
            yield (cut.node.stack, why), Lint("no-gradient", node, f"{name} gets no gradient: {why}", (cut.node.name,))
        else:
            why = "what it feeds reaches no output" if vertex.users else "it is not used"
            yield (name.partition(".")[0], why), Lint("no-gradient", node, f"{name} gets no gradient: {why}")


def _gradient_flow(graph: Graph) -> tuple[set[Vertex], dict[Vertex, Vertex]]:
    """The nodes that a gradient can reach, and for the others the op that stands in its way."""
    trained, useful, cuts = set[Vertex](), set[Vertex](), dict[Vertex, Vertex]()
    for vertex in reversed(graph.vertices):
        # A result that outlived the call, such as an auxiliary loss, may be differentiated later.
        is_sink = _is_end(vertex) or vertex.function == "grad" or (vertex.node.kept and not vertex.users)
        if is_sink or vertex.node.kind == "read" or not useful.isdisjoint(vertex.users):
            useful.add(vertex)
        if _is_end(vertex) or vertex.function == "grad":
            trained.add(vertex)
        elif _needs_gradient(vertex):
            if (is_sink and not vertex.is_outsider) or not trained.isdisjoint(vertex.users):
                trained.add(vertex)
                continue
            ways = (cuts.get(user) if _needs_gradient(user) else user for user in vertex.users if user in useful)
            if cut := max(filter(None, ways), key=lambda op: op.function in _DETACHING, default=None):
                cuts[vertex] = cut
    return trained, cuts


def _why_cut(op: Vertex) -> str:
    if op.function in _DETACHING:
        return f"{_DETACHING[op.function]}{words.place(op)} cuts it off"
    copies = op.function in ops.FACTORIES or op.function.endswith(("_like", "_as"))
    if op.node.kind == "read" or copies or not any("float" in tensor.dtype for tensor in op.node.outputs):
        return f"{words.source(op)} has no gradient to pass back"
    return f"{words.source(op)} ran without gradients, as under no_grad"


RULES: list[Callable[[Graph], Found]] = [unused_inputs, dead_ends, unused_pieces, parameters_without_gradient]

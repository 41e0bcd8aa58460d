"""Copies of a compiler's graphs, and the calls of several graphs as one graph."""

import copy
import gc
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdebug import compat
from fxdebug.tensors.containers import as_sequence

_MAX_SEARCHED = 50_000  # objects


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """One that a pass may edit. It shares the tensors, and takes its arguments one by one."""
    graph = copy.deepcopy(module.graph)
    graph.set_codegen(fx.graph.CodeGen())
    made = fx.GraphModule(module, graph)
    made.meta.update(module.meta)
    for name, child in made.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(made, name, copy_of(child))
    return made


def interpreted(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph as a function whose exceptions show the node that raised them."""
    return lambda *args: fx.Interpreter(module).run(*args)


def nodes_within(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Its nodes, and in their place those of its subgraphs."""
    for node in module.graph.nodes:
        inside = operator.attrgetter(node.target)(module) if node.op == "get_attr" else None
        yield from nodes_within(inside) if isinstance(inside, fx.GraphModule) else (node,)


@dataclass(eq=False)
class Piece:
    """One call of a graph, or of what a compiler has made of one."""

    code: Callable[..., Any]
    args: Sequence[Any]
    results: Sequence[Any] = ()
    shown: int | None = None  # how many of those are for the caller. The rest are saved for the backward pass.


@dataclass
class Pieces:
    """The calls of one run, in order."""

    calls: list[Piece] = field(default_factory=list)

    def run(self, code: Callable[..., Any], args: Sequence[Any], shown: int | None = None) -> Any:
        piece = Piece(code, args, shown=shown)
        self.calls.append(piece)
        returned = (interpreted(code) if isinstance(code, fx.GraphModule) else code)(*args)
        piece.results = list(as_sequence(returned))
        return returned


class Stitched:
    """Calls as one graph, in which each takes from the earlier ones what it took in the run.

    The graph takes `args`. Whatever else the calls took is a constant.
    """

    def __init__(self, pieces: Sequence[Piece], args: Sequence[Any] = ()) -> None:
        self.constants: list[Tensor] = []
        self.shown: list[Any] = []
        self._root, self._graph = nn.Module(), fx.Graph()
        self._nodes: dict[Hashable, fx.Node] = {}
        for number, item in enumerate(args):
            placeholder = self._graph.placeholder(f"input_{number}")
            if isinstance(item, Tensor):
                self._nodes.setdefault(_memory_of(item), placeholder)
        for piece in pieces:
            self._add(piece)

    def node_of(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if _memory_of(item) not in self._nodes:
            self.constants.append(item)
            self._nodes[_memory_of(item)] = self._attribute(item)
        return self._nodes[_memory_of(item)]

    def returning(self, nodes: Sequence[Any]) -> fx.GraphModule:
        self._graph.output(tuple(node for node in nodes if isinstance(node, fx.Node)))
        return fx.GraphModule(self._root, self._graph)

    def _add(self, piece: Piece) -> None:
        args = tuple(map(self.node_of, piece.args))
        if isinstance(piece.code, fx.GraphModule):
            made = self._inline(piece.code, args)
        else:
            call = self._graph.call_function(as_function(piece.code), args)
            made = [self._graph.call_function(operator.getitem, (call, at)) for at in range(len(piece.results))]
        for node, result in zip(made, piece.results, strict=False):  # one that raised has no results
            if isinstance(result, Tensor):
                self._nodes[_memory_of(result)] = node
        is_tensor = [isinstance(result, Tensor) for result in piece.results] or [True] * len(made)
        self.shown += [node for node, keeps in zip(made[: piece.shown], is_tensor, strict=False) if keeps]

    def _inline(self, module: fx.GraphModule, args: Sequence[Any]) -> Sequence[Any]:
        copies = dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=True))
        for node in module.graph.nodes:
            if node.op in ("get_attr", "call_module"):
                copies[node] = self._graph.node_copy(node, copies.__getitem__)
                copies[node].target = self._keep(operator.attrgetter(node.target)(module))
            elif node.op in ("call_function", "call_method"):
                copies[node] = self._graph.node_copy(node, copies.__getitem__)
        return as_sequence(fx.map_arg(module.graph.output_node().args[0], copies.__getitem__))

    def _attribute(self, item: Any) -> fx.Node:
        return self._graph.create_node("get_attr", self._keep(item))

    def _keep(self, item: Any) -> str:
        name = f"constant_{len(self._graph.nodes)}"
        setattr(self._root, name, item)
        return name


def as_function(code: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, which has a name and always returns a tuple."""

    def compiled(*args: Any) -> Sequence[Any]:
        return tuple(as_sequence(code(*args)))

    return compiled


def _memory_of(tensor: Tensor) -> Hashable:
    """What stays the same as autograd saves a tensor and hands it back."""
    if tensor.layout is not torch.strided or tensor.is_nested or not compat.has_storage(tensor):
        return id(tensor)
    return compat.storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def reachable(roots: Sequence[Any]) -> Iterator[Any]:
    """The nearest first, short of Python modules and their globals. The collector's own search skips a frozen heap."""
    found, seen = list(roots), set(map(id, roots))
    for item in found:
        yield item
        is_a_namespace = isinstance(item, ModuleType) or (type(item) is dict and "__builtins__" in item)
        if len(found) < _MAX_SEARCHED and not is_a_namespace and not issubclass(type(item), Tensor | fx.Graph):
            inside = [part for part in gc.get_referents(item) if id(part) not in seen]
            seen.update(map(id, inside))
            found += inside

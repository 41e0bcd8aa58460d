"""A run's nodes, linked to their neighbours and with their arguments by name."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

from fxdebug.schema import ops, wording
from fxdebug.schema.data import Node, Run, TensorInfo
from fxdebug.schema.facts import NodeFact, part

_NO_TENSOR = TensorInfo((), "", "", None)


def are_sizes(argument: object) -> TypeGuard[list[int]]:
    """Whether a recorded argument is a list of whole numbers."""
    return isinstance(argument, list) and all(type(size) is int for size in argument)


def as_list(argument: Any) -> list[Any]:
    """The items of an argument that may be one thing or several, such as `dim` or a subscript."""
    return argument if isinstance(argument, list) else [argument]


class Graph:
    """A run's nodes as vertices, in the order in which they ran."""

    def __init__(self, run: Run) -> None:
        self.name = run.name
        self.module_types = {module.path: module.type for module in run.modules}
        self.by_name = {node.name: Vertex(self, node, index) for index, node in enumerate(run.nodes)}
        self.vertices = list(self.by_name.values())
        for vertex in self.vertices:
            # Only earlier nodes count, so that every walk along inputs ends.
            given = (self.by_name.get(name) for name in vertex.node.inputs)
            vertex.inputs = [other for other in given if other and other.index < vertex.index]
            for other in vertex.inputs:
                other.users.append(vertex)

    def referred(self, item: Any) -> "Vertex | None":
        """The node that a recorded argument or fact stands for."""
        return self.by_name.get(part(item, "node"))

    def tensors_in(self, item: Any, role: str = "") -> Iterator[tuple[str, "Vertex"]]:
        """Each tensor within a recorded argument, with a role such as `tensors[1]`."""
        if (vertex := self.referred(item)) and vertex.is_tensor:
            yield role, vertex
        elif isinstance(item, list | tuple):
            for index, entry in enumerate(item):
                yield from self.tensors_in(entry, f"{role}[{index}]")
        else:
            for key, entry in part(item, "dict", {}).items():
                yield from self.tensors_in(entry, f"{role}[{key!r}]")


class Vertex:
    """A node, and the tensor that it makes if that is just one."""

    __slots__ = ("function", "graph", "index", "info", "inputs", "node", "users")

    def __init__(self, graph: Graph, node: Node, index: int) -> None:
        self.graph, self.node, self.index = graph, node, index
        self.function = ops.canonical_name(node)
        self.info = node.outputs[0] if len(node.outputs) == 1 else _NO_TENSOR
        self.inputs: list[Vertex] = []
        self.users: list[Vertex] = []

    @property
    def is_tensor(self) -> bool:
        return self.info is not _NO_TENSOR

    @property
    def is_stored(self) -> bool:
        """Whether it is a parameter, a buffer or a constant."""
        return wording.is_stored(self.node)

    @property
    def is_outsider(self) -> bool:
        """Whether no recorded op made it."""
        return self.node.op in ("get_attr", "placeholder")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def rank(self) -> int:
        return len(self.info.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.info.shape)

    @property
    def dtype(self) -> str:
        return self.info.dtype

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def maker(self) -> "Vertex":
        """The op itself, for one of its several results."""
        return self.inputs[0] if self.node.kind == "piece" and self.inputs else self

    @property
    def operands(self) -> list["Vertex"]:
        """The tensors that went into the op, each once."""
        return [vertex for vertex in dict.fromkeys(self.inputs) if vertex.is_tensor]

    @property
    def code(self) -> str:
        """The source line that ran it, or nothing."""
        return self.node.stack[-1].code if self.node.stack else ""

    @property
    def arguments(self) -> list[Any]:
        """Every recorded argument, the positional ones first."""
        return [*self.node.args, *self.node.kwargs.values()]

    def axis(self, dim: int) -> "Axis":
        return Axis(self, dim % self.rank)

    def argument(self, name: str, default: Any = None) -> Any:
        """The recorded argument of this name, however it was passed."""
        parameters = ops.parameters_of(self.node)[: len(self.node.args)]
        given = self.node.args[parameters.index(name)] if name in parameters else self.node.kwargs.get(name)
        return default if given is None else given

    def number(self, name: str, default: int) -> int:
        given = self.argument(name)
        return given if type(given) is int else default

    def tensor(self, name: str) -> "Vertex | None":
        vertex = self.graph.referred(self.argument(name))
        return vertex if vertex and vertex.is_tensor else None

    def tensors(self, name: str) -> list["Vertex"]:
        return [vertex for _, vertex in self.graph.tensors_in(self.argument(name))]

    def trailing_sizes(self) -> list[int] | None:
        """The integers after the first argument, passed one by one or as a sequence, as `view` takes them."""
        given = list(self.node.args[1:]) or list(self.node.kwargs.values())[:1]
        if len(given) == 1 and isinstance(given[0], list):
            given = given[0]
        return given if given and are_sizes(given) else None

    def facts(self, name: NodeFact) -> list["Vertex"]:
        """The nodes that a fact names."""
        found = map(self.graph.referred, as_list(self.node.facts.get(name)))
        return [vertex for vertex in found if vertex]

    def roles(self) -> Iterator[tuple[str, "Vertex"]]:
        """Each tensor argument with its parameter's name."""
        parameters = ops.parameters_of(self.node)
        args = self.node.args
        if self.function == "einsum" and len(args) > 2 and isinstance(args[0], str):
            args = (args[0], args[1:])  # its operands were passed one by one
        for index, item in enumerate(args):
            role = parameters[index] if index < len(parameters) else f"arg {index}"
            yield from self.graph.tensors_in(item, role)
        for role, item in self.node.kwargs.items():
            yield from self.graph.tensors_in(item, role)


class Axis(NamedTuple):
    """One dimension of a tensor."""

    tensor: Vertex
    dim: int

    @property
    def size(self) -> int:
        return self.tensor.shape[self.dim]

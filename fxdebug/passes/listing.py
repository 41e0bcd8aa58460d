"""A module's nodes in one list, with those of its subgraphs, each with a name of its own and its line of code."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from fxdebug.capture.graphs import nodes
from fxdebug.capture.graphs.lines import GeneratedCode
from fxdebug.schema.data import Frame

MISSING = object()


@dataclass(eq=False)
class Entry:
    node: fx.Node
    origin: fx.Node  # the node that the passes had, of which this one may be a copy
    name: str  # fx's, unless a node of another graph has that
    owner: fx.GraphModule
    path: str  # of the owner
    label: nodes.Label
    line: str
    inputs: list["Entry"] = field(default_factory=list)  # those that are defined before it
    inner: list["Entry"] = field(default_factory=list)  # the nodes of the subgraph that it calls

    @property
    def held(self) -> Any:
        """The submodule or the attribute that it names, if any."""
        is_named = self.node.op in ("get_attr", "call_module") and isinstance(self.node.target, str)
        return attribute(self.owner, str(self.node.target)) if is_named else MISSING


class Listing:
    """The graphs may be malformed. A subgraph's nodes come before the node that calls it."""

    def __init__(self, module: nn.Module, origins: dict[fx.Node, fx.Node] | None = None) -> None:
        self.module = module
        self.entries: list[Entry] = []
        self.by_node: dict[fx.Node, Entry] = {}
        self.by_name: dict[str, Entry] = {}
        self._origins = origins or {}
        self._waiting = {inner: path for path, inner in module.named_modules() if isinstance(inner, fx.GraphModule)}
        self._add_graphs_in(module, [])

    def make_names_unique(self) -> None:
        """Rename the nodes after their entries, so that a name in a report of a run leads to one entry."""
        renamed = [entry for entry in self.entries if entry.node.name != entry.name]
        for entry in renamed:
            entry.node.name = entry.name
        for owner in {entry.owner for entry in renamed}:
            owner.recompile()

    def _add_graphs_in(self, module: nn.Module, arguments: list[Entry | None]) -> list[Entry]:
        """List each graph in it that isn't listed yet, and return the module's own nodes."""
        own = self._add_graph(module, arguments) if module in self._waiting else []
        for inner in module.modules():
            if inner in self._waiting and not own:
                self._add_graph(inner, [])
        return own

    def _add_graph(self, owner: fx.GraphModule, arguments: list[Entry | None]) -> list[Entry]:
        path, given = self._waiting.pop(owner), iter(arguments)
        own = list(self._entries_of(owner, path))
        for entry in own:
            node = entry.node
            entry.inputs = [self.by_node[used] for used in node.all_input_nodes if used in self.by_node]
            if node.op == "placeholder" and (argument := next(given, None)):
                entry.inputs = [argument]
            if self._waiting and isinstance(held := entry.held, nn.Module):
                passed = [self.by_node.get(item) if isinstance(item, fx.Node) else None for item in node.args]
                entry.inner = self._add_graphs_in(held, passed)
                entry.inputs = entry.inner[-1:] or entry.inputs
            self.entries.append(entry)
            self.by_node[node] = entry
        return own

    def _entries_of(self, owner: fx.GraphModule, path: str) -> Iterator[Entry]:
        code = GeneratedCode(owner.graph)
        lines = code.lines()
        for node, label in zip(owner.graph.nodes, nodes.labels_of(owner.graph, code), strict=True):
            name = node.name
            while name in self.by_name or (path and name == "output"):  # a report of a run has one of its own
                name = re.sub(r"\W", "_", f"{name}_in_{path}" if path else f"{name}_again")
            line = text_of(lines[node.name]) if node.name in lines else _spelled(node)
            self.by_name[name] = Entry(node, self._origins.get(node, node), name, owner, path, label, line)
            yield self.by_name[name]


def attribute(module: nn.Module, path: str) -> Any:
    found: Any = module
    for name in path.split("."):
        found = getattr(found, name, MISSING)
    return found


def text_of(line: Frame) -> str:
    """A line of generated code, without the part that frees what is no longer needed."""
    return line.code[: line.span[1]] if line.span else line.code


def _spelled(node: fx.Node) -> str:
    """A line for a node of a graph that generates no code."""
    arguments = [*map(repr, node.args), *(f"{key} = {item!r}" for key, item in node.kwargs.items())]
    return f"{node.name} = {getattr(node.target, '__name__', node.target)}({', '.join(arguments)})"

"""Finding what makes a graph malformed."""

from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from fxdebug.passes.fault import Fault
from fxdebug.passes.listing import MISSING, attribute

_NAMED_BY_TEXT = ("placeholder", "get_attr", "call_method", "call_module", "output")


def graph_modules_in(root: nn.Module) -> list[fx.GraphModule]:
    return [module for module in root.modules() if isinstance(module, fx.GraphModule)]


def find_malformed(root: nn.Module) -> Fault | None:
    """The first flaw in any of its graphs. `Graph.lint` finds most of these, but doesn't hand over the node."""
    return next((fault for module in graph_modules_in(root) for fault in _flaws(module)), None)


def _flaws(module: fx.GraphModule) -> Iterator[Fault]:
    defined: set[fx.Node] = set()
    names: set[str] = set()
    has_an_output = False
    for node in module.graph.nodes:
        for used in node.all_input_nodes:
            if used not in defined:
                yield _undefined(node, used, module.graph)
        if node.name in names:
            yield Fault("same name", f"two nodes are named {node.name}", node)
        if (node.op != "call_function" or not callable(node.target)) and (fault := _bad_target(node, module)):
            yield fault
        defined.add(node)
        names.add(node.name)
        has_an_output = has_an_output or node.op == "output"
    if not has_an_output:
        yield Fault("no output", "the graph has no output node, so it returns None")


def _undefined(user: fx.Node, used: fx.Node, graph: fx.Graph) -> Fault:
    if used.graph is not graph:
        return Fault("foreign node", f"{user.name} uses {used.name}, which is a node of another graph", user)
    if used is user:
        return Fault("own input", f"{user.name} uses its own result", user)
    if used in set(graph.nodes):
        return Fault("order", f"{user.name} uses {used.name} before that is defined", user, used)
    return Fault("erased node", f"{user.name} uses {used.name}, which has been erased", user, used)


def _bad_target(node: fx.Node, module: fx.GraphModule) -> Fault | None:
    target: Any = node.target
    if node.op not in (*_NAMED_BY_TEXT, "call_function"):
        return Fault("target", f"{node.name} has the op {node.op!r}, which fx doesn't know", node)
    if node.op == "call_function" or not isinstance(target, str):
        wanted = "a function" if node.op == "call_function" else "a name"
        kind = type(target).__name__
        return Fault("target", f"{node.name} is a {node.op}, whose target must be {wanted}, not {kind}", node)
    if node.op not in ("get_attr", "call_module"):
        return None
    found = attribute(module, target)
    if node.op == "call_module" and not callable(found if found is not MISSING else None):
        return Fault("no submodule", f"{node.name} calls {target}, and the module has no such submodule", node)
    if found is MISSING:
        return Fault("no attribute", f"{node.name} reads {target}, and the module has no such attribute", node)
    return None

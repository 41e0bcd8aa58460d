"""The GraphModule that `trace` returns."""

import operator
from typing import Any

from torch import fx

from fxdebug.tracing import runtime


class TracedModule(fx.GraphModule):
    """Pickled node by node. A stock GraphModule is traced again on loading, which would freeze its guards."""

    def __init__(self, root: Any, graph: fx.Graph, class_name: str = "GraphModule") -> None:
        super().__init__(root, graph, class_name)
        if graph.find_nodes(op="call_function", target=runtime.enter_context):
            self.register_forward_hook(runtime.leave_context, always_call=True)

    def __reduce__(self) -> tuple[Any, ...]:
        nodes, attributes = [], {}
        for node in self.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), _use)
            nodes.append((node.op, node.target, args, kwargs, node.name, node.meta))
            if node.op in ("get_attr", "call_module"):
                attributes[node.target] = operator.attrgetter(node.target)(self)
        return _load, (attributes, nodes, type(self).__name__, self.training)


def _use(node: fx.Node) -> Any:
    return _Use(node.name)


class _Use:
    """An earlier node, as an argument."""

    def __init__(self, name: str) -> None:
        self.name = name


def _load(attributes: dict[str, Any], nodes: list[Any], name: str, training: bool) -> TracedModule:
    graph, made = fx.Graph(), {}
    for op, target, args, kwargs, node_name, meta in nodes:
        args, kwargs = fx.node.map_aggregate((args, kwargs), lambda a: made[a.name] if isinstance(a, _Use) else a)
        made[node_name] = graph.create_node(op, target, args, kwargs, node_name)
        made[node_name].meta = dict(meta)
    module = TracedModule(attributes, graph, name)
    module.training = training
    return module

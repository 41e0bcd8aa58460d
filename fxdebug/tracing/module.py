"""The GraphModule that `trace` returns."""

import operator
from typing import Any

from torch import fx

from fxdebug.tracing import runtime

KEYWORD = "keyword"  # in a placeholder's meta: the model's name for it, where the generated code needs another


class TracedModule(fx.GraphModule):
    """A GraphModule that is pickled node by node. A stock one is traced again on loading, which freezes its guards."""

    def __init__(self, root: Any, graph: fx.Graph, class_name: str = "GraphModule") -> None:
        super().__init__(root, graph, class_name)
        self._add_hooks()

    def __deepcopy__(self, memo: dict[int, Any]) -> fx.GraphModule:
        clone: Any = super().__deepcopy__(memo)  # which leaves hooks out
        clone._add_hooks()
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        nodes, attributes = [], {}
        for node in self.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), _use)
            nodes.append((node.op, node.target, args, kwargs, node.name, node.meta))
            if node.op in ("get_attr", "call_module"):
                attributes[node.target] = operator.attrgetter(node.target)(self)
        return _load, (attributes, nodes, type(self).__name__, self.training)

    def _add_hooks(self) -> None:
        entries = (runtime.enter_context, runtime.enter_vmap)
        if any(self.graph.find_nodes(op="call_function", target=entry) for entry in entries):
            self.register_forward_hook(runtime.leave_all, always_call=True)
        if _renamed(self.graph):
            self.register_forward_pre_hook(_rename_keywords, with_kwargs=True)


def _renamed(graph: fx.Graph) -> dict[str, Any]:
    return {node.meta[KEYWORD]: node.target for node in graph.find_nodes(op="placeholder") if KEYWORD in node.meta}


def _rename_keywords(module: TracedModule, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    names = _renamed(module.graph)
    return args, {names.get(name, name): item for name, item in kwargs.items()}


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

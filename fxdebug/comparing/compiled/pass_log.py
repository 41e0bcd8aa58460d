"""Which of Inductor's passes changed which ops, through the hook that its own bisector uses."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from torch import fx

from fxdebug import compat_compiler


class PassLog:
    def __init__(self) -> None:
        self._changes: dict[tuple[str, str | None], dict[str, None]] = defaultdict(dict)  # by step and origin

    def apply(self, original: Callable[..., Any], observer: Any, *args: Any) -> Any:
        """Stands around one pass."""
        graph, step, name = compat_compiler.pass_of(observer)
        before = _ops_of(graph)
        result = original(observer, *args)
        for origin, *_ in before ^ _ops_of(graph):
            self._changes[step, origin][name] = None
        return result

    def that_changed(self, origin: str, step: str) -> list[str]:
        """The passes of this step that changed the nodes that come from this one of Dynamo's."""
        return list(self._changes[step, origin])


def _ops_of(module: fx.GraphModule) -> set[tuple[str | None, Hashable, str]]:
    """Each call's origin, its target and its arguments other than nodes."""
    return {
        (compat_compiler.origin_of(node), node.target, repr(fx.map_arg((node.args, node.kwargs), lambda _: None)))
        for node in module.graph.nodes
        if node.op.startswith("call_")
    }

"""Finding a GraphModule whose `forward` is not what its graph generates, for want of a `recompile()`."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import fx

from fxdebug import compat_fx
from fxdebug.capture.graphs.lines import GeneratedCode
from fxdebug.capture.patching import Patch, held
from fxdebug.passes.fault import Fault
from fxdebug.passes.listing import text_of
from fxdebug.passes.snapshot import Nodes
from fxdebug.safety.interrupts import Steps, ensuring, switch

_MESSAGE = "the graph has been edited since its code was generated, so forward still runs the old graph"
_generated: dict[fx.Graph, tuple[str, Nodes]] = {}  # a graph's latest code, and the nodes that it was made from


def _noting(original: Any) -> Any:
    @functools.wraps(original)
    def python_code(graph: fx.Graph, *args: Any, **kwargs: Any) -> Any:
        code = original(graph, *args, **kwargs)
        _generated[graph] = code.src, Nodes(graph)
        return code

    return python_code


_PATCH = Patch(fx.Graph, "python_code", _noting)


@switch
def noting_recompiles() -> Steps[None]:
    """Within the block, a module that was recompiled after its last edit is cleared without generating its code."""
    with ensuring(_generated.clear), held(_PATCH):
        yield


def find_stale_code(modules: Iterable[fx.GraphModule]) -> Fault | None:
    stale = next(filter(_is_stale, modules), None)
    _generated.clear()
    return None if stale is None else Fault("stale code", _MESSAGE, _first_stale_node(stale))


def _is_stale(module: fx.GraphModule) -> bool:
    if compat_fx.is_lazy_graph_module(module):
        return False
    code, nodes = _generated.get(module.graph, (None, None))
    if code is module.code and Nodes(module.graph).is_as(nodes):
        return False
    if (fresh := compat_fx.generate_code(module)) is None:
        return False
    known = type(module).forward.__globals__  # two functions of one name give the same text
    return fresh.src != module.code or any(
        known.get(name, item) != item for name, item in fresh.globals.items() if callable(item)
    )


def _first_stale_node(module: fx.GraphModule) -> fx.Node | None:
    """The first whose line the running code lacks."""
    lines, running = GeneratedCode(module.graph).lines(), module.code.replace(";", "\n")
    texts = ((node, text_of(lines[node.name])) for node in module.graph.nodes if node.name in lines)
    return next((node for node, text in texts if f"{text.partition(';')[0]}\n" not in running), None)

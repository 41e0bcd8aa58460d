"""Which node Inductor's kernels get wrong. One more build returns every node's value, and each is checked alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxdebug import compat_compiler
from fxdebug.capture import specs
from fxdebug.capture.random_state import keeping_the_streams
from fxdebug.comparing import distance
from fxdebug.comparing.compiled.rounding import Rounding
from fxdebug.compat_compiler import Backend
from fxdebug.tensors.containers import find_tensors


def first_wrong_node(
    graph: fx.GraphModule, args: Sequence[Any], backend: Backend, rounding: Rounding
) -> fx.Node | None:
    """The graph is AOTAutograd's, and is used up. There is no such node if the fault needs ops to be fused."""
    for write in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        write.replace_all_uses_with(write.args[1])
        graph.graph.erase_node(write)
    exposed = [node for node in graph.graph.nodes if _computes_a_tensor(node)]
    graph.graph.output_node().args = (tuple(exposed),)
    graph.recompile()
    checker = _Checker(graph, rounding)
    with torch.no_grad(), keeping_the_streams(), compat_compiler.building_aside(folds_constants=True):
        values = backend(fx.GraphModule(graph, _bare(graph.graph)), list(args))(*args)
        checker.of_the_kernels = dict(zip(exposed, values, strict=True))
        checker.run(*args)
    return next(iter(checker.wrong), None)


def _computes_a_tensor(node: fx.Node) -> bool:
    if node.op != "call_function" or not isinstance(node.meta.get("val"), Tensor):
        return False
    return specs.describe(node.target).role != "empty"


def _bare(graph: fx.Graph) -> fx.Graph:
    """A copy without the fake tensors of another build."""
    made = fx.Graph()
    made.output(made.graph_copy(graph, {}))
    for node in made.nodes:
        node.meta = {}
    return made


class _Checker(fx.Interpreter):
    """Runs each op eagerly on the values that the kernels gave its operands."""

    def __init__(self, graph: fx.GraphModule, rounding: Rounding) -> None:
        super().__init__(graph)
        self.of_the_kernels: dict[fx.Node, Tensor] = {}
        self.wrong: list[fx.Node] = []
        self._tolerance = rounding.least_tolerance(0) if rounding.given is None else rounding.given

    def run_node(self, n: fx.Node) -> Any:
        expected = super().run_node(n)
        if (got := self.of_the_kernels.get(n)) is None:
            return expected
        is_random = torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ())
        # A sum whose terms cancel is measured against them.
        operands = [found.tensor for found in find_tensors(self.fetch_args_kwargs_from_env(n))]
        least = min((distance.root_mean_square(each) for each in operands if each.is_floating_point()), default=0)
        error = distance.error(got.cpu(), expected.cpu(), least / 10)
        if error > self._tolerance and not is_random:
            self.wrong.append(n)
        return torch.empty_like(expected).copy_(got) if error else expected

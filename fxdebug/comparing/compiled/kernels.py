"""Which op Inductor generates wrong code for. Each op's result is held against that of torch's own kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxdebug import compat_compiler
from fxdebug.capture import specs
from fxdebug.capture.random_state import keeping_the_streams
from fxdebug.comparing import distance
from fxdebug.compat_compiler import Backend
from fxdebug.tensors.containers import find_tensors


class WrongKernel(NamedTuple):
    node: fx.Node
    error: float


def first_wrong_kernel(
    graph: fx.GraphModule, args: Sequence[Any], backend: Backend, tolerance: float
) -> WrongKernel | None:
    """Build AOTAutograd's graph so that it returns every node's value. A fault that needs fusion goes away in that."""
    for write in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        write.replace_all_uses_with(write.args[1])
        graph.graph.erase_node(write)
    exposed = [node for node in graph.graph.nodes if _computes_a_tensor(node)]
    graph.graph.output_node().args = (tuple(exposed),)
    with torch.no_grad(), keeping_the_streams():
        checker = _Checker(graph, dict(zip(exposed, _run_kernels(graph, args, backend), strict=True)))
        checker.run(*args)
    return next((found for found in checker.errors if found.error > tolerance), None)


class PointwiseOps:
    """One call of each kind of pointwise op. Those make a single kernel, however large the graphs are."""

    def __init__(self) -> None:
        self._calls: dict[tuple[Any, torch.dtype], tuple[fx.Node, Tensor]] = {}
        self._graph = fx.Graph()
        self._args: list[Tensor] = []
        self._copies: list[fx.Node] = []

    def add(self, graph: fx.GraphModule, args: Sequence[Any]) -> None:
        with torch.no_grad(), keeping_the_streams():
            _Listening(graph, self).run(*(item.clone() if isinstance(item, Tensor) else item for item in args))

    def hear(self, node: fx.Node, operands: dict[fx.Node, Any], result: Any) -> None:
        tags = getattr(node.target, "tags", ())
        if (
            torch.Tag.pointwise not in tags
            or torch.Tag.nondeterministic_seeded in tags
            or not isinstance(result, Tensor)
        ):
            return
        is_new = (node.target, result.dtype) not in self._calls
        if is_new and result.is_floating_point() and not specs.describe(node.target).inplace:
            self._calls[node.target, result.dtype] = node, result.clone()
            self._copies.append(self._graph.node_copy(node, lambda operand: self._input(operands[operand])))

    def first_wrong(self, backend: Backend, tolerance: float) -> WrongKernel | None:
        if not self._calls:
            return None
        self._graph.output(tuple(self._copies))
        with torch.no_grad():
            values = _run_kernels(fx.GraphModule({}, self._graph), self._args, backend)
        pairs = zip(self._calls.values(), values, strict=True)
        errors = (WrongKernel(node, distance.error(got.cpu(), expected.cpu())) for (node, expected), got in pairs)
        return next((found for found in errors if found.error > tolerance), None)

    def _input(self, operand: Any) -> Any:
        if not isinstance(operand, Tensor):
            return operand
        self._args.append(operand.clone())
        if not self._copies:
            return self._graph.placeholder(f"input_{len(self._args)}")
        with self._graph.inserting_before(self._copies[0]):
            return self._graph.placeholder(f"input_{len(self._args)}")


def _run_kernels(module: fx.GraphModule, args: Sequence[Any], backend: Backend) -> Sequence[Tensor]:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta = {}  # it holds the fake tensors of another build
    with keeping_the_streams(), compat_compiler.building_aside(folds_constants=True), compat_compiler.without_passes():
        return backend(fx.GraphModule(module, graph), list(args))(*args)


def _computes_a_tensor(node: fx.Node) -> bool:
    if node.op != "call_function" or not isinstance(node.meta.get("val"), Tensor):
        return False
    return specs.describe(node.target).role != "empty"


class _Listening(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, listener: PointwiseOps) -> None:
        super().__init__(graph)
        self._listener = listener

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        self._listener.hear(n, self.env, result)
        return result


class _Checker(fx.Interpreter):
    """Runs each op eagerly on the values that the kernels gave its operands."""

    def __init__(self, graph: fx.GraphModule, of_the_kernels: dict[fx.Node, Tensor]) -> None:
        super().__init__(graph)
        self._of_the_kernels = of_the_kernels
        self.errors: list[WrongKernel] = []

    def run_node(self, n: fx.Node) -> Any:
        expected = super().run_node(n)
        if (got := self._of_the_kernels.get(n)) is None:
            return expected
        # A sum whose terms cancel is measured against them.
        operands = [found.tensor for found in find_tensors(self.fetch_args_kwargs_from_env(n))]
        least = min((distance.root_mean_square(each) for each in operands if each.is_floating_point()), default=0)
        error = distance.error(got.cpu(), expected.cpu(), least / 10)
        if torch.Tag.nondeterministic_seeded not in getattr(n.target, "tags", ()):
            self.errors.append(WrongKernel(n, error))
        return torch.empty_like(expected).copy_(got) if error else expected

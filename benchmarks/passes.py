"""`check_passes`: its verdict on torch's own passes, and its time against that of running the passes and the graph."""

import copy
import functools
import itertools
import operator
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

import fxdebug
from tests import torch_passes

_GRAPHS = [*itertools.product(("llama", "gpt2", "bert", "resnet"), ("export", "trace")), ("resnet", "symbolic_trace")]
_NODES, _PASSES, _REPEATS = 4000, 30, 3
_aten = torch.ops.aten


def _verdict(graph: Any, function: Callable[..., Any], args: tuple[Tensor, ...]) -> str:
    report = fxdebug.check_passes(graph, [function], args, backward=True)
    if report.failure is not None:
        return report.verdict.symptom.partition(", which ")[2] if report.verdict else report.failure.kind
    return f"clean, {len(report.edits or {})} touched"


def table() -> Iterator[Sequence[str]]:
    yield (
        "Graph",
        "Conv and batch norm",
        "Constants",
        "`split_module`",
        "Dead code",
        "`make_fx`",
        "`run_decompositions`",
    )
    for name, way in _GRAPHS:
        graph, args = torch_passes.graph_of(name, way)
        passes: list[Callable[..., Any]] = [
            torch_passes.fuse_conv_and_batch_norm,
            torch_passes.fold_constants,
            torch_passes.split_in_three,
            torch_passes.eliminate_dead_code,
            functools.partial(torch_passes.retrace_with_decompositions, args=args),
        ]
        verdicts = [_verdict(graph, function, args) for function in passes]
        decompose = functools.partial(torch_passes.decompose, args=args)
        # Export can't follow the guards in a graph from `trace`.
        yield f"{name}, `{way}`", *verdicts, "" if way == "trace" else _verdict(graph, decompose, args)


class _Deep(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + torch.relu(layer(x)) / 300
        return x


def _rewrite(module: fx.GraphModule, number: int, *, is_exact: bool) -> None:
    """Replace every 30th relu with a clamp, which changes no bit, or every 30th division with a product."""
    targets = (torch.relu, _aten.relu.default) if is_exact else (operator.truediv, _aten.div.Tensor)
    found = [node for node in module.graph.nodes if node.target in targets]
    for node in found[:: _PASSES - number]:
        function, operand = (torch.clamp_min, 0) if is_exact else (torch.mul, 1 / 300)
        with module.graph.inserting_after(node):
            node.replace_all_uses_with(
                module.graph.call_function(function, (node.args[0], operand)), propagate_meta=True
            )
        module.graph.erase_node(node)
    module.recompile()


def _times(graph: fx.GraphModule, x: Tensor, *, is_exact: bool) -> tuple[float, float]:
    """Of `check_passes`, and of the passes with a call after each. The two take turns."""
    passes = [functools.partial(_rewrite, number=number, is_exact=is_exact) for number in range(_PASSES)]
    checked, plain = [], []
    for _ in range(_REPEATS):
        module = copy.deepcopy(graph)
        start = time.process_time()
        for function in passes:
            function(module)
            module(x)
        middle = time.process_time()
        assert fxdebug.check_passes(graph, passes, (x,)).failure is None
        checked.append(time.process_time() - middle)
        plain.append(middle - start)
    return statistics.median(checked), statistics.median(plain)


def time_table() -> Iterator[Sequence[str]]:
    yield f"{_PASSES} passes over {_NODES:,} nodes", "Ratio", "Of"
    torch.manual_seed(0)
    x = torch.randn(8, 32)
    traced = fx.symbolic_trace(_Deep(_NODES // 4))
    exported = torch.export.export(_Deep(_NODES // 6), (x,)).module(check_guards=False)  # two nodes for the weights
    for (title, graph), is_exact in itertools.product((("Traced", traced), ("Exported", exported)), (True, False)):
        checked, plain = _times(graph, x, is_exact=is_exact)
        kind = "that change no bit" if is_exact else "that change the rounding"
        yield f"{title}, with passes {kind}", f"{checked / plain:.2f}", f"{checked:.1f} and {plain:.1f} s"

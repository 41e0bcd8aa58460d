"""Finding the node inside a higher-order op whose gradient was the first to go non-finite.

To autograd the whole op is one node. If that makes a bad gradient of finite ones, the op is differentiated again,
op by op. That pass is watched as any nested one is, and leaves its blame with the node: see blame/gradient.py.
"""

import bisect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxdebug import compat
from fxdebug.capture import context, specs
from fxdebug.capture.backward.hooks import root_nodes, walk
from fxdebug.capture.graphs import nodes
from fxdebug.capture.graphs.lines import GeneratedCode
from fxdebug.capture.nonfinite.positions import RealCall
from fxdebug.capture.random_state import RandomState
from fxdebug.capture.subgraphs import names
from fxdebug.capture.tape import PIN, Op, Subgraph, Tape
from fxdebug.safety import faults
from fxdebug.safety.interrupts import ensuring, suppress
from fxdebug.tensors.containers import find_tensors, replace
from fxdebug.tensors.screen import read_nonfinite

Gradients = Sequence[Tensor | None]
_first_node = operator.attrgetter("first_node")


def watch(tape: Tape, op: Op, inside: list[Op], call: RealCall, results: list[Tensor]) -> None:
    """Put a hook on the op's autograd node. It holds the operands until that has run, as the node itself does."""
    func, args, kwargs = call
    node = next((tensor.grad_fn for tensor in results if tensor.grad_fn is not None), None)
    if node is None or not op.inputs or compat.plain_kernel(func) is None:
        return
    slots = [tensor.output_nr if tensor.grad_fn is node else None for tensor in results]
    held = [replace(args, Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad))]

    def after(produced: Gradients, incoming: Gradients) -> None:
        with faults.contained("look inside a subgraph's backward"), compat.no_torch_function():
            is_readable = held and not (tape.is_retired or tape.has_deferred)
            if is_readable and read_nonfinite(produced) and not read_nonfinite(incoming):
                gradients = [None if slot is None else incoming[slot] for slot in slots]
                _Repetition(tape, op, inside).differentiate(func, held[0], kwargs or {}, gradients)
            if not compat.is_graph_retained():
                held.clear()

    node.register_hook(after)


def share_out(tape: Tape, op: Op, first: int, result: Any) -> None:
    """Give each autograd node of a plain kernel to the op from `first` on that made it, or else to the kernel's op."""
    inside = sorted((step for step in tape.ops[first:] if step.end_node > step.first_node), key=_first_node)
    for node in walk(root_nodes([found.tensor for found in find_tensors(result)])):
        if type(node) is not compat.AccumulateGrad and (number := compat.sequence_nr(node)) >= op.first_node:
            index = bisect.bisect_right(inside, number, key=_first_node) - 1
            owner = inside[index] if index >= 0 and number < inside[index].end_node else op
            node.metadata.setdefault(PIN, (tape, owner))


class _Repetition:
    """A run of the op in which autograd sees each node of the subgraphs."""

    def __init__(self, tape: Tape, op: Op, inside: list[Op]) -> None:
        self._tape, self._op = tape, op
        depth = len(op.subgraphs)
        named = ((step, step.graph_node) for step in inside)
        self._recorded = {_key(step.subgraphs[depth:], node.name): step for step, node in named if node}
        self._labels: dict[fx.GraphModule, dict[str, nodes.Label]] = {}
        self._starts, self._owners = [0], [op]  # from each of these sequence numbers on, the op that makes the nodes

    def differentiate(self, func: Any, args: Any, kwargs: dict[str, Any], gradients: Gradients) -> None:
        leaves = [found.tensor for found in find_tensors(args) if found.tensor.requires_grad]
        with (
            suppress(Exception),  # and the op as a whole is blamed
            context.native(),
            compat.without_dispatch_modes(),  # such as a replay's, which the plain kernels refuse
            ensuring(RandomState().restore),
            compat.grad_mode(has_grad=True, is_inference=False),
        ):
            results = [found.tensor for found in find_tensors(self._call(self._op, (), func, args, kwargs))]
            pairs = zip(results, gradients, strict=True)
            seeds = [(result, given.detach()) for result, given in pairs if given is not None and result.requires_grad]
            outputs = [result for result, _ in seeds]
            for node in walk(root_nodes(outputs)):
                if type(node) is not compat.AccumulateGrad:
                    owner = self._owners[bisect.bisect_right(self._starts, compat.sequence_nr(node)) - 1]
                    node.metadata[PIN] = self._tape, owner
            torch.autograd.grad(outputs, leaves, [given for _, given in seeds], allow_unused=True)

    def _call(self, op: Op, around: tuple[Subgraph, ...], func: Any, args: Any, kwargs: Any) -> Any:
        def interpreted(module: Any, role: str) -> Callable[..., Any]:
            calls = itertools.count()

            def call(*operands: Any) -> Any:
                return self._interpret(module, (*around, names.subgraph_of(op, name, role, next(calls))), operands)

            return call if isinstance(module, fx.GraphModule) else module

        name = func.__name__
        return compat.plain_kernel(func)(*names.replace_subgraphs(name, args, interpreted), **kwargs)

    def _interpret(self, module: fx.GraphModule, within: tuple[Subgraph, ...], operands: Any) -> Any:
        interpreter = fx.Interpreter(module)
        interpreter.args_iter = iter(operands)
        for node in module.graph.nodes:
            op = self._op_for(module, node, within)
            self._charge(op)
            if compat.plain_kernel(node.target) is None:
                result = interpreter.run_node(node)
            else:
                result = self._call(op, within, node.target, *interpreter.fetch_args_kwargs_from_env(node))
            interpreter.env[node] = result
        self._charge(within[-1].caller)
        return result

    def _charge(self, op: Op) -> None:
        self._starts.append(compat.next_sequence_nr())
        self._owners.append(op)

    def _op_for(self, module: fx.GraphModule, node: fx.Node, within: tuple[Subgraph, ...]) -> Op:
        """The node's op on the tape. In an iteration that wasn't recorded, one that says only where it stands."""
        if (recorded := self._recorded.get(_key(within, node.name))) is not None:
            return recorded
        if module not in self._labels:
            labels = nodes.labels_of(module.graph, GeneratedCode(module.graph))
            self._labels[module] = {label.node.name: label for label in labels}
        label = self._labels[module][node.name]
        op = Op(specs.Spec(label.function, label.node.target), self._op.scope, self._op.stack)
        op.graph_node, op.subgraphs = label.node, (*self._op.subgraphs, *within)
        nodes.place([op], label)
        return op


def _key(subgraphs: Sequence[Subgraph], name: str) -> tuple[str, ...]:
    return *(subgraph.path for subgraph in subgraphs), name

"""Why autograd has no way from a result back to a tensor: what cut the graph, or that it never led there."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.blame import checkpoints
from fxdebug.blame.blame import Blame
from fxdebug.capture.backward.hooks import root_nodes, walk
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.schema import ops
from fxdebug.schema.facts import Cut
from fxdebug.tensors.containers import find_tensors

NO_GRAPH = re.compile(r"of tensors does not require grad and does not have a grad_fn")
NO_WAY = re.compile(r"been used in the graph|(differentiated Tensors|input tensors) does not require grad")


def explain_refusal(blame: Blame) -> None:
    """For a recorded `backward` or `grad` that autograd has refused to start."""
    red = blame.red
    if not isinstance(red, Op) or red.spec.name not in ("backward", "grad") or not red.args:
        return
    results = _values(red.args[0])
    if NO_GRAPH.search(blame.complaint):
        explain_no_graph(blame, [value for value in results if not value.requires_grad])
    elif NO_WAY.search(blame.complaint) and blame.call is not None and len(red.args) > 1:
        roots, wanted = ([found.tensor for found in find_tensors(item)] for item in blame.call.args[:2])
        if (found := first_unreached(roots, wanted)) is not None:
            value = _values(red.args[1])[found[0]]
            blame.facts |= {"unreached": value, "is_an_offshoot": found[1]}
            _note_cuts(blame, _ancestors(blame.tape, results), _descendants(blame.tape, value))


def explain_no_graph(blame: Blame, results: Sequence[Value]) -> None:
    ancestors = _ancestors(blame.tape, results)
    if _note_cuts(blame, ancestors, None):
        return
    weights = [value for value in ancestors if value.is_parameter]
    rebuilt = [value for value in ancestors if value.is_floating and _is_from_python(blame.tape, value)]
    reads = [op for op in blame.tape.ops if op.spec.role == "read" and _takes_a_graph_out(blame.tape, op)]
    if weights and not any(weight.requires_grad for weight in weights):
        blame.facts["frozen"] = weights[:1]
    elif rebuilt and reads:
        blame.facts["cuts"] = [["python", rebuilt[0], reads[-1]]]
    elif guests := [v for v in ancestors if v.op != OUTSIDE and blame.tape.ops[v.op].spec.is_guest]:
        blame.facts["cuts"] = [["unseen", guests[0], guests[0]]]


def first_unreached(roots: Sequence[Any], wanted: Sequence[Any]) -> tuple[int, bool] | None:
    """Which of the wanted tensors isn't in the roots' graph, and whether it was made from one that is."""
    nodes = walk(root_nodes(roots))
    leaves = {id(node.variable) for node in nodes if type(node) is compat.AccumulateGrad}
    for index, tensor in enumerate(wanted):
        if isinstance(tensor, Tensor) and tensor.grad_fn not in nodes and id(tensor) not in leaves:
            own = walk(root_nodes([tensor]))
            return index, not nodes.keys().isdisjoint(own)
    return None


def _values(item: Any) -> list[Value]:
    return [value for value in (item if isinstance(item, list | tuple) else [item]) if isinstance(value, Value)]


def _ancestors(tape: Tape, results: Sequence[Value]) -> list[Value]:
    """The nearest first."""
    found, seen = list(results), set(results)
    for value in found:
        given = tape.ops[value.op].inputs if value.op != OUTSIDE else []
        found += [other for other in dict.fromkeys(given) if other not in seen]
        seen.update(given)
    return found


def _descendants(tape: Tape, value: Value) -> set[Value]:
    found = {value}
    for op in tape.ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def _note_cuts(blame: Blame, ancestors: Sequence[Value], among: set[Value] | None) -> bool:
    """The latest op of each kind that took a tensor with a graph, and gave one without."""
    cuts: dict[Cut, list[Any]] = {}
    for value in sorted(ancestors, key=lambda value: -value.op):
        if value.op == OUTSIDE or value.requires_grad:
            continue
        op = blame.tape.ops[value.op]
        given = [operand for operand in _differentiable(op) if among is None or operand in among]
        if given and (how := _how(op, value)) not in cuts:
            cuts[how] = [how, checkpoints.add_node(blame, op) if how == "reentrant" else op, given[0]]
    # A comparison or an argmax beside another cut is most likely meant.
    blame.facts["cuts"] = [cut for how, cut in cuts.items() if how != "discrete"] or list(cuts.values())
    return bool(cuts)


def _differentiable(op: Op) -> list[Value]:
    """The operands that have a graph, but for those that lend only their size or dtype."""
    name = op.spec.name
    if name.endswith("_like") or name in ops.FACTORIES - ops.FROM_PYTHON_DATA:
        return []
    operands = op.inputs[:1] if name in ops.CASTS or name.endswith("_as") else op.inputs
    return [value for value in operands if value.requires_grad]


def _how(op: Op, result: Value) -> Cut:
    if op.spec.name in ("detach", "data", "requires_grad"):
        return "detach"
    if not (result.is_floating or result.dtype.is_complex):
        return "discrete"
    if op.spec.name in ops.FROM_PYTHON_DATA:
        return "copy"
    if checkpoints.is_reentrant(op):
        return "reentrant"
    return "unseen" if op.spec.role == "opaque" else "no_grad"


def _is_from_python(tape: Tape, value: Value) -> bool:
    if value.op == OUTSIDE:
        return not (value.is_parameter or value.owner or value.path or value.samples)
    return tape.ops[value.op].spec.name in ops.FROM_PYTHON_DATA


def _takes_a_graph_out(tape: Tape, read: Op) -> bool:
    is_of_numbers = read.spec.name in ops.TO_NUMPY | {"item", "tolist", "float"}
    return is_of_numbers and any(value.requires_grad for value in _ancestors(tape, read.inputs)[:4])

"""Why autograd has no way from a result back to a tensor: what cut the graph, or that it never led there."""

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fxdebug import compat
from fxdebug.blame import checkpoints
from fxdebug.blame.blame import Blame
from fxdebug.capture import source, stacks
from fxdebug.capture.backward.hooks import root_nodes, walk
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value, ancestors_of
from fxdebug.safety import faults
from fxdebug.schema import ops
from fxdebug.schema.facts import Cut
from fxdebug.tensors.containers import as_sequence, find_tensors

NO_GRAPH = re.compile(r"of tensors does not require grad and does not have a grad_fn")
NO_WAY = re.compile(r"been used in the graph|(differentiated Tensors|input tensors) does not require grad")
_DISTRIBUTIONS = stacks.TORCH_FOLDER + "distributions"


def explain_refusal(blame: Blame) -> None:
    """Add the facts about a recorded `backward` or `grad` that autograd has refused to start."""
    red = blame.red
    if not isinstance(red, Op) or red.spec.name not in ("backward", "grad") or not red.args:
        return
    with faults.contained("follow the autograd graph"), compat.no_torch_function():
        _explain_refusal(blame, red)


def _explain_refusal(blame: Blame, red: Op) -> None:
    results = _values(red.args[0])
    if NO_GRAPH.search(blame.complaint):
        explain_no_graph(blame, [value for value in results if not value.requires_grad])
    elif NO_WAY.search(blame.complaint) and blame.call is not None and len(red.args) > 1:
        roots, wanted = ([found.tensor for found in find_tensors(item)] for item in blame.call.args[:2])
        if (found := first_unreached(roots, wanted)) is not None:
            index, is_an_offshoot = found
            value = _values(red.args[1])[index]
            blame.facts |= {"unreached": value, "is_an_offshoot": is_an_offshoot}
            _note_cuts(blame, ancestors_on(blame.tape, results), descendants_on(blame.tape, value))


def explain_no_graph(blame: Blame, results: Sequence[Value]) -> None:
    """Note why these results have no graph. A cut may be meant, so frozen weights that no cut hides are named too."""
    tape = blame.tape
    ancestors = ancestors_on(tape, results)
    is_cut = _note_cuts(blame, ancestors, None)
    if not is_cut:
        _note_loose_ends(blame, ancestors)

    def is_no_cut(op: Op) -> bool:
        return not differentiable(op) and (op.had_grad_mode or not is_cut)

    in_reach = ancestors_on(tape, results, is_no_cut)
    blame.facts["frozen"] = [value for value in in_reach if value.is_parameter and not value.requires_grad][:1]


def _note_loose_ends(blame: Blame, ancestors: Sequence[Value]) -> None:
    """Note where a result began, though no op took a tensor with a graph: in Python, or in a call that is one node."""
    tape = blame.tape
    made = {value: tape.ops[value.op] for value in ancestors if value.op != OUTSIDE}
    rebuilt = [v for v in ancestors if v.is_floating and is_from_python(tape, v) and not is_literal(made.get(v))]
    reads = [op for op in tape.ops if op.spec.role == "read" and _takes_a_graph_out(tape, op)]
    if rebuilt and reads:
        blame.facts["cuts"] = [["python", rebuilt[0], reads[-1]]]
    elif folded := [value for value, op in made.items() if op.spec.is_folded]:
        blame.facts["cuts"] = [["unseen" if made[folded[0]].had_grad_mode else "no_grad", folded[0], folded[0]]]
    elif sources := [value for value in ancestors if value not in made or not made[value].inputs]:
        is_constant = all(is_literal(made.get(value)) for value in sources)
        blame.facts["cuts"] = [["constant", sources[0], sources[0]]] if is_constant else []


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
    return [value for value in as_sequence(item) if isinstance(value, Value)]


def ancestors_on(tape: Tape, results: Sequence[Value], through: Callable[[Op], bool] = bool) -> list[Value]:
    """The results and all that they were made from, the nearest first. It looks behind the ops that pass `through`."""

    def parents(value: Value) -> list[Value]:
        op = tape.op_of(value)
        return op.inputs if op is not None and through(op) else []

    return list(ancestors_of(results, parents))


def descendants_on(tape: Tape, value: Value) -> set[Value]:
    found = {value}
    for op in tape.ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def _note_cuts(blame: Blame, ancestors: Sequence[Value], among: set[Value] | None) -> bool:
    """Note the latest op of each kind that took a tensor with a graph and gave one without. Returns if there is any."""
    cuts: dict[Cut, list[Any]] = {}
    is_off_later = False  # as it is inside any reentrant checkpoint, which is then not to blame
    for value in sorted(ancestors, key=lambda value: -value.op):
        if value.op == OUTSIDE or value.requires_grad:
            continue
        op = blame.tape.ops[value.op]
        given = [operand for operand in differentiable(op) if among is None or operand in among]
        is_off_later |= not (op.had_grad_mode or checkpoints.is_reentrant(op))
        if not given or op.spec.name == "broadcast_tensors":  # each of whose results is made from one operand alone
            continue
        how = how_it_cuts(op, value, is_off_later=is_off_later)
        if how not in cuts:
            if how == "reentrant":
                op = checkpoints.node_around(op)
                blame.sequel.append(op)
            cuts[how] = [how, op, given[0]]
    # A comparison or an argmax beside another cut is most likely meant.
    blame.facts["cuts"] = [cut for how, cut in cuts.items() if how != "discrete"] or list(cuts.values())
    return bool(cuts)


def differentiable(op: Op) -> list[Value]:
    """The operands that have a graph, but for those that lend only their size or dtype."""
    return [value for value in op.inputs[: ops.count_operands(op.spec.name)] if value.requires_grad]


def how_it_cuts(op: Op, result: Value, *, is_off_later: bool) -> Cut:
    if op.spec.name in ("detach", "data", "requires_grad"):
        return "detach"
    if not result.is_inexact:
        return "discrete"
    if op.spec.name in ops.FROM_PYTHON_DATA:
        return "copy"
    if op.spec.name == "grad" and not op.keyword("create_graph"):
        return "gradient"
    if checkpoints.is_reentrant(op) and not is_off_later:
        return "reentrant"
    if op.had_grad_mode:
        return "unseen"
    is_a_draw = any(code.co_name == "sample" and code.co_filename.startswith(_DISTRIBUTIONS) for code, _ in op.stack)
    return "sample" if is_a_draw else "no_grad"


def is_literal(op: Op | None) -> bool:
    """Whether its source spells out all its numbers, as in `torch.tensor(0.0)` or `torch.zeros(1)`."""
    if op is None or not op.stack or op.spec.name not in ops.FROM_PYTHON_DATA | {"zeros"}:
        return False
    call = source.expression(*op.stack[0])
    if not isinstance(call, ast.Call) or not call.args:
        return False
    return not any(isinstance(node, ast.Name) for node in ast.walk(call.args[0]))


def is_from_python(tape: Tape, value: Value) -> bool:
    if value.op == OUTSIDE:
        return not (value.is_parameter or value.owner or value.path or value.samples)
    return tape.function_of(value) in ops.FROM_PYTHON_DATA


def _takes_a_graph_out(tape: Tape, read: Op) -> bool:
    is_of_numbers = read.spec.name in ops.TO_NUMPY | {"item", "tolist", "float"}
    return is_of_numbers and any(value.requires_grad for value in ancestors_on(tape, read.inputs)[:4])

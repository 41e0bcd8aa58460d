"""From what a backward pass saw to the forward node that is to blame."""

import math
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxdebug import compat, compat_fsdp
from fxdebug.blame.blame import FLAGS_ONLY, Blame, Culprit, Gradients, error_text
from fxdebug.blame.checkpoints import explain_recomputation
from fxdebug.blame.exception import is_out_of_memory
from fxdebug.blame.old_graphs import FREED, explain_old_graph, inputs_above
from fxdebug.blame.overwritten_tensors import explain_spoiled
from fxdebug.capture import stacks
from fxdebug.capture.backward.flow import Birth, Edge, Trail
from fxdebug.capture.backward.hooks import BackwardPass
from fxdebug.capture.context import is_replay
from fxdebug.capture.evidence.recompute import Tensors
from fxdebug.capture.evidence.zeros import explain_zero
from fxdebug.capture.tape import OUTSIDE, Op, Tape, Value
from fxdebug.safety import faults, tracebacks
from fxdebug.safety.interrupts import let_through
from fxdebug.schema.wording import flag_name
from fxdebug.tensors import screen

INNER = "fxdebug.inner"  # the metadata key under which a nested pass leaves its blame for the outer one

_NO_FLAG = screen.Bounds(0, 0)
_ANOMALY = re.compile(r"Function '([\w:]+)' returned nan values")


def blame_gradients(watched: BackwardPass, results: Any) -> Blame | None:
    """Blame the first non-finite gradient that escaped. `results` is what the engine returned."""
    watched.settle()
    if watched.is_silent:
        return None
    return _blame_escape(watched, () if watched.call.accumulates else results) or _blame_inner_leaf(watched)


def _blame_escape(watched: BackwardPass, results: Sequence[Tensor | None]) -> Blame | None:
    flow = watched.flow
    if not (flow.births or is_replay()):  # under `grad`, a sum that overflows at a leaf passes no hook
        return None
    escapes = list(flow.escapes)
    for index, bounds in screen.read_nonfinite(results).items():
        edge = _edge(watched, watched.call.inputs[index])
        if edge[0] is not None:
            escapes.append((edge, flow.arrive(edge, bounds)))
    found = [(birth, edge, trail) for edge, trail in escapes for birth in trail.births]
    rank = {node: at for at, node in enumerate(watched.owners.order)}  # two devices run in no fixed order
    for birth, edge, trail in sorted(found, key=lambda item: (rank.get(item[0].node, 0), item[0].order)):
        if blame := _blame_birth(watched, birth, edge, trail):
            blame.gradients = gradients_of(watched, blame.tape) | blame.gradients
            return blame
    return None


def _blame_inner_leaf(watched: BackwardPass) -> Blame | None:
    """A nested pass's failure that ended in a parameter without leaving that pass."""
    if not compat.has_custom_function(watched.done):
        return None
    nested = (node.metadata.get(INNER) for node in watched.done if compat.function_class(node))
    return next((blame for blame in nested if blame and blame.leaf and blame.leaf.is_parameter), None)


def blame_backward_exception(watched: BackwardPass, error: BaseException) -> Blame | None:
    node = _failed_node(watched, error)
    if node is None:
        return None
    if (inner := node.metadata.get(INNER)) and inner.kind == "exception":
        return inner
    owners = watched.owners
    tape = owners.of[node][0] if node in owners.of else owners.below.get(node)
    red = _culprit(watched, tape, node) if tape else None
    blame = Blame(tape or watched.tapes[0], "exception", "backward", red, error_text(error), type(error).__name__)
    if tape is not None and red is None:
        blame_history(blame, node, owners.order)
    if tape is None:
        blame.red, blame.is_in_unrecorded_loss = blame.tape.output, blame.tape.output is not None
        blame.circumstances["failed_outside"] = node.name()
    blame.frames = stacks.raw(tracebacks.entries(error.__traceback__))
    blame.tape.readable = not is_out_of_memory(error)
    blame.facts["autograd_node"] = node.name()
    if is_out_of_memory(error):
        blame.facts["out_of_memory"] = True
    births = watched.flow.births
    if births and births[0].node is node:
        blame.bad_values = births[0].bad_values
        blame.facts |= births[0].facts
    explain_spoiled(blame, node)
    explain_old_graph(blame, watched, node)
    explain_recomputation(blame, error)
    blame.gradients = gradients_of(watched, blame.tape, until=node)
    return blame


def blame_history(blame: Blame, node: Any, graph: Sequence[Any]) -> None:
    """Blame the input whose history holds this failed autograd node. `graph` is in the order of the backward pass."""
    blame.red = next(iter(inputs_above(blame.tape, node, graph)), None)
    if blame.red is None:
        blame.notes.append("That tensor is none of the call's inputs or attributes, so no node stands for it.")
    blame.circumstances["failed_in_history"] = node.name()


def blame_received(tape: Tape, parameter: Tensor, bounds: screen.Bounds) -> Blame:
    """Blame a parameter whose gradient was finite on this rank until it was reduced."""
    value = _as_parameter(tape, parameter)
    message = f"holds {flag_name(bounds.flag)} after the reduction across ranks"
    blame = Blame(tape, "nonfinite", "backward", value, message, leaf=value, received=True)
    blame.gradients = {value: bounds}
    blame.circumstances["was_received"] = True
    return blame


def _as_parameter(tape: Tape, parameter: Tensor) -> Value:
    value = next((value for value in tape.outsiders if value.tensor() is parameter), None)
    if value is None:
        pairs = (pair for model in tape.models() for pair in compat_fsdp.shards_and_wholes(model))
        parameter = next((shard for shard, whole in pairs if whole is parameter), parameter)  # which has the name
        with compat.no_torch_function():
            value = Value(parameter, OUTSIDE)
        value.is_parameter = True
    return value


def gradients_of(watched: BackwardPass, tape: Tape, until: Any = None) -> Gradients:
    """What is known of the gradient of each value that the pass reached."""
    owners, needed = watched.owners, _needed(watched)
    outsiders = _outsiders(tape)
    found: Gradients = {}

    def reach(sender: Any, edge: Edge) -> None:
        owner = owners.of.get(edge[0])
        if edge[0] not in needed or (owner is not None and owner == owners.of.get(sender)):
            return
        value = _result(owner[1], edge) if owner and owner[0] is tape else outsiders.get(_key(edge))
        if value is not None and not (found.get(value) or _NO_FLAG).flag:
            found[value] = watched.flow.bounds_at(edge)

    for root in watched.roots:
        reach(None, (root, 0))
    for node in owners.order:
        if node is until:
            break
        for edge in node.next_functions:
            reach(node, edge)
    return found


def _blame_birth(watched: BackwardPass, birth: Birth, edge: Edge, trail: Trail) -> Blame | None:
    owners, route = watched.owners, watched.flow.route(edge[0], birth)
    inner = None if birth.on_arrival else birth.node.metadata.get(INNER)
    is_higher_order = birth.node in owners.of and owners.of[birth.node][1].spec.is_higher_order
    if inner and not is_higher_order:
        return inner
    tape = next((owners.of[node][0] for node in route if node in owners.of), None)
    if tape is None and birth.node is edge[0]:
        tape = owners.below.get(birth.node)
    if tape is None or tape.broken:
        return None
    red, leaf = _culprit(watched, tape, birth.node), _outsiders(tape).get(_key(edge))
    if red is None and birth.node is edge[0]:
        return None
    owner = owners.of.get(edge[0])
    if leaf is None and owner is not None and owner[0] is tape:
        leaf = _result(owner[1], edge)
    if leaf is None and tape.is_of_a_program and type(edge[0]) is compat.AccumulateGrad:
        leaf = _as_parameter(tape, edge[0].variable)  # of a call that is one node
    message = f"holds {flag_name(trail.flag)}"
    if leaf is None:
        subject = "a gradient that flows on from the checked model" if owner is None else "the gradient of a tensor"
        message = f"{subject} {message}"
    blame = Blame(tape, "nonfinite", "backward", red, message, leaf=leaf, is_incurable=birth.is_incurable)
    is_foreign = red is None or (birth.on_arrival and birth.node in watched.roots)
    if is_foreign and tape.output is not None:
        blame.red, blame.is_in_unrecorded_loss = tape.output, True
    describe_birth(blame, birth)
    _explain_a_zero(blame)
    if watched.is_deferred:
        blame.notes.append(FLAGS_ONLY)
    stops = [_culprit(watched, tape, node) for node in route]
    blame.path = [_single(stop) for stop in stops if stop is not None] + ([leaf] if leaf else [])
    if not trail.exact:
        others = [_culprit(watched, tape, other.node) for other in trail.births if other is not birth]
        blame.candidates = blame.related = [other for other in others if other not in (None, red) and other]
        if blame.candidates:
            blame.notes.append("Several origins share a gradient, and their positions could not be followed.")
    if inner and inner.tape is tape:
        _move_inside(blame, inner)
    return blame


def _move_inside(blame: Blame, inner: Blame) -> None:
    """Move the blame from a higher-order op to the node in its subgraph that a nested pass has found."""
    red = inner.red
    if not isinstance(red, Op) or red is blame.red:
        return
    blame.red, blame.bad_values, blame.facts, blame.gradients = red, inner.bad_values, inner.facts, inner.gradients
    on_the_tape = set(blame.tape.ops)
    inside = [stop for stop in inner.path if isinstance(stop, Value) or stop in on_the_tape]
    blame.path = [*inside, *blame.path[1:]]
    if red not in on_the_tape:
        blame.sequel.append(red)
        blame.notes.append("The forward pass of this iteration was not recorded, so only its red node is drawn.")


def describe_birth(blame: Blame, birth: Birth) -> None:
    blame.bad_values = birth.bad_values
    blame.facts = birth.facts | {"autograd_node": birth.node.name()}
    if birth.on_arrival:
        blame.facts["on_arrival"] = True


def _explain_a_zero(blame: Blame) -> None:
    """Follow the 0 back at which the red op's slope is infinite."""
    op, bad = blame.red, blame.bad_values
    if not (isinstance(op, Op) and len(op.outputs) == 1 and bad and bad.coordinates):
        return
    shape, place = op.outputs[0].shape, bad.coordinates[0]
    has_met_a_zero = any(number == 0 for _, number in blame.facts.get("saved_values", ()))
    if has_met_a_zero and (len(place), bad.total) == (len(shape), math.prod(shape)):
        with faults.contained("follow a zero back"), compat.unobserved():
            blame.facts |= explain_zero(Tensors(blame.tape), op, place)


def _single(culprit: Culprit) -> Culprit:
    return culprit.outputs[0] if isinstance(culprit, Op) and len(culprit.outputs) == 1 else culprit


def _culprit(watched: BackwardPass, tape: Tape, node: Any) -> Culprit | None:
    """The op that made an autograd node, the leaf that it fills, or the unseen code's result that it is in."""
    owner = watched.owners.of.get(node)
    if owner is not None:
        return owner[1] if owner[0] is tape else None
    if type(node) is compat.AccumulateGrad:
        return next((v for v in (*tape.inputs, *tape.outsiders) if v.tensor() is node.variable), None)
    number = compat.sequence_nr(node)
    if watched.owners.below.get(node) is not tape or number < tape.first_node:
        return None
    later = [value for value in tape.outsiders if value.gradient_slot and value.gradient_slot[0] >= number]
    return min(later, key=lambda value: value.gradient_slot or (), default=None)


def _edge(watched: BackwardPass, wrt: Any) -> Edge:
    """Where the gradient with respect to a tensor, or to a gradient edge, enters the graph."""
    if not isinstance(wrt, Tensor):
        return wrt.node, wrt.output_nr
    with compat.no_torch_function():
        return (watched.leaves.get(id(wrt)), 0) if wrt.grad_fn is None else (wrt.grad_fn, wrt.output_nr)


def _key(edge: Edge) -> Any:
    node, slot = edge
    return id(node.variable) if type(node) is compat.AccumulateGrad else (compat.sequence_nr(node), slot)


def _outsiders(tape: Tape) -> dict[Any, Value]:
    """The values whose gradients no op of the tape takes in, by the key of their edge."""
    made_leaves = [value for op in tape.ops if op.end_node == op.first_node for value in op.outputs]
    values = [value for value in (*made_leaves, *tape.outsiders, *tape.inputs) if value.requires_grad or value.op < 0]
    return {value.gradient_slot or id(value.tensor()): value for value in values}


def _result(op: Op, edge: Edge) -> Value | None:
    if len(op.outputs) == 1:
        return op.outputs[0]
    by_number = [value for value in op.outputs if value.gradient_slot == _key(edge)]
    return by_number[0] if by_number else None


def _needed(watched: BackwardPass) -> set[Any]:
    """The nodes that the engine visits: all, or those on a way to the inputs that were asked for."""
    inputs = watched.call.inputs
    if not inputs:
        return set(watched.nodes)
    needed = {_edge(watched, wrt)[0] for wrt in inputs} - {None}
    for node in reversed(watched.owners.order):
        if any(child in needed for child, _ in node.next_functions):
            needed.add(node)
    return needed


def _failed_node(watched: BackwardPass, error: BaseException) -> Any:
    """The first node in the engine's order that didn't finish. One without a hook has to prove it."""
    if anomaly := _ANOMALY.search(error_text(error)):  # `detect_anomaly` raises after the node's hooks have run
        named = (node for node in (*reversed(watched.done), *watched.owners.order) if node.name() == anomaly[1])
        return watched.flow.births[0].node if watched.flow.births else next(named, None)
    done, needed = set(watched.done), _needed(watched)
    order = watched.owners.order
    if watched.call.inputs:
        order = [node for node in order if any(child in needed for child, _ in node.next_functions)]
    if FREED in error_text(error):  # this pass has freed the nodes of its own step, which so prove nothing
        steps = [tape.first_node for tape in watched.tapes if tape.is_of_a_program and tape.is_recording]
        order = [node for node in order if node in done or compat.sequence_nr(node) < min(steps, default=math.inf)]
    unhooked: list[Any] = []

    def first_suspect() -> Any:
        """The node without a hook that has failed: one that proves it, or else one inside a guarded call."""
        proved = next((other for other in unhooked if fails_to_unpack(other, error)), None)
        return proved or next((other for other in unhooked if watched.has_passed_over(other)), None)

    for node in order:
        if node in done:
            unhooked.clear()
        elif node not in watched.hooks:
            unhooked.append(node)
        else:
            return first_suspect() or node
    return first_suspect()


def fails_to_unpack(node: Any, error: BaseException) -> bool:
    for name in compat.saved_tensor_names(node):
        try:
            compat.saved_tensor(node, name)
        except RuntimeError as again:
            let_through(again)
            return str(again)[:150] == error_text(error)[:150]
    return False

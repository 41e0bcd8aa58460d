"""Telling the tape which node of a graph is running, so that the report speaks of the graph's own nodes."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from fxdebug import compat, compat_fx
from fxdebug.capture import source, specs, stacks
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.capture.graphs.lines import GeneratedCode
from fxdebug.capture.tape import GraphNode, Op, Scope, Subgraph
from fxdebug.safety import faults
from fxdebug.schema.data import Frame, Kind
from fxdebug.schema.wording import is_generated

RUNNING = "_fxdebug_running"  # the variable in which a frame holds its `Running`, to be found from a traceback
ENTERED = "_fxdebug_subgraph"  # likewise for its `Entered`
STATE_PATH = "fxdebug_state_path"  # in a placeholder's meta: the parameter or buffer that it stands for
_SKIPPED_KINDS: dict[str, Kind] = {"get_attr": "constant", "output": "output"}


class Label(NamedTuple):
    """What a report shows of a node. Later edits of the graph don't change it."""

    node: GraphNode
    function: str
    frames: tuple[Frame, ...]
    module: tuple[str, str] | None
    state_path: str
    is_getitem: bool
    block: str  # such as "no_grad", if the node only calls a subgraph in that context


class Running(NamedTuple):
    """A node that has begun."""

    recorder: ActiveRecorder
    label: Label
    first: int  # the place on the tape of its first op
    scope: Scope
    later: Callable[[], Iterable[Label]]  # the nodes that follow it


class Entered(NamedTuple):
    """A call of a subgraph that has begun."""

    recorder: ActiveRecorder
    subgraph: Subgraph
    first: int


def labels_of(graph: fx.Graph, code: GeneratedCode) -> list[Label]:
    """The labels of a graph's nodes. One that remembers no line of the user's gets its line of the generated code."""
    lines = code.lines()
    return [_label_of(node, lines.get(node.name)) for node in graph.nodes]


def _label_of(node: fx.Node, generated: Frame | None) -> Label:
    target, trace = _target(node), node.meta.get("stack_trace") or ""
    frames = source.parse_stack_trace(trace)
    inputs = tuple(argument.name for argument in node.all_input_nodes)
    is_rough = bool(frames) and trace.rpartition('File "')[2].startswith(stacks.GENERATED_FILES)
    return Label(
        GraphNode(node.name, node.op, target, inputs, generated if is_rough else None),
        "output" if node.op == "output" else target.split(".")[1 if specs.is_operator(node.target) else -1],
        frames or ((generated,) if generated else ()),
        _module_path(node),
        node.meta.get(STATE_PATH, ""),
        node.target is operator.getitem,
        _block_name(node),
    )


def start(label: Label, later: Callable[[], Iterable[Label]]) -> Running | None:
    """Note that a node begins. None if this thread records nothing."""
    recorder = thread.recorder
    if recorder is None:
        return None
    return Running(recorder, label, len(recorder.tape.ops), recorder.scope, later)


def finish(running: Running | None, result: Any) -> None:
    """Give the node's name and source lines to what it put on the tape."""
    if running is not None:
        with faults.contained("record a graph's node"), compat.no_torch_function():
            _adopt(running.recorder, running.label, running.first, result)


def leave(entered: Entered) -> None:
    """Note the subgraph on the ops that it has put on the tape."""
    for op in entered.recorder.tape.ops[entered.first :]:
        op.subgraphs = (entered.subgraph, *op.subgraphs)


def fail(begun: Sequence[Running | Entered], failed: Op) -> None:
    """Make the failed op the innermost of the nodes that had begun, and list the nodes that never ran or finished."""
    for depth, running in enumerate(begun):
        if isinstance(running, Entered):
            leave(running)
            continue
        label, ops = running.label, running.recorder.tape.ops
        _leave_block(running.recorder, label, running.first, running.scope)
        place(ops[running.first :], label)
        if depth and isinstance(inner := begun[depth - 1], Entered):  # whose caller never got onto the tape
            place([inner.subgraph.caller], label)
        unfinished = list(running.later())
        if depth == 0 and not (label.block and failed.spec is not specs.MARKER):
            failed.graph_node = label.node
        else:
            unfinished.insert(0, label)
        is_outermost = depth == len(begun) - 1
        ops += [_skipped(one, running.scope) for one in unfinished if is_outermost or one.node.opcode != "output"]


def _skipped(label: Label, scope: Scope) -> Op:
    kind = _SKIPPED_KINDS.get(label.node.opcode, "op")
    op = Op(specs.Spec(label.function, label.node.target, kind=kind), scope, [])
    op.graph_node, op.ran = label.node, False
    place([op], label)
    return op


def _leave_block(recorder: ActiveRecorder, label: Label, first: int, scope: Scope) -> None:
    """If the node stands for a block, such as `no_grad`, make its ops a subgraph."""
    if label.block:
        leave(Entered(recorder, Subgraph(_skipped(label, scope), label.block, label.block), first))


def _adopt(recorder: ActiveRecorder, label: Label, first: int, result: Any) -> None:
    """Name the ops from `first` on after the node. If it ran none, name its value, or add an op for it."""
    tape, node = recorder.tape, label.node
    made = [op for op in tape.ops[first:] if op.spec is not specs.REWRITTEN]
    if not made and label.function in compat.BATCHING_STEPS and _link(recorder, label, result):
        made = tape.ops[-1:]
    has_a_value = isinstance(result, Tensor) and (not made or node.opcode == "get_attr")
    value = recorder.value_of(result) if has_a_value else None
    is_piece = label.is_getitem and value is not None and value.op >= 0 and tape.ops[value.op].several
    if value is not None and (node.opcode in ("placeholder", "get_attr") or is_piece) and not value.fx_name:
        value.fx_name, value.state_path = node.name, label.state_path
        value.graph_stack = label.frames if is_generated(label.frames) else ()
        return
    if node.opcode == "placeholder":
        return
    if not made:
        spec = specs.Spec(label.function, node.target, role="view", kind="number" if value is None else "op")
        if value is None:
            recorder.append(Op(spec, recorder.scope, []))
        else:
            recorder.pass_through(spec, result)
        made = tape.ops[-1:]
    _leave_block(recorder, label, first, recorder.scope)
    place(tape.ops[first:], label)
    returned = recorder.values.known(result)
    last = tape.ops[returned.op] if returned is not None and returned.op >= first else made[-1]
    if last.graph_node is not None or label.block:  # it is the node of a graph within this one
        return
    last.graph_node = node
    if last.outputs and not last.several:
        last.outputs[0].fx_name = node.name


def place(recorded: list[Op], label: Label) -> None:
    """Give the node's lines and module to those of its ops that have none from a graph within it."""
    for op in recorded:
        if op.graph_stack is None and op.spec is not specs.REWRITTEN:
            op.graph_stack = label.frames
            # A module that really ran has a scope of its own.
            is_in_graph = op.scope.site is None or op.scope.site.is_graph
            op.graph_module = label.module if is_in_graph else None


def _link(recorder: ActiveRecorder, label: Label, result: Any) -> bool:
    """Add an op for a step of `vmap`, which no mode sees, if its operand can be found by name."""
    tape = recorder.tape
    values = itertools.chain((value for op in reversed(tape.ops) for value in op.outputs), tape.inputs, tape.outsiders)
    operand = next((value for value in values if value.fx_name in label.node.inputs[:1]), None)
    if operand is None or recorder.is_for_a_graph or not isinstance(result, Tensor):
        return False
    op = Op(specs.Spec(label.function, label.node.target, role="opaque"), recorder.scope, [])
    op.inputs, op.first_node = [operand], compat.next_sequence_nr()
    recorder.finish(op, None, (), None, result)
    return True


def _block_name(node: fx.Node) -> str:
    """The name of the block that a node stands for, if it only calls its subgraph in some context; else nothing."""
    name = node.target.__name__ if isinstance(node.target, compat.HigherOrderOperator) else ""
    if name == "wrap_with_set_grad_enabled":
        return "enable_grad" if node.args and node.args[0] else "no_grad"
    return compat.BLOCK_OPS.get(name, "")


def _module_path(node: fx.Node) -> tuple[str, str] | None:
    """The path and type of the module that the node came from, where the graph remembers it."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return (str(node.target), "") if node.op == "call_module" else None
    path, kind = next(reversed(stack.values()))
    return compat_fx.plain_path(path), getattr(kind, "__name__", str(kind).rpartition(".")[2])


def _target(node: fx.Node) -> str:
    if isinstance(node.target, str):
        return node.target
    if getattr(node.target, "__module__", "") in ("_operator", "builtins"):
        return f"{node.target.__module__.lstrip('_')}.{node.target.__name__}"
    return specs.describe(node.target).target

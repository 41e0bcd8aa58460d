"""Telling the tape which node of a graph is running, so that the report speaks of the graph's own nodes."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, fx

from fxdebug import compat
from fxdebug.capture import source, specs
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.capture.graphs.lines import GeneratedCode
from fxdebug.capture.tape import GraphNode, Op, Scope
from fxdebug.safety import faults
from fxdebug.schema.data import Frame, Kind
from fxdebug.schema.wording import is_generated

RUNNING = "_fxdebug_running"  # the variable in which a frame holds its `Running`, to be found from a traceback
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


class Running(NamedTuple):
    """A node that has begun."""

    recorder: ActiveRecorder
    label: Label
    first: int  # the place on the tape of its first op
    scope: Scope
    later: Callable[[], Iterable[Label]]  # the nodes that follow it


def labels_of(graph: fx.Graph, code: GeneratedCode) -> list[Label]:
    """The labels of a graph's nodes. One that remembers no line of the user's gets its line of the generated code."""
    lines = code.lines()
    return [_label_of(node, lines.get(node.name)) for node in graph.nodes]


def _label_of(node: fx.Node, generated: Frame | None) -> Label:
    target = _target(node)
    return Label(
        GraphNode(node.name, node.op, target, tuple(argument.name for argument in node.all_input_nodes)),
        target.removesuffix(".default").rpartition(".")[2] if node.op != "output" else "output",
        source.parse_stack_trace(node.meta.get("stack_trace") or "") or ((generated,) if generated else ()),
        _module_path(node),
        node.meta.get(STATE_PATH, ""),
        node.target is operator.getitem,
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


def fail(running: Running, failed: Op) -> None:
    """Make the failed op that node, and list the nodes that never ran."""
    ops = running.recorder.tape.ops
    _place(ops[running.first :], running.label)
    failed.graph_node = running.label.node
    for label in running.later():
        kind = _SKIPPED_KINDS.get(label.node.opcode, "op")
        skipped = Op(specs.Spec(label.function, label.node.target, kind=kind), running.scope, [])
        skipped.graph_node, skipped.ran = label.node, False
        _place([skipped], label)
        ops.append(skipped)


def _adopt(recorder: ActiveRecorder, label: Label, first: int, result: Any) -> None:
    """Name the ops from `first` on after the node. If it ran none, name its value, or add an op for it."""
    tape, node = recorder.tape, label.node
    made = [op for op in tape.ops[first:] if op.spec is not specs.REWRITTEN]
    has_a_value = isinstance(result, Tensor) and (not made or node.opcode == "get_attr")
    value = recorder.value_of(result) if has_a_value else None
    is_piece = label.is_getitem and value is not None and value.op >= 0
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
    _place(tape.ops[first:], label)
    returned = recorder.values.known(result)
    last = tape.ops[returned.op] if returned is not None and returned.op >= first else made[-1]
    last.graph_node = node
    if last.outputs and not last.several:
        last.outputs[0].fx_name = node.name


def _place(recorded: list[Op], label: Label) -> None:
    for op in recorded:
        if op.graph_stack is None and op.spec is not specs.REWRITTEN:
            op.graph_stack = label.frames
            # A module that really ran has a scope of its own.
            is_in_graph = op.scope.site is None or op.scope.site.is_graph
            op.graph_module = label.module if is_in_graph else None


def _module_path(node: fx.Node) -> tuple[str, str] | None:
    """The path and type of the module that the node came from, where the graph remembers it."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return (str(node.target), "") if node.op == "call_module" else None
    path, kind = next(reversed(stack.values()))
    return compat.plain_path(path), getattr(kind, "__name__", str(kind).rpartition(".")[2])


def _target(node: fx.Node) -> str:
    if isinstance(node.target, str):
        return node.target
    if getattr(node.target, "__module__", "") in ("_operator", "builtins"):
        return f"{node.target.__module__.lstrip('_')}.{node.target.__name__}"
    return (specs.known.get(node.target) or specs.describe(node.target)).target

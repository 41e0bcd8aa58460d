"""Running a GraphModule node by node under the recorder, so that the tape speaks of the graph's own nodes."""

import inspect
import operator
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from fxdebug import compat, faults, tracebacks
from fxdebug.capture import source, specs
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.capture.tape import GraphNode, Op
from fxdebug.interrupts import ensuring
from fxdebug.schema.data import Frame, Kind

_STATE = "fxdebug_state_path"
_SKIPPED_KINDS: dict[str, Kind] = {"get_attr": "constant", "output": "output"}


class RecordingInterpreter(fx.Interpreter):
    """An Interpreter that takes keywords, counts its inputs and leaves exceptions as they are."""

    def _interpret(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        initial_env: dict[fx.Node, Any] | None = None,
        enable_io_processing: bool = True,
    ) -> Any:
        self.env = initial_env if initial_env is not None else {}
        self.args_iter = iter(self._bind(args, kwargs) if enable_io_processing and not initial_env else args)
        for node in self.graph.nodes:
            if node not in self.env:
                self.env[node] = self._run_recorded(node)
            if self.garbage_collect_values:
                for dead in self.user_to_last_uses.get(node, ()):
                    del self.env[dead]
            if node.op == "output":
                result = self.env.pop(node)
                self.env = {} if self.garbage_collect_values else self.env
                return self.graph.process_outputs(result) if enable_io_processing else result
        return None

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The values for the placeholders, from arguments as the GraphModule's `forward` takes them."""
        signature = self._signature()
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as mismatch:
            raise TypeError(f"{count_inputs(signature, len(args) + len(kwargs))}: {mismatch}") from None
        bound.apply_defaults()
        if (flat := compat.flatten_graph_inputs(self.graph, list(bound.arguments.values()))) is not None:
            return flat
        return list(self.graph.process_inputs(*bound.arguments.values()))

    def placeholder(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # `_bind` has already gathered *args and **kwargs, and filled in the defaults.
        return super().placeholder(target.lstrip("*"), args, kwargs)

    def _signature(self) -> inspect.Signature:
        if self.graph is getattr(self.module, "graph", None):
            return inspect.signature(_generated_forward(self.module))
        names = [node.name for node in self.graph.find_nodes(op="placeholder")]
        return inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names])

    def _run_recorded(self, node: fx.Node) -> Any:
        recorder = thread.recorder
        # If the node fails, `explain_failure` finds this frame in the traceback, and reads by name its
        # `recorder`, `node`, `first` and `scope`.
        first, scope = (len(recorder.tape.ops), recorder.scope) if recorder else (0, None)  # noqa: RUF059
        result = self.run_node(node)
        if recorder is not None and node.op != "output":
            with faults.contained("record a graph's node"), compat.no_torch_function():
                _adopt(recorder, node, first, result)
        return result


def count_inputs(signature: inspect.Signature, given: int) -> str:
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = sum(parameter.default is parameter.empty for parameter in named)
    count = f"{required} to {len(named)}" if required < len(named) else str(required)
    names = ", ".join(parameter.name for parameter in named[:8]) + (", ..." if len(named) > 8 else "")
    return f"the graph expected {count} input{'s' * (count != '1')} ({names}) but got {given}"


def run_module(
    call: Callable[..., Any],
    module: nn.Module,
    args: Any,
    kwargs: Any,
    using: RecordingInterpreter | None = None,
) -> Any:
    """Call a GraphModule with its hooks as usual, but with the interpreter in the place of its `forward`."""
    owner = threading.get_ident()

    def forward(*args: Any, **kwargs: Any) -> Any:
        generated = _generated_forward(module)
        try:
            inspect.signature(generated).bind(*args, **kwargs)
        except TypeError:
            return generated(*args, **kwargs)  # for Python's own message
        interpreter = using if using and threading.get_ident() == owner else RecordingInterpreter(module)
        return interpreter._interpret(args, kwargs)

    def take_off() -> None:
        if module.__dict__.get("forward") is forward:
            del module.__dict__["forward"]

    with ensuring(take_off):
        module.__dict__.setdefault("forward", forward)  # the user's own, or another thread's, serves as well
        return call(module, *args, **kwargs)


def _generated_forward(module: Any) -> Callable[..., Any]:
    module.code  # noqa: B018 - a graph from Dynamo generates its forward only when asked
    return type(module).forward.__get__(module)


def remember_parameters(module: fx.GraphModule) -> None:
    """Dynamo passes parameters and buffers in as inputs. Note their paths, before it drops its own record."""
    for node in module.graph.find_nodes(op="placeholder"):
        if path := compat.state_path(node):
            node.meta[_STATE] = path


def explain_failure(recorder: ActiveRecorder, error: BaseException, failed: Op) -> None:
    """If a graph's node was running, make the failed op that node, and list the nodes that never ran."""
    code = RecordingInterpreter._run_recorded.__code__
    frames = [entry.tb_frame for entry in tracebacks.entries(error.__traceback__) if entry.tb_frame.f_code is code]
    variables = frames[-1].f_locals if frames else {}
    if recorder is not variables.get("recorder"):
        module = failed.scope.site.ref() if failed.scope.site else None
        if isinstance(module, fx.GraphModule) and isinstance(error, TypeError) and failed.spec is specs.MARKER:
            given = len(failed.args) + len(failed.kwargs or {})
            failed.facts = {"wrong_input_count": count_inputs(inspect.signature(module.forward), given)}
        return
    node, first = variables["node"], variables["first"]
    _place(recorder.tape.ops[first:], node)
    failed.graph_node = _identity(node)
    while (node := node.next).op != "root":
        kind = _SKIPPED_KINDS.get(node.op, "op")
        skipped = Op(specs.Spec(_function(node), _target(node), kind=kind), variables["scope"], [])
        skipped.graph_node, skipped.ran = _identity(node), False
        _place([skipped], node)
        recorder.tape.ops.append(skipped)


def _adopt(recorder: ActiveRecorder, node: fx.Node, first: int, result: Any) -> None:
    """Give the node's name and source lines to what it put on the tape."""
    tape = recorder.tape
    made = [op for op in tape.ops[first:] if op.spec is not specs.REWRITTEN]
    value = recorder.value_of(result) if isinstance(result, Tensor) and (not made or node.op == "get_attr") else None
    is_piece = node.target is operator.getitem and value is not None and value.op >= 0
    if value is not None and (node.op in ("placeholder", "get_attr") or is_piece) and not value.fx_name:
        value.fx_name, value.state_path = node.name, node.meta.get(_STATE, "")
        return
    if node.op == "placeholder":
        return
    if not made:
        spec = specs.Spec(_function(node), _target(node), role="view", kind="number" if value is None else "op")
        if value is None:
            recorder.append(Op(spec, recorder.scope, []))
        else:
            recorder.pass_through(spec, result)
        made = tape.ops[-1:]
    _place(tape.ops[first:], node)
    returned = recorder.values.known(result)
    last = tape.ops[returned.op] if returned is not None and returned.op >= first else made[-1]
    last.graph_node = _identity(node)
    if last.outputs and not last.several:
        last.outputs[0].fx_name = node.name


def _place(recorded: list[Op], node: fx.Node) -> None:
    frames, module = _frames(node), _module_path(node)
    for op in recorded:
        if op.graph_stack is None and op.spec is not specs.REWRITTEN:
            op.graph_stack = frames
            # A module that really ran has a scope of its own.
            is_in_graph = op.scope.site is None or op.scope.site.is_graph
            op.graph_module = module if is_in_graph else None


def _identity(node: fx.Node) -> GraphNode:
    return GraphNode(node.name, node.op, _target(node), tuple(argument.name for argument in node.all_input_nodes))


def _module_path(node: fx.Node) -> tuple[str, str] | None:
    """The path and type of the module that the node came from, where the graph remembers it."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return (str(node.target), "") if node.op == "call_module" else None
    path, kind = next(reversed(stack.values()))
    return compat.plain_path(path), getattr(kind, "__name__", str(kind).rpartition(".")[2])


def _frames(node: fx.Node) -> tuple[Frame, ...]:
    return source.parse_stack_trace(node.meta.get("stack_trace") or "")


def _target(node: fx.Node) -> str:
    if isinstance(node.target, str):
        return node.target
    if getattr(node.target, "__module__", "") in ("_operator", "builtins"):
        return f"{node.target.__module__.lstrip('_')}.{node.target.__name__}"
    return (specs.known.get(node.target) or specs.describe(node.target)).target


def _function(node: fx.Node) -> str:
    return _target(node).removesuffix(".default").rpartition(".")[2] if node.op != "output" else "output"

"""Running a GraphModule under the recorder: its own generated code, or its graph in an interpreter."""

import inspect
import operator
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from torch import fx

from fxdebug import compat_fx
from fxdebug.capture import specs, stacks
from fxdebug.capture.context import ActiveRecorder, thread
from fxdebug.capture.graphs import generated, nodes
from fxdebug.capture.graphs.lines import GeneratedCode
from fxdebug.capture.tape import Op
from fxdebug.safety import tracebacks
from fxdebug.safety.interrupts import ensuring


class RecordingInterpreter(fx.Interpreter):
    """An Interpreter that takes keywords, counts its inputs and leaves exceptions as they are."""

    def __init__(self, module: Any, garbage_collect_values: bool = True, graph: fx.Graph | None = None) -> None:
        super().__init__(module, garbage_collect_values, graph)
        self._labelled: list[tuple[list[Any], list[nodes.Label]]] = [([], [])]  # in a list, which copies share

    def _interpret(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        initial_env: dict[fx.Node, Any] | None = None,
        enable_io_processing: bool = True,
    ) -> Any:
        self.env = initial_env if initial_env is not None else {}
        self.args_iter = iter(self._bind(args, kwargs) if enable_io_processing and not initial_env else args)
        labels = self._labels()
        for index, node in enumerate(self.graph.nodes):
            if node not in self.env:
                self.env[node] = self._run_recorded(node, labels, index)
            if self.garbage_collect_values:
                for dead in self.user_to_last_uses.get(node, ()):
                    del self.env[dead]
            if node.op == "output":
                result = self.env.pop(node)
                if self.garbage_collect_values:
                    self.env, self.args_iter = {}, iter(())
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
        if (flat := compat_fx.flatten_graph_inputs(self.graph, list(bound.arguments.values()))) is not None:
            return flat
        return list(self.graph.process_inputs(*bound.arguments.values()))

    def placeholder(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # `_bind` has already gathered *args and **kwargs, and filled in the defaults.
        return super().placeholder(target.lstrip("*"), args, kwargs)

    def _signature(self) -> inspect.Signature:
        if self.graph is getattr(self.module, "graph", None):
            return inspect.signature(_generated_forward(self.module).__get__(self.module))
        names = [node.name for node in self.graph.find_nodes(op="placeholder")]
        return inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names])

    def _labels(self) -> list[nodes.Label]:
        """The nodes' labels, which are made anew only once the graph has been edited."""
        if thread.recorder is None:
            return []
        parts = [
            part
            for node in self.graph.nodes
            for part in (node.name, node.op, node.target, node.args, node.kwargs, node.meta.get("stack_trace"))
        ]
        known, labels = self._labelled[0]
        if len(known) != len(parts) or not all(map(operator.is_, known, parts)):
            labels = nodes.labels_of(self.graph, GeneratedCode(self.graph))
            self._labelled[0] = parts, labels
        return labels

    def _run_recorded(self, node: fx.Node, labels: list[nodes.Label], index: int) -> Any:
        if index >= len(labels) or labels[index].node.name != node.name or node.op == "output":
            return self.run_node(node)  # nothing is recording, or a subclass edits the graph as it runs
        _fxdebug_running = nodes.start(labels[index], lambda: labels[index + 1 :])  # see `nodes.RUNNING`
        result = self.run_node(node)
        nodes.finish(_fxdebug_running, result)
        return result


def count_inputs(signature: inspect.Signature, given: int) -> str:
    """The message for a graph that was given the wrong number of inputs."""
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = sum(parameter.default is parameter.empty for parameter in named)
    count = f"{required} to {len(named)}" if required < len(named) else str(required)
    noun = "input" if count == "1" else "inputs"
    names = [parameter.name for parameter in named]
    if len(names) > 8:
        names[8:] = ["..."]
    return f"the graph expected {count} {noun} ({', '.join(names)}) but got {given}"


def run_module(
    call: Callable[..., Any],
    module: Any,
    args: Any,
    kwargs: Any,
    using: RecordingInterpreter | None = None,
) -> Any:
    """Call a GraphModule with its hooks as usual, recording its nodes. Given an interpreter, that runs the graph."""
    owner = threading.get_ident()

    def forward(*args: Any, **kwargs: Any) -> Any:
        if using is not None and threading.get_ident() == owner:
            return using._interpret(args, kwargs)
        try:
            return generated.announcing(_generated_forward(module), module.graph)(module, *args, **kwargs)
        except Exception as error:
            _keep_traceback(error)
            raise

    def take_off() -> None:
        if module.__dict__.get("forward") is forward:
            del module.__dict__["forward"]

    with ensuring(take_off):
        module.__dict__.setdefault("forward", forward)  # the user's own, or another thread's, serves as well
        return call(module, *args, **kwargs)


def _generated_forward(module: Any) -> Callable[..., Any]:
    module.code  # noqa: B018 - a graph from Dynamo generates its forward only when asked
    return type(module).forward


def _keep_traceback(error: Exception) -> None:
    """End the traceback in a frame of ours. fx throws away one that ends in generated code, and the blame needs it."""
    entries = tracebacks.entries(error.__traceback__)
    ours, last = entries[0], entries[-1]
    if last.tb_frame.f_code.co_filename.startswith(stacks.GENERATED_FILES):
        last.tb_next = TracebackType(None, ours.tb_frame, ours.tb_lasti, ours.tb_lineno)


def remember_parameters(module: fx.GraphModule) -> None:
    """Note the paths of the parameters and buffers that Dynamo passes in as inputs, before it drops its own record."""
    for node in module.graph.find_nodes(op="placeholder"):
        if path := compat_fx.state_path(node):
            node.meta[nodes.STATE_PATH] = path


def explain_failure(recorder: ActiveRecorder, error: BaseException, failed: Op) -> None:
    """If a graph's node was running, make the failed op that node. Else see if a graph got the wrong inputs."""
    frames = tracebacks.frames_left_by(error)
    held = (
        f.f_locals.get(name) for f in frames for name in (nodes.RUNNING, nodes.ENTERED) if name in f.f_code.co_varnames
    )
    if begun := [one for one in held if one is not None and one.recorder is recorder]:
        nodes.fail(begun, failed)
        return
    module = failed.scope.site.ref() if failed.scope.site else None
    if isinstance(module, fx.GraphModule) and isinstance(error, TypeError) and failed.spec is specs.MARKER:
        signature, kwargs = inspect.signature(module.forward), failed.kwargs or {}
        try:
            signature.bind(*failed.args, **kwargs)
        except TypeError:
            failed.facts = {"wrong_input_count": count_inputs(signature, len(failed.args) + len(kwargs))}

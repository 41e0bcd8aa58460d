"""The public Interpreter: a graph run node by node, as a checked call."""

from typing import Any

import torch
from torch import fx, nn

from fxdebug import compat, compat_fx
from fxdebug.calls import options as settings
from fxdebug.calls.invocation import Invocation, name_of
from fxdebug.capture import graph_modules
from fxdebug.capture.context import thread
from fxdebug.capture.graphs import aot
from fxdebug.checking import call_start, patches
from fxdebug.job.model import CheckedModel
from fxdebug.safety import tracebacks
from fxdebug.schema import wording


class Interpreter(graph_modules.RecordingInterpreter):
    """Runs a GraphModule or an exported program, and saves, prints and raises as `checked` does.

    Takes the options of `checked`. It runs the graph as it stands. A checked GraphModule runs its `forward` instead,
    which is the old code if the graph was edited with no `recompile()`.
    """

    def __init__(
        self,
        module: nn.Module | torch.export.ExportedProgram,
        garbage_collect_values: bool = True,
        graph: fx.Graph | None = None,
        **options: Any,
    ) -> None:
        if isinstance(module, torch.export.ExportedProgram):
            module = module.module()
        if graph is None and not isinstance(getattr(module, "graph", None), fx.Graph):
            kind = type(module).__name__
            raise TypeError(f"Interpreter takes a torch.fx.GraphModule, not {kind}; use checked or trace for that")
        super().__init__(module, garbage_collect_values, graph)
        self._model = CheckedModel(settings.traced_by_default(settings.parse(options)), name_of(module))
        patches.hold_for_good()  # the backward may come at any time

    def run(
        self,
        *args: Any,
        initial_env: dict[fx.Node, Any] | None = None,
        enable_io_processing: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Run the graph on inputs given as its `forward` takes them, keywords included."""
        if enable_io_processing and not initial_env:
            self._bind(args, kwargs)
        return self._check(args, kwargs, initial_env or {}, enable_io_processing=enable_io_processing)

    @compat_fx.takes_a_list
    def boxed_run(self, args_list: list[Any]) -> Any:
        """Run the graph on a list with a value for each placeholder, and empty that list."""
        args, count = tuple(args_list), len(self.graph.find_nodes(op="placeholder"))
        if len(args) != count:
            raise TypeError(f"the graph expected a list of {wording.count(count, 'input')} but got {len(args)}")
        args_list.clear()
        return self.graph.process_outputs(self._check(args, {}, {}, enable_io_processing=False))

    def _check(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], env: dict[fx.Node, Any], *, enable_io_processing: bool
    ) -> Any:
        is_of_gradients = aot.is_backward(self.graph) and compat.in_backward()
        is_outermost = call_start.is_outermost(is_of_gradients=is_of_gradients)

        def forward(*args: Any, **kwargs: Any) -> Any:
            recorder = thread.recorder if is_outermost else None
            if recorder is not None and is_of_gradients:
                recorder.tape.is_of_gradients = True
            if enable_io_processing and not env and self.graph is getattr(self.module, "graph", None):
                result = graph_modules.run_module(patches.call_module_natively, self.module, args, kwargs, self)
            else:
                result = self._interpret(args, kwargs, dict(env), enable_io_processing)
            if recorder is not None:
                aot.note_saved(recorder, self.graph, result)
            return result

        if not is_outermost:
            return forward(*args, **kwargs)
        try:
            invocation = Invocation(forward, None, args, kwargs, call_start.caller(), self.module)
            return call_start.start(self._model, invocation)
        except Exception as error:
            tracebacks.drop_own_frames(error)
            raise

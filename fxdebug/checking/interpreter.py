"""The public Interpreter: a graph run node by node, as a checked call."""

from typing import Any

import torch
from torch import fx, nn

from fxdebug.calls import options as settings
from fxdebug.calls.invocation import Invocation, name_of
from fxdebug.capture import graph_modules
from fxdebug.checking import call_start, patches
from fxdebug.job.model import CheckedModel
from fxdebug.safety import tracebacks


class Interpreter(graph_modules.RecordingInterpreter):
    """Runs a GraphModule or an exported program, and saves, prints and raises as `checked` does.

    Takes the options of `checked`.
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
        is_whole_call = enable_io_processing and not initial_env
        if is_whole_call:
            self._bind(args, kwargs)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if is_whole_call and self.graph is getattr(self.module, "graph", None):
                return graph_modules.run_module(patches.call_module_natively, self.module, args, kwargs, self)
            return self._interpret(args, kwargs, dict(initial_env or {}), enable_io_processing)

        if not call_start.is_outermost():
            return forward(*args, **kwargs)
        try:
            return call_start.start(
                self._model, Invocation(forward, None, args, kwargs, call_start.caller(), self.module)
            )
        except Exception as error:
            tracebacks.drop_own_frames(error)
            raise

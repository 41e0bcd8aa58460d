"""`torch.compile(model, backend="fxdebug")`: Dynamo's graphs, run in the Interpreter."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxdebug import compat
from fxdebug.calls import options as settings
from fxdebug.calls.invocation import Invocation
from fxdebug.capture import graph_modules
from fxdebug.checking import call_start, patches
from fxdebug.job.model import CheckedModel


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    """Check a graph, with the options of `checked`. It is only part of a model, so a NaN doesn't raise by default."""
    parsed = settings.traced_by_default(settings.parse(options or {}, on_nonfinite="warn"))
    model = CheckedModel(parsed, compat.name_being_compiled())
    graph_modules.remember_parameters(graph)
    patches.hold_for_good()

    interpreter = graph_modules.RecordingInterpreter(graph)

    def interpret(*args: Any) -> Any:
        own = copy.copy(interpreter)  # each call has its own values, since threads may share a graph
        return own._interpret(args, {}, enable_io_processing=False)

    def run(*args: Any) -> Any:
        if not call_start.is_outermost():
            return interpret(*args)
        return call_start.start(model, Invocation(interpret, None, args, {}, call_start.caller(), graph))

    return run

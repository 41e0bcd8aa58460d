"""The two graphs into which AOTAutograd splits a function, whose inputs and results mean more than another graph's."""

from typing import Any

from torch import fx

from fxdebug import compat, compat_fx
from fxdebug.capture.context import ActiveRecorder
from fxdebug.capture.tape import OUTSIDE, Value


def is_backward(graph: fx.Graph) -> bool:
    """Whether it takes the gradients of a forward graph's results, its tangents."""
    return any(node.name.startswith(compat.TANGENT) for node in graph.find_nodes(op="placeholder"))


def is_a_tangent(value: Value) -> bool:
    return value.op == OUTSIDE and value.fx_name.startswith(compat.TANGENT)


def note_saved(recorder: ActiveRecorder, graph: fx.Graph, results: Any) -> None:
    """Note the results that a forward graph returns only for its backward graph. A NaN in one has not escaped."""
    are_saved = compat_fx.saved_for_backward(graph)
    if any(are_saved) and isinstance(results, tuple | list):
        pairs = list(zip(map(recorder.values.known, results), are_saved, strict=False))
        returned = {value for value, is_saved in pairs if not is_saved}
        recorder.tape.saved_for_backward = [value for value, _ in pairs if value and value not in returned]

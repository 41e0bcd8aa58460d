"""The user's own names: `annotate`, `annotate_nodes`, and the nodes of probes."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fxdebug import compat
from fxdebug.capture import specs
from fxdebug.capture.context import thread
from fxdebug.capture.tape import Note
from fxdebug.safety import faults
from fxdebug.safety.weak import WeakTable
from fxdebug.tensors.containers import find_tensors

Annotated = TypeVar("Annotated")

# Beside the module, not in it, so that its pickle stays as it was.
module_notes: WeakTable[nn.Module, Note] = WeakTable()


def annotate(
    tensor_or_module: Annotated,
    name: str | None = None,
    description: str | None = None,
    graph_attributes: Mapping[str, Any] | None = None,
) -> Annotated:
    """Give a tensor's node, or a module, a name, a description and Graphviz attributes.

    Returns its argument. For a tensor it does nothing when nothing is recording; a module's annotation
    shows in every later report.
    """
    if is_dynamo_compiling():
        return tensor_or_module
    if not isinstance(tensor_or_module, Tensor | nn.Module):
        if thread.recorder is None:
            return tensor_or_module  # such as a Proxy of symbolic_trace
        raise TypeError(f"annotate takes a tensor or a module, not {type(tensor_or_module).__name__}")
    attributes = {str(key): str(text) for key, text in (graph_attributes or {}).items()}

    def merged(old: Note | None) -> Note:
        old = old or Note()
        return Note(str(name or old.name), str(description or old.description), old.attributes | attributes)

    if isinstance(tensor_or_module, nn.Module):
        module_notes[tensor_or_module] = merged(module_notes.get(tensor_or_module))
    elif (recorder := thread.recorder) is not None:
        with faults.contained("annotate a tensor"), compat.no_torch_function():
            value = recorder.value_of(tensor_or_module)
            value.note = merged(value.note)
    return tensor_or_module


def annotate_nodes() -> None:
    """Name the nodes of the caller's local tensors after those variables. Explicit names stay."""
    if is_dynamo_compiling() or (recorder := thread.recorder) is None:
        return
    for variable, item in reversed(list(sys._getframe(1).f_locals.items())):
        if type(item) in (list, tuple):
            for index, member in enumerate(item):
                value = recorder.values.known(member)
                if value is not None and value.path is None and not value.variable:
                    value.variable = f"{variable}[{index}]"
        elif (value := recorder.values.known(item)) is not None and value.path is None:
            value.variable = variable


def mark_probe(name: str, value: Any) -> None:
    """Put a node with this name behind each tensor in `value`."""
    if (recorder := thread.recorder) is not None:
        with faults.contained("record a probe"), compat.no_torch_function():
            for found in find_tensors(value):
                recorder.pass_through(specs.PROBE, found.tensor, Note(name))

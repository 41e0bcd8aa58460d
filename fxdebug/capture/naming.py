"""The user's own names: `annotate`, `annotate_nodes`, and the variables that results were assigned to."""

import sys
from collections.abc import Mapping
from types import CodeType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from fxdebug import faults, tracebacks
from fxdebug.capture import compat, stacks
from fxdebug.capture.source import Sources
from fxdebug.capture.state import thread
from fxdebug.capture.tape import Note, Op, RawStack, Tape, Value

Annotated = TypeVar("Annotated")

module_notes = WeakIdKeyDictionary()  # beside the module, not in it, so that its pickle stays as it was
# Torch's frames that stand between the user's line and one single op or module call.
_PASSAGES = frozenset({"handle_torch_function", "wrapped", "fn", "_fn", "__call__", "_wrapped_call_impl", "apply"})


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
        members = enumerate(item) if type(item) in (list, tuple) else [(None, item)]
        for index, member in members:
            value = recorder.values.known(member)
            if value is not None and value.path is None and not (index is not None and value.variable):
                value.variable = variable if index is None else f"{variable}[{index}]"


def variable_names(tape: Tape, sources: Sources) -> dict[Value, str]:
    """The variable that each value was first assigned to, where the source leaves no doubt."""
    names: dict[Value, str] = {}

    def assign(stack: RawStack, callee: str, one: Value | None, several: tuple[Value | None, ...]) -> None:
        place = _direct_caller(stack, callee)
        targets = sources.assigned_names(*place) if place else ()
        if len(targets) == 1 and one is not None:
            names.setdefault(one, targets[0])
        elif len(targets) == 1 and len(several) > 1 and callee:
            names.update({v: f"{targets[0]}[{i}]" for i, v in enumerate(several) if v and v not in names})
        elif len(targets) == len(several) + 1:
            names.update({v: t for v, t in zip(several, targets[1:], strict=True) if v and t and v not in names})

    for op in tape.ops:
        if op.outputs and op.spec.kind == "op" and op.graph_stack is None:
            assign(
                op.stack,
                _spelling(op),
                None if op.several else op.outputs[0],
                op.outputs if op.several else (),
            )
    for scope in tape.scopes:
        assign(scope.stack, "", scope.result, scope.results)
    return names


def _spelling(op: Op) -> str:
    return op.spec.target.rpartition(".")[2]


def _direct_caller(stack: RawStack, callee: str) -> tuple[CodeType, int] | None:
    """The user's instruction, unless a torch function between it and the op may have run other ops too."""
    for code, offset in stack:
        if stacks.is_users(code.co_filename):
            return code, offset
        is_passage = code.co_name in _PASSAGES or code.co_name.lstrip("_") == callee.lstrip("_")
        if not (is_passage or code.co_filename.startswith(tracebacks.OWN_FOLDER)):
            return None
    return None

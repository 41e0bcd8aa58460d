"""`trace`: run a model once, and return what it did as a GraphModule."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxdebug import compat, tracebacks
from fxdebug.capture.nonfinite.taint import autocast_state
from fxdebug.capture.tape import Tape, Value
from fxdebug.checking import patches
from fxdebug.checking.dry_run import dry_run
from fxdebug.checking.invocation import Invocation, name_of
from fxdebug.checking.record import invocation_of
from fxdebug.tensors.containers import Path, holders_in, replace
from fxdebug.tracing import effects, runtime
from fxdebug.tracing.module import TracedModule
from fxdebug.tracing.recorder import TraceRecorder
from fxdebug.tracing.writer import GraphWriter, is_parameter_name, template_of


def trace(
    model: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> fx.GraphModule:
    """The graph of one real run, on the model's own parameters. It raises if the model does.

    Called the same way on inputs of the same shapes, the graph gives the model's outputs. Where the model
    read a value to choose its path, a call that would choose another raises a RuntimeError.
    """
    invocation = _with_distinct_inputs(invocation_of(model, args, kwargs))
    arguments: dict[int | str, Any] = dict([*enumerate(invocation.args), *invocation.kwargs.items()])
    outlines = {key: runtime.outline(item) for key, item in arguments.items() if not isinstance(item, Tensor)}
    holders = {key: path for name, item in arguments.items() for key, path in holders_in(item, (name,))}
    context = torch.is_grad_enabled(), autocast_state()
    with patches.installed(), dry_run(invocation, TraceRecorder) as run:
        try:
            result = run.call()
        except Exception as error:
            tracebacks.drop_own_frames(error)
            raise
        writer = _write(run.recorder, context, _names(run.recorder.tape, arguments), outlines, holders, result)
    name = name_of(invocation.root or model)
    module = TracedModule(writer.attributes, writer.graph, name if name.isidentifier() else "GraphModule")
    module.training = getattr(invocation.root, "training", True)
    return module


def _write(
    recorder: TraceRecorder,
    context: tuple[bool, dict[str, Any]],
    names: dict[int | str, str],
    outlines: dict[int | str, Any],
    holders: dict[int, Path],
    result: Any,
) -> GraphWriter:
    def split(item: Any) -> tuple[Any, list[Value]]:
        template, tensors = template_of(item)
        with compat.no_torch_function():
            return template, [recorder.value_of(tensor) for tensor in tensors]

    # Finding a tensor's value may add a last node to the tape, so all of that comes first.
    changes, rebound = effects.find(recorder.preserved.contents, holders)
    updates = [(change, *split(change.entries)) for change in changes]
    read = {id(tensor): value for value, tensor in recorder.values.held.items()}
    stores = [(read[id(old)], *split(new)[1]) for old, new in rebound if id(old) in read]
    template, outputs = split(result)
    _require_whole(recorder)
    writer = GraphWriter(recorder, context)
    writer.inputs(names, outlines)
    for op in recorder.tape.ops:
        writer.op(op)
    for change, entries, values in updates:
        writer.update(change.path, runtime.Update(entries, change.removed), values)
    for state, new in stores:
        writer.store(state, new)
    writer.output(template, outputs)
    return writer


def _with_distinct_inputs(invocation: Invocation) -> Invocation:
    """One tensor passed twice would become one placeholder, and a re-run would ignore the other."""
    seen: set[int] = set()

    def distinct(tensor: Tensor) -> Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.view_as(tensor) if is_repeat and tensor.layout is torch.strided else tensor

    args, kwargs = replace((invocation.args, invocation.kwargs), Tensor, distinct)
    return dataclasses.replace(invocation, args=args, kwargs=kwargs)


def _names(tape: Tape, arguments: dict[int | str, Any]) -> dict[int | str, str]:
    names = {key: tape.parameter_name(key) for key in arguments}
    for key, name in names.items():
        if isinstance(key, int) and (name in arguments or not is_parameter_name(name)):
            names[key] = f"input_{key}"
        elif not is_parameter_name(name):
            raise ValueError(f"trace can't make a parameter of the keyword {name!r}")
    return names


def _require_whole(recorder: TraceRecorder) -> None:
    """A result of code that the tracer didn't see would be frozen into the graph as a constant."""
    if recorder.tape.broken:
        raise RuntimeError("trace could not record this model; the warning above says why")
    if recorder.obstacle:
        raise NotImplementedError(f"trace can't make a graph of this model: {recorder.obstacle}")
    for value, tensor in recorder.values.held.items():
        is_new = value.gradient_slot is not None and value.gradient_slot[0] >= recorder.tape.first_node
        if is_new or compat.is_transformed(tensor):
            raise NotImplementedError(
                "trace can't make a graph of this model: one of its tensors comes from code that the tracer"
                " can't see into, such as a torch.func transform, another thread or an extension."
                " checked and record still work on it"
            )

"""`trace`: run a model once, and return what it did as a GraphModule."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxdebug import compat
from fxdebug.calls.dry_run import dry_run
from fxdebug.calls.invocation import Invocation, name_of
from fxdebug.capture.nonfinite.taint import autocast_state
from fxdebug.capture.tape import Tape, Value
from fxdebug.checking import patches
from fxdebug.checking.record import invocation_of
from fxdebug.safety import tracebacks
from fxdebug.tensors.containers import holders_in, replace
from fxdebug.tracing import new_objects, runtime, side_effects
from fxdebug.tracing import patches as own_patches
from fxdebug.tracing.module import TracedModule
from fxdebug.tracing.recorder import TraceRecorder
from fxdebug.tracing.unrecorded_ops import monitoring
from fxdebug.tracing.writer import GraphWriter, template_of


def trace(
    model: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> fx.GraphModule:
    """The graph of one real run, on the model's own parameters. It raises if the model does.

    Called the same way on inputs of the same shapes, the graph gives the model's outputs. Where the model
    read a value to choose its path, a call that would choose another raises a RuntimeError.

    Buffers and other tensors from before the run are shared with the model, and a lazy module stays initialised.
    During the run each operand gets a checksum and the garbage collector is paused, to notice unrecorded writes.
    """
    invocation = _with_distinct_inputs(invocation_of(model, args, kwargs))
    with patches.installed(), own_patches.installed(), dry_run(invocation, TraceRecorder) as run:
        run.open()
        recorder = run.recorder
        arguments = _Arguments(invocation)
        recorder.obstacles.passed = arguments.object_ids
        context = torch.is_grad_enabled(), autocast_state()
        with new_objects.tracking(recorder.new_objects):
            try:
                with monitoring(recorder.monitor):
                    result = run.call()
            except Exception as error:
                tracebacks.drop_own_frames(error)
                raise
            with compat.no_torch_function():
                writer = _write(recorder, context, arguments, result)
    recorder.obstacles.check_rewound()
    recorder.obstacles.refuse()
    name = name_of(invocation.root or model)
    module = TracedModule(writer.attributes, writer.graph, name if name.isidentifier() else "GraphModule")
    module.training = getattr(invocation.root, "training", True)
    return module


class _Arguments:
    """A call's arguments, as they are before it."""

    def __init__(self, invocation: Invocation) -> None:
        self.items: dict[int | str, Any] = dict([*enumerate(invocation.args), *invocation.kwargs.items()])
        others = {key: item for key, item in self.items.items() if not isinstance(item, Tensor)}
        self.sealed = {key: found for key, item in others.items() if (found := runtime.sealed(item))}
        self.expected = [(key, runtime.outline, runtime.outline(item)) for key, item in others.items()]
        self.expected += [(key, runtime.sealed, found) for key, found in self.sealed.items()]
        self.holders = {key: path for name, item in others.items() for key, path in holders_in(item, (name,))}
        self.inside = list(new_objects.reachable(others, lambda item: not callable(item)))
        self.object_ids = {id(item) for item in self.inside if _has_state(item)}


def _has_state(item: Any) -> bool:
    if isinstance(item, torch.Generator):
        return True
    return hasattr(item, "__dict__") and not callable(item) and not isinstance(item, Tensor)


def _write(
    recorder: TraceRecorder, context: tuple[bool, dict[str, Any]], arguments: _Arguments, result: Any
) -> GraphWriter:
    def split(item: Any) -> tuple[Any, list[Value]]:
        template, tensors = template_of(item)
        values = [recorder.value_of(tensor) for tensor in tensors]
        recorder.monitor.before(tensors, [])
        recorder.obstacles.check_results(template)
        return template, values

    # Finding a tensor's value may add a last node to the tape, so all of that comes first.
    changes, rebound = side_effects.find(recorder.preserved.contents, arguments.holders)
    updates = [(change, *split(change.entries)) for change in changes]
    read = {id(tensor): value for value, tensor in recorder.values.outside_tensors.items()}
    stores = [(read[id(old)], *split(new)[1]) for old, new in rebound if id(old) in read]
    template, outputs = split(result)
    _require_whole(recorder, arguments)
    writer = GraphWriter(recorder, context, arguments.holders)
    writer.inputs(_names(recorder.tape, arguments.items), arguments.expected)
    for op in recorder.tape.ops:
        writer.op(op)
    for change, entries, values in updates:
        writer.update(change.path, runtime.Update(entries, change.removed), values)
    for state, new in stores:
        writer.store(state, new)
    writer.output(template, outputs)
    return writer


def _with_distinct_inputs(invocation: Invocation) -> Invocation:
    """Pass a view for each repeat of a tensor. Otherwise both would be one placeholder, and a re-run ignore one."""
    seen: set[int] = set()

    def distinct(tensor: Tensor) -> Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.view_as(tensor) if is_repeat and tensor.layout is torch.strided else tensor

    args, kwargs = replace((invocation.args, invocation.kwargs), Tensor, distinct)
    return dataclasses.replace(invocation, args=args, kwargs=kwargs)


def _names(tape: Tape, arguments: dict[int | str, Any]) -> dict[int | str, str]:
    names = {key: tape.parameter_name(key) for key in arguments}
    return {key: f"input_{key}" if key != name and name in arguments else name for key, name in names.items()}


def _require_whole(recorder: TraceRecorder, arguments: _Arguments) -> None:
    """Raise if the tracer missed anything, which would be left out of the graph or frozen into it as a constant."""
    if recorder.tape.broken:
        raise RuntimeError("trace could not record this model; the warning above says why")
    obstacles = recorder.obstacles
    tensors = [item for item in arguments.inside if isinstance(item, Tensor)]
    obstacles.check_outsiders(tensors, recorder.tape.models())
    recorder.monitor.before(recorder.values.memory.exposed_tensors(), [])
    for key, before in arguments.sealed.items():
        if runtime.sealed(arguments.items[key]) != before:
            obstacles.add("it changes an argument that has slots, or a deque, a set or an iterator in one", [])
    obstacles.refuse()

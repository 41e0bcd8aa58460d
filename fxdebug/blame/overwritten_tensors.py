"""Finding the saved tensor that was overwritten before the backward pass, and the write."""

import os
import re
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.blame.surroundings import Surroundings
from fxdebug.blame.unrecorded_writes import find_write
from fxdebug.capture.backward.updates import stepped_since
from fxdebug.capture.source import Sources
from fxdebug.capture.tape import OUTSIDE, Op, RawStack, Value
from fxdebug.schema.facts import Facts
from fxdebug.schema.wording import file_name

_SPOILED = re.compile(r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\](?:.* is at version (\d+))?")


def explain_spoiled(blame: Blame, node: Any) -> None:
    """If a saved tensor was overwritten, find it by its sizes, and the first write to it after the op had saved it.

    `node` is the autograd node that failed.
    """
    ops, red, spoiled = blame.tape.ops, blame.red, _SPOILED.search(blame.message)
    if spoiled is None or not isinstance(red, Op):
        return
    sizes = sorted(map(int, re.findall(r"\d+", spoiled[1])))
    values = [*red.outputs, *(value for value in red.inputs if value not in red.targets)]
    saved_names = compat.saved_tensor_names(node)
    if saved_names and all(name.startswith("result") for name in saved_names):
        values = list(red.outputs)
    suspects = [value for value in values if sorted(value.shape) == sizes] or values
    if (write := _later_write(ops, red, suspects) or _own_write(red)) is not None:
        saved, writer = write
        blame.facts |= {"spoiled": saved, "spoiled_by": writer}
        if writer is not red:
            blame.related.append(writer)
        return
    version = int(spoiled[2] or -1)
    if node is not None and (update := _update(ops, node, suspects, version)):
        weight, optimiser, line = update
        suspects = [weight]
        blame.facts |= {"optimiser": type(optimiser).__name__, "spoiled_at": _place(line)}
    else:
        tensor = _overwritten(node, sizes, version)
        suspects = [value for value in suspects if _is_in_the_memory_of(value, tensor)] or suspects
        blame.facts |= _unrecorded_write(tensor, blame.tape.caller)
    blame.related += suspects[:2]
    if len(suspects) == 1:
        blame.facts["spoiled"] = suspects[0]


def _overwritten(node: Any, sizes: list[int], version: int) -> Tensor | None:
    """The one tensor that the node has saved which fits torch's message."""
    with compat.unobserved():
        fitting = [
            one for one in compat.saved_data(node) if (sorted(one.shape), compat.version(one)) == (sizes, version)
        ]
    return fitting[0] if len(fitting) == 1 else None


def _is_in_the_memory_of(value: Value, tensor: Tensor | None) -> bool:
    own = value.tensor()
    with compat.unobserved():
        return own is not None and tensor is not None and compat.shares_memory(own, tensor)


def _unrecorded_write(tensor: Tensor | None, call: RawStack) -> Facts:
    """Its line if the source shows one, and else that of the backward pass."""
    surroundings = Surroundings()
    for frame in surroundings.own_frames():
        with compat.unobserved():
            write = None if tensor is None else find_write(tensor, frame, call)
        if write is not None:
            line, name = write
            return {"spoiled_at": f"{os.path.basename(frame.f_code.co_filename)}:{line}", "spoiled_as": name}
    return {"spoiled_before": _place(surroundings.script_line())}


def _place(stack: RawStack) -> str:
    frames = Sources().frames(stack)
    return f"{file_name(frames[-1])}:{frames[-1].line}" if frames else ""


def _later_write(ops: list[Op], red: Op, suspects: list[Value]) -> tuple[Value, Op] | None:
    """The first suspect that a later op wrote to, and that op."""
    for later in ops[ops.index(red) + 1 :]:
        if later.spec.role == "view":
            continue
        for target in (*later.targets, *later.counted_writes):
            for value in suspects:
                if _origin(ops, target) is _origin(ops, value) or (value.memory and target.memory is value.memory):
                    return value, later
    return None


def _own_write(red: Op) -> tuple[Value, Op] | None:
    """The tensor that an in-place op has both saved and spoiled, if there is one, and that op."""
    for value in red.targets:
        if any(other is not value and other.memory and other.memory is value.memory for other in red.inputs):
            return value, red
    return None


def _update(ops: list[Op], node: Any, suspects: list[Value], version: int) -> tuple[Value, Optimizer, RawStack] | None:
    """The suspect that is a weight or its view, and the optimiser and line of a step since it was saved."""
    for value in suspects:
        weight = _viewed(ops, value).tensor()
        if weight is None or compat.version(weight) != version:
            continue
        if (step := stepped_since(node, weight)) is not None:
            return value, *step
    return None


def _origin(ops: list[Op], value: Value) -> Value:
    """The value behind any probes, which hand the same tensor on."""
    while value.op >= 0 and ops[value.op].spec.kind == "probe":
        value = ops[value.op].inputs[0]
    return value


def _viewed(ops: list[Op], value: Value) -> Value:
    """The value whose memory this one shares."""
    while value.op != OUTSIDE and value.memory is not None and ops[value.op].spec.role == "view":
        if (base := ops[value.op].inputs[0]).memory is not value.memory:
            break
        value = base
    return value

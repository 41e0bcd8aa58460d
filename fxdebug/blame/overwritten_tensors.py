"""Finding the saved tensor that was overwritten before the backward pass, and the write."""

import re
from typing import Any

from fxdebug import compat
from fxdebug.blame.blame import Blame
from fxdebug.capture.backward.updates import stepped_since
from fxdebug.capture.tape import OUTSIDE, Op, Value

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
    suspects = [value for value in values if sorted(value.shape) == sizes] or values
    if (write := _later_write(ops, red, suspects) or _own_write(red)) is not None:
        saved, writer = write
        blame.facts |= {"spoiled": saved, "spoiled_by": writer}
        if writer is not red:
            blame.related.append(writer)
        return
    if node is not None and spoiled[2] and (update := _update(ops, node, suspects, int(spoiled[2]))):
        weight, blame.facts["optimiser"] = update
        suspects = [weight]
    blame.related += suspects[:2]
    if len(suspects) == 1:
        blame.facts["spoiled"] = suspects[0]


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


def _update(ops: list[Op], node: Any, suspects: list[Value], version: int) -> tuple[Value, str] | None:
    """The suspect that is a weight, or a view of one, with the optimiser that has stepped since it was saved."""
    for value in suspects:
        weight = _viewed(ops, value).tensor()
        if weight is None or compat.version(weight) != version:
            continue
        if (optimiser := stepped_since(node, weight)) is not None:
            return value, type(optimiser).__name__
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

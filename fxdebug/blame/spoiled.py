"""Finding the saved tensor that was overwritten before the backward pass, and the write."""

import re

from fxdebug.blame.blame import Blame
from fxdebug.capture.tape import Op, Value

_SPOILED = re.compile(r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\]")


def explain_spoiled(blame: Blame) -> None:
    """If a saved tensor was overwritten, find it by its sizes, and the first write to it after the op had saved it."""
    ops, red, spoiled = blame.tape.ops, blame.red, _SPOILED.search(blame.message)
    if spoiled is None or not isinstance(red, Op):
        return
    sizes = sorted(map(int, re.findall(r"\d+", spoiled[1])))
    values = [*red.outputs, *(value for value in red.inputs if value not in red.targets)]
    suspects = [value for value in values if sorted(value.shape) == sizes] or values
    for later in ops[ops.index(red) + 1 :]:
        if later.spec.role == "view":
            continue
        for target in later.targets:
            for value in suspects:
                if _origin(ops, target) is _origin(ops, value) or (value.memory and target.memory is value.memory):
                    blame.related.append(later)
                    blame.facts |= {"spoiled": value, "spoiled_by": later}
                    return
    for value in red.targets:  # an in-place op can spoil a tensor that it saves itself
        if any(other is not value and other.memory and other.memory is value.memory for other in red.inputs):
            blame.facts |= {"spoiled": value, "spoiled_by": red}
            return
    blame.related += suspects[:2]
    if len(suspects) == 1:
        blame.facts["spoiled"] = suspects[0]


def _origin(ops: list[Op], value: Value) -> Value:
    """The value behind any probes, which hand the same tensor on."""
    while value.op >= 0 and ops[value.op].spec.kind == "probe":
        value = ops[value.op].inputs[0]
    return value
